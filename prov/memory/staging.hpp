// Moves one transfer between packets and buffers. A copy to or from an accelerator costs microseconds however
// small it is, so those go a bounce buffer at a time, while the link is still busy with the one before.
#pragma once

#include <forward_list>

#include "memory/buffers.hpp"

namespace srd {

// A transfer either reads or writes. The calls are as in Buffers, and touch nothing from `end` on.
class Staging {
public:
    // In ascending order.
    [[nodiscard]] bool read(const Buffers& buffers, std::size_t offset, MutableBytes into, std::size_t end) {
        return buffers.accelerator() ? read_staged(buffers, offset, into, end) : buffers.read(offset, into);
    }
    // Before any write: the bytes before this have come by other means.
    void begin_at(std::size_t offset) { begin_ = offset; }
    // In any order, but each byte once. All have landed when the last is written.
    [[nodiscard]] bool write(const Buffers& buffers, std::size_t offset, Bytes from, std::size_t end) {
        return buffers.accelerator() ? write_staged(buffers, offset, from, end) : buffers.write(offset, from);
    }

private:
    // A bounce buffer, and the part of the transfer that it holds.
    struct Chunk {
        Chunk(CopyEngine& lender, std::size_t start, std::size_t end)
            : lender(lender),
              start(start),
              bytes(lender.borrow_bounce_buffer(), std::min(CopyEngine::bounce_size, end - start)) {}
        Chunk(const Chunk&) = delete;
        Chunk& operator=(const Chunk&) = delete;
        ~Chunk() { lender.return_bounce_buffer(bytes.data()); }

        CopyEngine& lender;
        std::size_t start;
        MutableBytes bytes;
        std::size_t filled = 0;
    };

    bool read_staged(const Buffers& buffers, std::size_t offset, MutableBytes into, std::size_t end);
    Chunk* add_chunk(const Buffers& buffers, std::size_t start, std::size_t end);
    bool write_staged(const Buffers& buffers, std::size_t offset, Bytes from, std::size_t end);

    std::forward_list<Chunk> chunks_;  // more than one only while packets are out of order
    std::size_t begin_ = 0;
    bool unbuffered_ = false;
};

}  // namespace srd
