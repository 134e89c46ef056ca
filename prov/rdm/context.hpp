// What every part of one endpoint may use. None of it is a peer's state.
#pragma once

#include "base/activity.hpp"
#include "base/deferred.hpp"
#include "memory/stash.hpp"
#include "rdm/overflow.hpp"
#include "rdm/reporter.hpp"

namespace srd::rdm {

class AddressMirror;
class Channel;
class Overseer;

// What a program is promised of the order in which a write's bytes land.
enum class WriteOrder : std::uint8_t {
    small_writes,    // ascending, up to wire::max_ordered_write_size
    aligned_blocks,  // ascending within each ordered_block_size, which only the peer's device can keep
};

// Which of one peer's requests must not pass each other, beyond sends among sends and atomics among atomics.
struct RequestOrder {
    bool among_accesses = false;  // also in their bytes, and sends after them
    bool accesses_after_sends = false;
};

struct Context {
    Context(const Settings& settings, const PeerTable& peers, Alarm& alarm)
        : settings(settings), peers(peers), activity(alarm) {}

    const Settings& settings;
    const PeerTable& peers;
    Stats stats;
    Activity activity;
    Reporter reporter{stats, peers};
    Deferred* deferred = nullptr;
    StashPool stashes;
    std::unique_ptr<Overflow> spare_overflow;  // so that a channel has one even when memory has run out
    std::size_t withholding = 0;               // channels that keep their peer's credit
    std::size_t widenings = 0;                 // of its peers' credit, in steps
    List<Channel> awake;                       // their sessions have work that no event will prompt
    std::size_t long_waits = 0;                // see LongWait
    WriteOrder write_order = WriteOrder::small_writes;
    bool closing = false;
    bool injects_wait_for_memory = false;  // at a peer that lives, since the last tick of a close
    // Anybody can reach the endpoint and guess its regions' keys, so only inserted peers are served.
    bool guards_regions = false;
    bool may_call_drivers = true;  // of accelerators
    bool datagrams = false;        // what a peer is not ready for is dropped
    RequestOrder order;
    Overseer* overseer = nullptr;
    AddressMirror* mirror = nullptr;  // of a named address vector, which may change at any time
};

// Counts, while it lasts, a payload so long that its peer may need our core to move it.
class LongWait {
public:
    LongWait(Context& context, std::size_t length)
        : count_(length > 4 * KiB ? &context.long_waits : nullptr) {
        if (count_) ++*count_;
    }
    LongWait(const LongWait&) = delete;
    LongWait& operator=(const LongWait&) = delete;
    ~LongWait() {
        if (count_) --*count_;
    }

private:
    std::size_t* count_;
};

}  // namespace srd::rdm
