// Moves one transfer between packets and buffers. A copy to or from an accelerator costs microseconds however
// small it is, so those go a bounce buffer at a time, while the link is still busy with the one before.
#pragma once

#include "memory/buffers.hpp"

namespace srd {

class Staging {
public:
    Staging() {}
    Staging(const Staging&) = delete;
    Staging& operator=(const Staging&) = delete;
    ~Staging() { release(); }

    // As in Buffers. A transfer either reads or writes. It reads no further ahead than `end`.
    [[nodiscard]] bool read(const Buffers& buffers, std::size_t offset, MutableBytes into, std::size_t end) {
        return buffers.accelerator() ? read_staged(buffers, offset, into, end) : buffers.read(offset, into);
    }
    [[nodiscard]] bool write(const Buffers& buffers, std::size_t offset, Bytes from) {
        return buffers.accelerator() ? write_staged(buffers, offset, from) : buffers.write(offset, from);
    }
    // Must follow the last write.
    [[nodiscard]] bool flush(const Buffers& buffers) {
        return !bounce_ || buffers.write(start_, {bounce_, std::exchange(size_, 0)});
    }

    void release() {
        if (bounce_) lender_->return_bounce_buffer(std::exchange(bounce_, nullptr));
    }

private:
    bool read_staged(const Buffers& buffers, std::size_t offset, MutableBytes into, std::size_t end);
    bool write_staged(const Buffers& buffers, std::size_t offset, Bytes from);
    void borrow(const Buffers& buffers);

    std::byte* bounce_ = nullptr;
    // Set only while there is a bounce buffer, to spare the small-message path three stores.
    Accelerator* lender_;
    std::size_t start_;  // of its contents, in the transfer
    std::size_t size_;
};

}  // namespace srd
