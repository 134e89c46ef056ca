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

    // Null only for an unsolicited write beyond all allowances.
    Shelved* put(const Received& received) {
        if (received.unsolicited) return put_write(received);
        std::byte* const start = memory_.as<std::byte>();
        const std::size_t size = round_up(sizeof(Shelved) + received.packet.size(), alignof(Shelved));
        ++count_;
        if (!fits_within(used_, size, capacity))
            return new (start + received.buffer * sizeof(Shelved)) Shelved{{}, received, true};
        Shelved& shelved = *new (start + used_) Shelved{{}, received};
        std::byte* const copy = start + used_ + sizeof(Shelved);
        std::ranges::copy(received.packet, copy);
        shelved.received.packet = {copy, received.packet.size()};
        used_ += size;
        return &shelved;
    }

    // No allowance may be renewed meanwhile, and that bounds them.
    bool holds_writes() const { return writes_held_ > 0; }

    void remove(Shelved& shelved) {
        if (shelved.received.unsolicited) return remove_write(shelved);
        shelved.~Shelved();
        if (--count_ > 0) return;
        ::madvise(memory_.as<void>(), used_, MADV_DONTNEED);
        used_ = records_size;
    }

private:
    Shelved* put_write(const Received& received) {
        if (writes_used_ == WorkQueues::max_unsolicited_writes) return nullptr;
        ++writes_held_;
        return new (writes_.as<Shelved>() + writes_used_++) Shelved{{}, received};
    }
    void remove_write(Shelved& shelved) {
        shelved.~Shelved();
        if (--writes_held_ > 0) return;
        ::madvise(writes_.as<void>(), std::exchange(writes_used_, 0) * sizeof(Shelved), MADV_DONTNEED);
    }

    Mapping memory_{capacity};
    std::size_t used_ = records_size;
    std::size_t count_ = 0;
    Mapping writes_{WorkQueues::max_unsolicited_writes * sizeof(Shelved)};
    std::size_t writes_used_ = 0;
    std::size_t writes_held_ = 0;
};

}  // namespace srd::efa
