// Memory for a region, which peers on this host may map. A page follows it that tells them whether they still
// may, so ending that waits for nobody: a store that comes too late lands in memory that the owner has given
// up.
#pragma once

#include <atomic>
#include <memory>

#include "base/descriptor.hpp"

namespace srd {

enum class HeapState : std::uint32_t { gone, open, withdrawn };

class MappedHeap : public std::enable_shared_from_this<MappedHeap> {
public:
    // Zeroed. Throws FI_EINVAL for 0, and FI_ENOMEM for more than the kernel will map.
    explicit MappedHeap(std::size_t size);
    ~MappedHeap();

    MutableBytes memory() const { return mapping_.bytes().first(size_); }
    const Descriptor& file() const { return file_; }
    bool is_open() const { return open_; }
    // From now on peers must ask the owner. Any thread may call it.
    void withdraw();

    // For a peer, which maps the file of a heap of this size.
    static std::size_t file_size(std::size_t size) { return round_up(size, page_size()) + page_size(); }
    static std::atomic<HeapState>& state_in(const Mapping& file) {
        return *reinterpret_cast<std::atomic<HeapState>*>(file.bytes().last(page_size()).data());
    }

private:
    std::size_t size_;
    Descriptor file_;
    Mapping mapping_;
    std::atomic<bool> open_ = true;
};

}  // namespace srd
