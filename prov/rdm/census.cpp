#include "rdm/census.hpp"

#include <algorithm>

namespace srd::rdm {
namespace {

template <std::size_t size>
void set_text(char (&field)[size], std::string_view text) {
    field[text.copy(field, size - 1)] = '\0';
}

void name_peer(auto& record, const Peer& peer) {
    record.addr = peer.index;
    set_text(record.address, to_string(peer.address.place()));
}

}  // namespace

void Census::add_link(const Peer& peer, const LinkHealth& health, const LinkState& state) {
    peer_ = &peer;
    reached_ = state.reached;
    fi_srd_peer& row = rows_[&peer];
    // Peers that connected to each other at once have two links, and our requests take one of them.
    if (!*row.device || state.carries_requests) {
        name_peer(row, peer);
        set_text(row.device, health.device);
        row.round_trip_ns = health.round_trip / 1ns;
        row.congestion_window = health.congestion_window;
        row.silence_ns = state.silence / 1ns;
        row.unexpected = peer.unexpected;
    }
    row.packets_sent += health.packets_sent;
    row.resends += health.resends;
    if (state.throttled_by_peer) row.flags |= FI_SRD_PEER_HOLDS_US_BACK;
    if (state.throttling_peer) row.flags |= FI_SRD_PEER_HELD_BACK;
}

void Census::add_operation(const Report& report, fi_srd_wait waits_for, Time& seen) {
    ++rows_[peer_].pending;
    keep(pending_, {{ages_.operations.since(seen), pending_.total},
                    {.context = report.context,
                     .flags = report.kind,
                     .tag = report.tag,
                     .length = report.length,
                     .waits_for = reached_ ? waits_for : FI_SRD_WAIT_CONTACT},
                    peer_});
}

void Census::add_receive(const Request& receive, std::uint64_t order, Time& seen) {
    keep(pending_, {{ages_.receives.since(seen), order},
                    {.context = receive.context,
                     .flags = receive.kind,
                     .addr = receive.peer,
                     .tag = receive.tag,
                     .ignore = receive.ignore,
                     .length = receive.buffers.size(),
                     .waits_for = FI_SRD_WAIT_MESSAGE},
                    nullptr});
}

void Census::add_message(const wire::Message& head, const Peer& from, Time& seen) {
    keep(unexpected_, {{ages_.messages.since(seen), unexpected_.total},
                       {.flags = FI_RECV | (head.flags & wire::tagged ? FI_TAGGED : FI_MSG),
                        .tag = head.tag,
                        .length = head.length,
                        .waits_for = FI_SRD_WAIT_RECEIVE},
                       &from});
}

void Census::keep(Oldest& oldest, const Entry& entry) const {
    ++oldest.total;
    oldest.heap.push_back(entry);
    std::ranges::push_heap(oldest.heap, {}, &Entry::age);
    if (oldest.heap.size() <= limit_) return;
    std::ranges::pop_heap(oldest.heap, {}, &Entry::age);
    oldest.heap.pop_back();
}

Snapshot::Oldest Census::list(Oldest& oldest, Time now) {
    std::ranges::sort_heap(oldest.heap, {}, &Entry::age);
    Snapshot::Oldest result{oldest.total};
    for (auto& [age, pending, peer] : oldest.heap) {
        try {
            if (peer || pending.addr != FI_ADDR_UNSPEC)
                name_peer(pending, peer ? *peer : peers_.at(pending.addr));
        } catch (const Error&) {  // it has been removed from the address vector, so only its number is left
        }
        pending.age_ns = (now - age.first) / 1ns;
        result.entries.push_back(pending);
    }
    return result;
}

void Census::fill(Snapshot& snapshot, Time now) {
    for (const auto& [peer, row] : rows_) snapshot.peers.push_back(row);
    std::ranges::sort(snapshot.peers, {}, [](const fi_srd_peer& row) {
        return std::pair(row.addr, std::string_view(row.address));
    });
    snapshot.pending = list(pending_, now);
    snapshot.unexpected = list(unexpected_, now);
}

}  // namespace srd::rdm
