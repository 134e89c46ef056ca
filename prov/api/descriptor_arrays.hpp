// Before version 1.22 a program may leave a call's array of descriptors unset. One that is set must still be
// read, so that closing a region ends the operations that named it.
#pragma once

#include "api/limits.hpp"
#include "memory/mapping_check.hpp"

namespace srd::api {

class DescriptorArrays {
public:
    explicit DescriptorArrays(bool trusted) : trusted_(trusted) {}

    // Null if the array cannot be read.
    void** heed(void** array, std::size_t count) {
        if (trusted_ || !array || count == 0) return array;
        const auto start = reinterpret_cast<std::uintptr_t>(array);
        const std::uintptr_t last = start + std::min(count, limits::iov_count) * sizeof *array - 1;
        return is_readable(start) && is_readable(last) ? array : nullptr;
    }

private:
    // The kernel is asked only about a page that has not been seen lately.
    bool is_readable(std::uintptr_t address) {
        const std::uintptr_t page = address / (4 * KiB);
        std::atomic<std::uintptr_t>& known = readable_pages_[page % readable_pages_.size()];
        if (page != 0 && known.load(std::memory_order_relaxed) == page) return true;
        if (!pages_allow({reinterpret_cast<const std::byte*>(address), 1}, Touch::read)) return false;
        known.store(page, std::memory_order_relaxed);
        return true;
    }

    bool trusted_;
    std::array<std::atomic<std::uintptr_t>, 61>
        readable_pages_{};  // a prime, since stacks lie far apart alike
};

}  // namespace srd::api
