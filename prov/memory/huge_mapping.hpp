// Memory that is quick to register: a device pins one huge page in place of hundreds of small ones.
#pragma once

#include <memory>

#include "base/bytes.hpp"

namespace srd {

std::size_t page_size();
std::size_t huge_page_size();

// Zeroed, private and aligned to huge_page_size(). Its pages are huge where the kernel has some to give.
class HugeMapping {
public:
    // Throws FI_EINVAL for 0, and FI_ENOMEM for more than the kernel will map.
    explicit HugeMapping(std::size_t size);

    MutableBytes bytes() const { return {start_.get(), start_ ? start_.get_deleter().size : 0}; }

private:
    struct Unmap {
        std::size_t size;
        void operator()(std::byte* start) const;
    };

    std::unique_ptr<std::byte, Unmap> start_;
};

}  // namespace srd
