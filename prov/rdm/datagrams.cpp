#include "rdm/datagrams.hpp"

#include "base/log.hpp"
#include "rdm/census.hpp"

namespace srd::rdm {

void Datagrams::add(Peer& peer, Link& link) {
    link.owner =
        &outboxes_.emplace(std::piecewise_construct, std::tuple(&peer), std::tie(peer, link))->second;
    ++peer.links;
}

std::optional<std::size_t> Datagrams::backlog(const Peer& peer) const {
    const auto found = outboxes_.find(&peer);
    return found == outboxes_.end() ? std::nullopt : std::optional(found->second.unsent_count);
}

void Datagrams::send(const Peer& peer, const Request& request) {
    Outbox& outbox = outboxes_.find(&peer)->second;
    Unsent& message = unsent_.create(request.report(), outbox);
    by_context_.add(message);
    outbox.unsent.push_back(message);
    ++outbox.unsent_count;
    MutableBytes packet;
    try {
        packet = message.packet.allocate(context_.stashes, request.head().size() + request.buffers.size());
    } catch (...) {
        remove(outbox, message);
        throw;
    }
    request.head().write(packet);
    if (!request.buffers.read(0, packet)) {
        context_.reporter.failed(message.report, Status::local_access, peer);
        return remove(outbox, message);
    }
    ++context_.stats.messages_sent;
    on_advance(outbox.link);
    if (!(request.flags & FI_MORE)) outbox.link.ring_doorbell();
    context_.activity.wake_soon();
}

void Datagrams::on_advance(Link& link) {
    Outbox& outbox = outbox_of(link);
    while (Unsent* message = outbox.unsent.front()) {
        const Bytes packet = message->packet.bytes();
        MutableBytes room = link.reserve(packet.size(), packet.size());
        if (room.empty()) return;
        put_bytes(room, packet);
        link.commit(packet.size());
        context_.reporter.transmitted(message->report);
        remove(outbox, *message);
    }
}

void Datagrams::on_packet(Link& link, Bytes packet) try {
    Peer& from = outbox_of(link).peer;
    const auto header = wire::expect<wire::Header>(packet);
    wire::require(header.kind == wire::Kind::message && !(header.flags & ~wire::has_data),
                  "a datagram is not a plain message");
    const auto head = wire::Message::read(header, packet);
    // Its sender cannot be asked to hold back.
    if (Receive* receive = receiver_.find_receive(head, from)) {
        receiver_.prepare_to_take(*receive);
        return void(receiver_.deliver(receiver_.take(*receive, head), packet, from));
    }
    if (receiver_.drops(packet.size())) return;
    MutableBytes payload = receiver_.hold(head, from).payload.bytes();
    put_bytes(payload, packet);
} catch (const wire::Violation& violation) {
    log::warn(outbox_of(link).peer.address.place(), " broke the protocol: ", violation.what);
    ++context_.stats.protocol_violations;
} catch (const std::bad_alloc&) {
    return;  // as if it was lost
}

void Datagrams::on_failure(Link& link, Status status) {
    Outbox& outbox = outbox_of(link);
    Peer& peer = outbox.peer;
    for (Unsent& message : outbox.unsent) {
        context_.reporter.failed(message.report, status, peer);
        remove(outbox, message);
    }
    auto position = outboxes_.equal_range(&peer).first;
    while (&position->second != &outbox) ++position;
    outboxes_.erase(position);
    --peer.links;
    peers_.forget_if_unused(peer);
}

void Datagrams::remove(Outbox& outbox, Unsent& message) {
    --outbox.unsent_count;
    unsent_.destroy(message);
}

bool Datagrams::cancel(const void* context) {
    Unsent* const message = by_context_.find(
        as_key(context), [&](const Unsent& other) { return other.report.context == context; });
    if (!message) return false;
    context_.reporter.failed(message->report, FI_ECANCELED);
    remove(message->outbox, *message);
    return true;
}

std::size_t Datagrams::trim() {
    by_context_.trim();
    return unsent_.trim();
}

void Datagrams::end_all(Status status) {
    while (!outboxes_.empty()) on_failure(outboxes_.begin()->second.link, status);
}

void Datagrams::describe(Census& census) {
    for (auto& [peer, outbox] : outboxes_) {
        census.add_link(outbox.peer, outbox.link.health(), {.reached = true});
        for (Unsent& message : outbox.unsent)
            census.add_operation(message.report, FI_SRD_WAIT_ROOM, message.seen);
    }
}

}  // namespace srd::rdm
