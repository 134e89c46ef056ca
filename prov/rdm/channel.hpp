// The protocol's state for one link.
#pragma once

#include <list>
#include <unordered_map>
#include <vector>

#include "base/fifo.hpp"
#include "rdm/credit.hpp"
#include "rdm/matcher.hpp"
#include "rdm/operation.hpp"

namespace srd::shm {
class ShmLink;
}

namespace srd::rdm {

struct Peer;
struct Open;
struct Busy;       // has work that no event will prompt
struct Throttled;  // we have asked its peer to hold back

// An express write or atomic that has been sent.
struct Unanswered {
    std::uint64_t kind = 0;
    std::uint64_t flags = 0;
    void* context = nullptr;
    Counter* counter = nullptr;
    std::size_t length = 0;
    std::byte* results = nullptr;
    const MemoryOwner* results_owner = nullptr;
    bool reported = false;  // as failed, before its answer came

    Request as_request() const {
        return {.kind = kind, .flags = flags, .context = context, .counter = counter};
    }
};

// What only a channel over shared memory has. See express.hpp.
struct Express {
    shm::ShmLink& link;
    Fifo<Unanswered> unanswered;
    FetchPolicy fetch_policy;
};

using EarlyPackets = std::unordered_map<std::uint32_t, std::vector<std::byte>>;

// An idle peer may cost 1 KiB in all, so what few channels need goes behind a pointer.
struct Channel : Hook<Open>, Hook<Busy>, Hook<Throttled> {
    Channel(Peer& peer, Link& link) : peer(peer), link(&link) {}

    Peer& peer;

    Link* link;
    std::unique_ptr<Express> express;
    Credit credit;

    // Sending. Replies go first, then requests in order, then pushes.
    std::uint32_t next_number = 0;
    wire::Throttle asked_of_us = wire::Throttle::none;
    std::size_t backlog = 0;  // operations in `requests` and `paused`
    std::size_t paused_count = 0;
    std::size_t started = 0;  // the program's operations that have begun and not ended, for FI_FENCE
    std::list<std::vector<std::byte>> replies;
    List<Operation, Queued> requests;
    List<Operation, Queued> paused;
    List<Operation, Queued> pushes;
    List<Operation, Queued> unconfirmed;

    // Receiving.
    std::uint32_t expected_number = 0;
    wire::Throttle asked_of_peer = wire::Throttle::none;
    std::size_t unheeded = 0;  // the cost of messages that came although we had asked for more restraint
    std::unique_ptr<EarlyPackets> early;  // null while there are none
    Operation* assembling = nullptr;      // where segments go: this...
    Unexpected* storing = nullptr;        // ...or this
    List<Operation, Queued> fetches;

    std::size_t copies = 0;  // RDMA under way
    List<Operation, OfChannel> operations;
    List<Unexpected, OfChannel> unexpected;  // those that still need the channel

    // Liveness.
    bool heard = false;  // since the last tick
    bool ever_heard = false;
    Duration silence{};
    Status broken = Status::ok;  // it is failed once the device's poll has returned

    std::size_t unanswered_count() const { return express ? express->unanswered.size() : 0; }
    bool awaits_answers() const { return unanswered_count() > 0; }
    bool depends_on_peer() const {
        return !operations.empty() || awaits_answers() || !replies.empty() || storing;
    }
};

}  // namespace srd::rdm
