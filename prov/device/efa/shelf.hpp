// Where refused packets wait, since the device has acknowledged them and its receive buffers are for all
// peers. Memory has run out by then, so the shelf is mapped in advance. It takes pages only while it is in
// use.
#pragma once

#include <new>

#include "device/efa/work_queues.hpp"

namespace srd::efa {

struct Shelved : Hook<> {
    Received received;
    bool in_receive_buffer = false;  // the shelf was full
};

class Shelf {
public:
    // More than a peer sends before it has been held back, which its credit bounds.
    static constexpr std::size_t capacity = 6 * MiB;
    // It starts with a record for each receive buffer.
    static constexpr std::size_t records_size = WorkQueues::max_receives * sizeof(Shelved);

    Shelved& put(const Received& received) {
        std::byte* const start = memory_.as<std::byte>();
        const std::size_t size = round_up(sizeof(Shelved) + received.packet.size(), alignof(Shelved));
        ++count_;
        if (!fits_within(used_, size, capacity))
            return *new (start + received.buffer * sizeof(Shelved)) Shelved{{}, received, true};
        Shelved& shelved = *new (start + used_) Shelved{{}, received};
        std::byte* const copy = start + used_ + sizeof(Shelved);
        std::ranges::copy(received.packet, copy);
        shelved.received.packet = {copy, received.packet.size()};
        used_ += size;
        return shelved;
    }

    void remove(Shelved& shelved) {
        shelved.~Shelved();
        if (--count_ > 0) return;
        ::madvise(memory_.as<void>(), used_, MADV_DONTNEED);
        used_ = records_size;
    }

private:
    Mapping memory_{capacity};
    std::size_t used_ = records_size;
    std::size_t count_ = 0;
};

}  // namespace srd::efa
