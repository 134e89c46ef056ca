// The express way through the protocol, for what fits in one packet and one range of host memory. It makes no
// Operation, and is inlined into its callers, where most of its tests fold away.
//
// A function that gives false has changed nothing, and the ordinary way then does the job.
#pragma once

#include "device/shm/link.hpp"
#include "rdm/endpoint.hpp"

namespace srd::rdm {

// Room for a request over shared memory, unless something must go first or it needs more care.
[[gnu::always_inline]] inline MutableBytes Endpoint::reserve_express(Channel* channel, const Request& request,
                                                                     std::size_t size) const {
    if (!channel || !channel->express || channel->backlog > 0 || !channel->replies.empty() ||
        channel->asked_of_us != wire::Throttle::none || !channel->credit.left() ||
        channel->broken != Status::ok || (request.flags & FI_FENCE) || !request.buffers.is_plain() ||
        size > shm::RingWriter::largest_narrow_packet || posted_ + 1 == settings_.faults.status_operation)
        [[unlikely]]
        return {};
    return channel->express->link.reserve_narrow(size);
}

[[gnu::always_inline]] inline void Endpoint::commit_express(Channel& channel, std::size_t size) {
    channel.express->link.commit(size);
    ++channel.next_number;
    channel.credit.spend(size);
    ++posted_;
}

[[gnu::always_inline]] inline bool Endpoint::send_express(const Request& request) {
    if (request.flags & (FI_TRANSMIT_COMPLETE | answered_levels)) return false;
    Channel* const channel = peers_.at(request.peer).channel;
    const std::size_t size = sizeof(wire::Header) + sizeof(wire::Envelope) + request.buffers.size();
    MutableBytes packet = reserve_express(channel, request, size);
    if (packet.empty()) return false;

    put(packet, wire::Header{wire::Kind::message, request.wire_flags(), 0, channel->next_number});
    put(packet, wire::Envelope{request.tag, request.data});
    put_bytes(packet, request.buffers.plain());
    commit_express(*channel, size);
    ++stats_.messages_sent;
    reporter_.transmitted(request, request.buffers.size());
    return true;
}

[[gnu::always_inline]] inline bool Endpoint::access_express(const RemoteRequest& request) {
    if (request.kind == (FI_RMA | FI_READ) || request.buffers.size() > wire::max_ordered_write_size ||
        request.ranges.size() != 1 || !request.compares.is_plain() || !request.results.is_plain())
        return false;
    const bool atomic = request.kind & FI_ATOMIC, has_data = request.flags & FI_REMOTE_CQ_DATA;
    Channel* const channel = peers_.at(request.peer).channel;
    const std::size_t size = sizeof(wire::Header) + (has_data ? sizeof request.data : 0) +
                             sizeof(RemoteRange) + request.buffers.size() + request.compares.size();
    MutableBytes packet = reserve_express(channel, request, size);
    if (packet.empty()) return false;

    const RemoteRange& range = request.ranges[0];
    channel->express->unanswered.grow_back() = {
        request.kind, request.flags,           request.context,        request.counter,
        range.length, request.results.start(), request.results.owner()};
    put(packet, wire::Header{atomic ? wire::Kind::atomic : wire::Kind::write,
                             static_cast<std::uint8_t>(request.wire_flags() | wire::express),
                             wire::Access{1, request.atomic.datatype, request.atomic.op}.pack(),
                             channel->next_number});
    if (has_data) put(packet, request.data);
    put(packet, range.address);
    put(packet, range.length);
    put(packet, range.key);
    put_bytes(packet, request.buffers.plain());
    put_bytes(packet, request.compares.plain());
    commit_express(*channel, size);
    ++(atomic ? stats_.atomics : stats_.rma_writes);
    attention_.rouse();
    return true;
}

[[gnu::always_inline]] inline bool Endpoint::receive_express(const Request& request) {
    Matcher& matcher = matcher_for(request.kind & FI_TAGGED);
    if ((request.flags & (FI_PEEK | FI_CLAIM)) || matcher.find_message(request)) return false;
    check_peer(request);
    post_receive(matcher, request);
    return true;
}

inline bool Endpoint::send(const Request& request) {
    return send_express(request) || enqueue(Role::send, request.copy(), nullptr);
}

inline bool Endpoint::access(const RemoteRequest& request) {
    return access_express(request) || queue_access(RemoteRequest(request));
}

inline void Endpoint::receive(const Request& request) {
    if (!receive_express(request)) queue_receive(request.copy());
}

// For a whole message that has come in its turn, on any device, and for which a receive is posted.
[[gnu::always_inline]] inline bool Endpoint::deliver_express(Channel& channel, Bytes packet) {
    Bytes payload = packet;
    if (packet.size() < sizeof(wire::Header) + sizeof(wire::Envelope)) return false;
    const auto header = wire::expect<wire::Header>(payload);
    if (header.kind != wire::Kind::message || (header.flags & ~(wire::tagged | wire::has_data)) ||
        header.number != channel.expected_number || channel.assembling || channel.storing ||
        channel.link->abilities().lossy)
        return false;
    const auto envelope = wire::expect<wire::Envelope>(payload);
    const Arrival arrival{header.flags, header.flags & wire::tagged ? envelope.tag : 0, envelope.data};
    Matcher& matcher = matcher_for(header.flags & wire::tagged);
    Receive* const receive = matcher.find_receive(arrival.tag, channel.peer);
    if (!receive) return false;
    Request& request = receive->request;
    if ((request.flags & FI_MULTI_RECV) || !request.buffers.is_plain() ||
        payload.size() > request.buffers.size()) [[unlikely]]
        return false;

    channel.credit.charge(packet.size());
    ++channel.expected_number;
    ++stats_.messages_received;
    copy_bytes(request.buffers.start(), payload.data(), payload.size());
    arrival.describe_in(request);
    reporter_.received_plain(request, payload.size(), channel.peer);
    matcher.remove(*receive);
    receives_.destroy(*receive);
    return true;
}

}  // namespace srd::rdm
