// What two processes share, and what they say to set it up. Any change here needs a new layout_version.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "device/greeting.hpp"
#include "device/lane.hpp"
#include "device/shm/bell.hpp"

namespace srd::shm {

inline constexpr std::uint32_t layout_version = 2;

// What one side of a link tells the other. It seldom changes, so both sides keep it cached.
struct Signals {
    static constexpr std::uint32_t ring_for_packets = 1;
    static constexpr std::uint32_t ring_for_room = 2;
    static constexpr std::uint32_t closed = 4;     // or sealed: what is written from now on may never be read
    static constexpr std::uint32_t confirmed = 8;  // the connector has taken the welcome

    alignas(2 * cache_line) std::atomic<std::uint32_t> flags;
    std::atomic<std::uint32_t> grant_epoch;  // grants of an earlier one are void
};
static_assert(Lane::urgent_signals == (Signals::ring_for_packets | Signals::closed));

// Memory of one side that the other may write. single_copy.hpp has the rules.
struct WriteSlot {
    struct Range {
        std::atomic<std::uint64_t> address;
        std::atomic<std::uint64_t> length;
    };

    // Two iovecs, which the writer hands to the kernel in place.
    alignas(cache_line) Range payload;  // set by the writer
    Range writing_itself;               // as the owner maps it
    std::atomic<std::uint64_t> key;
    std::atomic<std::uint64_t> size;
    std::atomic<std::uint8_t> writing;
};
using WriteSlots = std::array<WriteSlot, 8>;

// Accelerator memory of one side that the other may read. ipc_windows.hpp has the rules.
struct IpcSlot {
    static constexpr std::size_t handle_words = 11;

    std::atomic<std::uint64_t> key;
    std::array<std::atomic<std::uint64_t>, handle_words> handle;  // an Ipc::Handle
};
using IpcSlots = std::array<IpcSlot, 512>;

enum LinkEnd : std::size_t { connector = 0, acceptor = 1 };

// One for each link. Each array has an element for each LinkEnd; a side writes the ring with its index.
struct SharedSegment {
    Signals signals[2];
    RingControl controls[2];
    WriteSlots write_slots[2];
    alignas(4 * KiB) std::byte rings[2][ring_capacity];
    IpcSlots ipc_slots[2];
};

static_assert(std::atomic<std::uint64_t>::is_always_lock_free,
              "a lock would not be shared between processes");

struct ShmParameters {
    std::uint64_t bell_bit = 0;      // what to set in the sender's Bell for this link
    std::uint64_t window_table = 0;  // in the sender's address space; 0 if it does not want single copies
    Alternates alternates;
};
using ShmGreeting = SignedGreeting<ShmParameters>;

// The first message in each direction. It carries the sender's Bell, from the connector also the
// SharedSegment, and last a pidfd where the kernel has them.
struct FirstMessage {
    std::uint32_t version = layout_version;  // every version starts with this
    std::uint32_t reserved = 0;
    ShmGreeting greeting;
};
static_assert(sizeof(FirstMessage) == 128 && WireFormat<FirstMessage>);

// Lets the peer map a region. It carries the file of a MappedHeap.
struct Grant {
    std::uint64_t key = 0;
    std::uint64_t first_address = 0;
    std::uint64_t size = 0;
    std::uint32_t access = 0;
    std::uint32_t epoch = 0;
};

}  // namespace srd::shm
