// Gathers a snapshot from the state that the parts keep anyway, so that being watchable costs them nothing.
#pragma once

#include <unordered_map>

#include "diag/snapshot.hpp"
#include "rdm/peers.hpp"
#include "rdm/request.hpp"

namespace srd::rdm {

// How long the objects of one kind have existed, at least, found without timing their creation.
//
// None is younger than the last time at which somebody who had read the clock anyway saw that one had been
// created. In a busy job, an object ages from the first census that found it.
class Ages {
public:
    // `begun` changes whenever an object is created.
    void note(std::uint64_t begun, Time now) {
        if (begun != std::exchange(begun_, begun)) last_beginning_ = now;
    }
    // `seen` is the object's own, and starts as zero.
    Time since(Time& seen) const { return seen = seen == Time{} ? last_beginning_ : seen; }

private:
    std::uint64_t begun_ = 0;
    Time last_beginning_;
};

class Census {
public:
    struct AllAges {
        Ages operations, receives, messages;
    };
    struct LinkState {
        bool carries_requests = false;
        bool reached = false;
        Duration silence{};
        bool throttled_by_peer = false;
        bool throttling_peer = false;
    };

    // It keeps no more than the `oldest` of the pending operations, and of the unexpected messages.
    Census(const AllAges& ages, PeerTable& peers, std::size_t oldest)
        : ages_(ages), peers_(peers), limit_(oldest) {}

    void add_link(const Peer& peer, const LinkHealth& health, const LinkState& state);
    // Of the link that was added last.
    void add_operation(const Report& report, fi_srd_wait waits_for, Time& seen);
    void add_receive(const Request& receive, std::uint64_t order, Time& seen);
    void add_message(const wire::Message& head, const Peer& from, Time& seen);

    void fill(Snapshot& snapshot, Time now);

private:
    struct Entry {
        std::pair<Time, std::uint64_t> age;  // and the rank among those of one age
        fi_srd_pending pending;
        const Peer* peer;
    };
    struct Oldest {
        std::vector<Entry> heap;  // the youngest on top
        std::uint64_t total = 0;
    };

    void keep(Oldest& oldest, const Entry& entry) const;
    Snapshot::Oldest list(Oldest& oldest, Time now);

    const AllAges& ages_;
    PeerTable& peers_;
    std::size_t limit_;
    std::unordered_map<const Peer*, fi_srd_peer> rows_;
    const Peer* peer_ = nullptr;
    bool reached_ = false;
    Oldest pending_;
    Oldest unexpected_;
};

}  // namespace srd::rdm
