// What a link through shared memory lets the protocol do without calling its device: write short packets,
// and reach the regions that the peer has mapped for us. Other links have a lane with no room and no region.
#pragma once

#include <span>

#include "device/ring.hpp"
#include "memory/mapped_heap.hpp"
#include "memory/regions.hpp"

namespace srd {

struct MappedRegion {
    // The owner ends a grant by changing either word: one is the heap's, and one the link's.
    bool is_granted() const {
        return state->load(std::memory_order_relaxed) == HeapState::open &&
               epoch->load(std::memory_order_relaxed) == granted_in;
    }
    // After loads: whether they found the heap's own bytes, and not the zeros that follow its close.
    bool was_there() const {
        std::atomic_thread_fence(std::memory_order_acquire);
        return state->load(std::memory_order_relaxed) != HeapState::gone;
    }

    std::uint64_t key;
    const std::atomic<HeapState>* state;
    const std::atomic<std::uint32_t>* epoch;
    std::uint32_t granted_in;
    Region region;  // in our own address space
};

struct Lane {
    // Of the peer's signals, those that the device must hear of after a commit.
    static constexpr std::uint32_t urgent_signals = 0b101;

    // Counts the packet that has just been published, and says whether the peer has an urgent signal up. It
    // looks only now, which a link's seal relies on.
    [[gnu::always_inline]] bool after_commit() {
        ++*packets_sent;
        std::atomic_signal_fence(std::memory_order_seq_cst);
        return peer_signals->load(std::memory_order_relaxed) & urgent_signals;
    }

    [[gnu::always_inline]] const MappedRegion* find(std::uint64_t key) const {
        for (const MappedRegion& mapped : regions) {
            if (mapped.key == key && mapped.is_granted()) return &mapped;
        }
        return nullptr;
    }

    RingWriter writer;
    const std::atomic<std::uint32_t>* peer_signals = nullptr;
    std::uint64_t* packets_sent = nullptr;
    std::span<const MappedRegion> regions;
};

inline constinit Lane no_lane;

}  // namespace srd
