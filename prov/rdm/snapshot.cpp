// Describes an endpoint from the state that it keeps anyway, so that being watchable costs it nothing.
#include <algorithm>
#include <unordered_map>
#include <variant>

#include "rdm/endpoint.hpp"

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

bool has_answered(const Channel& channel) { return channel.heard || channel.ever_heard; }

fi_srd_wait awaited(const Operation& operation) {
    if (operation.role == Role::receive) return FI_SRD_WAIT_DATA;
    if (!has_answered(*operation.channel)) return FI_SRD_WAIT_CONTACT;
    switch (operation.stage) {
    case Stage::waiting:
    case Stage::segmenting:
    case Stage::pushing: return FI_SRD_WAIT_ROOM;
    case Stage::paused: return FI_SRD_WAIT_RECEIVE;
    case Stage::announced: return operation.role == Role::send ? FI_SRD_WAIT_RECEIVE : FI_SRD_WAIT_ANSWER;
    case Stage::unconfirmed: return FI_SRD_WAIT_ANSWER;
    default: return FI_SRD_WAIT_DATA;
    }
}

void add_link(fi_srd_peer& row, Channel& channel) {
    const LinkHealth health = channel.link->health();
    // Peers that connected to each other at once have two links, and our requests take one of them.
    if (!*row.device || channel.peer.channel == &channel) {
        name_peer(row, channel.peer);
        set_text(row.device, health.device);
        row.round_trip_ns = health.round_trip / 1ns;
        row.congestion_window = health.congestion_window;
        row.silence_ns = channel.silence / 1ns;
        row.unexpected = channel.peer.unexpected;
    }
    row.packets_sent += health.packets_sent;
    row.resends += health.resends;
    if (channel.asked_of_us != wire::Throttle::none) row.flags |= FI_SRD_PEER_HOLDS_US_BACK;
    if (channel.asked_of_peer != wire::Throttle::none) row.flags |= FI_SRD_PEER_HELD_BACK;
}

fi_srd_pending entry_for(const Operation& operation, PeerTable&) {
    const Request& request = operation.request;
    fi_srd_pending entry{.context = request.context,
                         .flags = request.kind,
                         .tag = request.tag,
                         .length = operation.length,
                         .waits_for = awaited(operation)};
    name_peer(entry, operation.channel->peer);
    return entry;
}

fi_srd_pending entry_for(const Unanswered& request, PeerTable&) {
    fi_srd_pending entry{.context = request.context,
                         .flags = request.kind,
                         .length = request.length,
                         .waits_for = FI_SRD_WAIT_ANSWER};
    return entry;
}

fi_srd_pending entry_for(const Receive& receive, PeerTable& peers) {
    const Request& request = receive.request;
    fi_srd_pending entry{.context = request.context,
                         .flags = request.kind,
                         .addr = request.peer,
                         .tag = request.tag,
                         .ignore = request.ignore,
                         .length = request.buffers.size(),
                         .waits_for = FI_SRD_WAIT_MESSAGE};
    try {
        if (request.peer != FI_ADDR_UNSPEC) name_peer(entry, peers.at(request.peer));
    } catch (const Error&) {  // it has been removed from the address vector, so only its number is left
    }
    return entry;
}

fi_srd_pending entry_for(const Unexpected& message, PeerTable&) {
    fi_srd_pending entry{.flags = FI_RECV | (message.arrival.flags & wire::tagged ? FI_TAGGED : FI_MSG),
                         .tag = message.arrival.tag,
                         .length = message.arrival.length,
                         .waits_for = FI_SRD_WAIT_RECEIVE};
    name_peer(entry, message.peer);
    return entry;
}

struct Aged {
    Time since;
    std::uint64_t rank;  // among those of one age
    std::variant<const Operation*, const Receive*, const Unexpected*, const Unanswered*> object;
    const Peer* peer = nullptr;  // if the object does not say
};

Snapshot::Oldest take_oldest(std::vector<Aged>& all, std::size_t limit, Time now, PeerTable& peers) {
    const std::span first = std::span(all).first(std::min(limit, all.size()));
    std::ranges::partial_sort(all, all.begin() + std::ssize(first), {},
                              [](const Aged& each) { return std::pair(each.since, each.rank); });
    Snapshot::Oldest oldest{all.size()};
    for (const Aged& each : first) {
        oldest.entries.push_back(
            std::visit([&](auto* object) { return entry_for(*object, peers); }, each.object));
        if (each.peer) name_peer(oldest.entries.back(), *each.peer);
        oldest.entries.back().age_ns = (now - each.since) / 1ns;
    }
    return oldest;
}

}  // namespace

void Endpoint::note_time(Time now) {
    const std::uint64_t receives = tagged_.posts() + untagged_.posts();
    ages_.operations.note(posted_ + receives + stats_.messages_received, now);
    ages_.receives.note(receives, now);
    ages_.messages.note(stats_.unexpected_messages, now);
}

Snapshot Endpoint::snapshot(std::size_t oldest) {
    const Time now = Clock::now();
    note_time(now);
    Snapshot snapshot{to_string(address().place()), static_cast<std::uint64_t>(now.time_since_epoch() / 1ns),
                      attention_.polls()};
    for (const auto& [name, value] : stat_fields()) snapshot.counters.push_back({name, stats_.*value});
    for (const auto& [cause, count] : reporter_.error_counts())
        snapshot.errors.push_back({cause.second, static_cast<int>(cause.first), count});

    std::vector<Aged> pending;
    std::unordered_map<const Peer*, fi_srd_peer> peers;
    for (Channel& channel : channels_) {
        fi_srd_peer& row = peers[&channel.peer];
        add_link(row, channel);
        for (Operation& operation : channel.operations) {
            if (is_server(operation.role)) continue;
            pending.push_back({ages_.operations.existing_since(operation), pending.size(), &operation});
            ++row.pending;
        }
        for (std::size_t index = 0; index < channel.unanswered_count(); ++index) {
            const Unanswered& request = channel.express->unanswered[index];
            if (request.reported) continue;
            pending.push_back({ages_.operations.last_beginning(), pending.size(), &request, &channel.peer});
            ++row.pending;
        }
    }
    for (const auto& [peer, row] : peers) snapshot.peers.push_back(row);
    std::ranges::sort(snapshot.peers, {}, [](const fi_srd_peer& row) {
        return std::pair(row.addr, std::string_view(row.address));
    });

    receives_.for_each([&](Receive& receive) {
        if (receive.state == Receive::State::posted)
            pending.push_back({ages_.receives.existing_since(receive), receive.order, &receive});
    });
    snapshot.pending = take_oldest(pending, oldest, now, peers_);

    std::vector<Aged> messages;
    for (auto* arrivals : {&claimed_, &tagged_.arrivals(), &untagged_.arrivals()}) {
        for (Unexpected& message : *arrivals)
            messages.push_back({ages_.messages.existing_since(message), messages.size(), &message});
    }
    snapshot.unexpected = take_oldest(messages, oldest, now, peers_);
    return snapshot;
}

}  // namespace srd::rdm
