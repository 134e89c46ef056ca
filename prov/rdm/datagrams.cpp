#include "rdm/datagrams.hpp"

#include "base/log.hpp"
#include "rdm/census.hpp"

namespace srd::rdm {

void Datagrams::add(Peer& peer, Link& link) {
    link.owner = &routes_.emplace(std::piecewise_construct, std::tuple(&peer), std::tie(peer, link))->second;
    ++peer.links;
}

std::optional<std::size_t> Datagrams::backlog(const Peer& peer) const {
    const auto found = routes_.find(&peer);
    return found == routes_.end() ? std::nullopt : std::optional(found->second.unsent_count);
}

void Datagrams::send(const Peer& peer, const Request& request) {
    Route& route = routes_.find(&peer)->second;
    Unsent& message = unsent_.create(request.report());
    route.unsent.push_back(message);
    ++route.unsent_count;
    MutableBytes packet;
    try {
        packet = message.packet.allocate(context_.stashes, request.head().size() + request.buffers.size());
    } catch (...) {
        remove(route, message);
        throw;
    }
    request.head().write(packet);
    if (!request.buffers.read(0, packet)) {
        context_.reporter.failed(message.report, Status::local_access, peer);
        return remove(route, message);
    }
    ++context_.stats.messages_sent;
    on_advance(route.link);
    if (!(request.flags & FI_MORE)) route.link.ring_doorbell();
    context_.activity.wake_soon();
}

void Datagrams::on_advance(Link& link) {
    Route& route = route_of(link);
    while (Unsent* message = route.unsent.front()) {
        const Bytes packet = message->packet.bytes();
        MutableBytes room = link.reserve(packet.size(), packet.size());
        if (room.empty()) return;
        put_bytes(room, packet);
        link.commit(packet.size());
        context_.reporter.transmitted(message->report);
        remove(route, *message);
    }
}

void Datagrams::on_packet(Link& link, Bytes packet) try {
    Peer& from = route_of(link).peer;
    const auto header = wire::expect<wire::Header>(packet);
    wire::require(header.kind == wire::Kind::message && !(header.flags & ~wire::has_data),
                  "a datagram is not a plain message");
    const auto head = wire::Message::read(header, packet);
    if (Receive* receive = receiver_.find_receive(head, from))
        return void(receiver_.deliver(receiver_.take(*receive, head), packet, from));
    // Its sender cannot be asked to hold back.
    if (receiver_.held_bytes() + packet.size() > context_.settings.unexpected_bytes ||
        receiver_.held_messages() >= Receiver::max_held_messages)
        return;
    MutableBytes payload = receiver_.hold(head, from).payload.bytes();
    put_bytes(payload, packet);
} catch (const wire::Violation& violation) {
    log::warn(route_of(link).peer.address.place(), " broke the protocol: ", violation.what);
    ++context_.stats.protocol_violations;
} catch (const std::bad_alloc&) {
    return;  // as if it was lost
}

void Datagrams::on_failure(Link& link, Status status) {
    Route& route = route_of(link);
    Peer& peer = route.peer;
    for (Unsent& message : route.unsent) {
        context_.reporter.failed(message.report, status, peer);
        remove(route, message);
    }
    auto position = routes_.equal_range(&peer).first;
    while (&position->second != &route) ++position;
    routes_.erase(position);
    --peer.links;
    peers_.forget_if_unused(peer);
}

void Datagrams::remove(Route& route, Unsent& message) {
    --route.unsent_count;
    unsent_.destroy(message);
}

bool Datagrams::cancel(const void* context) {
    for (auto& [peer, route] : routes_) {
        Unsent* message =
            route.unsent.find([&](const Unsent& other) { return other.report.context == context; });
        if (!message) continue;
        context_.reporter.failed(message->report, FI_ECANCELED);
        remove(route, *message);
        return true;
    }
    return false;
}

bool Datagrams::owes_delivery() const {
    return std::ranges::any_of(routes_, [](const auto& entry) { return entry.second.unsent_count > 0; });
}

void Datagrams::end_all(Status status) {
    while (!routes_.empty()) on_failure(routes_.begin()->second.link, status);
}

void Datagrams::describe(Census& census) {
    for (auto& [peer, route] : routes_) {
        census.add_link(route.peer, route.link.health(), {.reached = true});
        for (Unsent& message : route.unsent)
            census.add_operation(message.report, FI_SRD_WAIT_ROOM, message.seen);
    }
}

}  // namespace srd::rdm
