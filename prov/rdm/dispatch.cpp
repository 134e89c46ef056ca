// From packets, in any order, to the code that handles each kind.
#include "base/log.hpp"
#include "rdm/express.hpp"

namespace srd::rdm {
namespace {

using wire::Kind;
using wire::require;

// More than credit allows, with room for the throttles that those requests can cause.
constexpr std::uint32_t max_early_distance = 4 * Credit::most_in_use / Credit::cost(0);

}  // namespace

void Endpoint::on_packet(Link& link, Bytes packet) {
    Channel& channel = *static_cast<Channel*>(link.owner);
    if (channel.broken != Status::ok) [[unlikely]]
        return;
    channel.heard = true;
    try {
        if (!deliver_express(channel, packet)) take_in_order(channel, packet);
        if (channel.early) [[unlikely]]
            dispatch_early(channel);
        if (channel.credit.due()) [[unlikely]]
            pump(channel);
    } catch (const wire::Violation& violation) {
        log::warn(channel.peer.address.place(), " broke the protocol: ", violation.what);
        ++stats_.protocol_violations;
        give_up(channel, Status::bad_response);
    } catch (const std::bad_alloc&) {
        // The packet cannot be had again, and both sides must learn that it was lost.
        give_up(channel, Status::internal_error);
    }
}

void Endpoint::take_in_order(Channel& channel, Bytes packet) {
    const Link& link = *channel.link;
    Bytes body = packet;
    const auto header = wire::expect<wire::Header>(body);
    if (link.abilities().lossy) [[unlikely]]
        require(header.kind == Kind::message && !(header.flags & ~wire::has_data),
                "a datagram is not a plain message");
    if (!wire::is_numbered(header.kind) || link.abilities().lossy) return dispatch(channel, header, body);
    if (wire::takes_credit(header.kind)) [[likely]]
        channel.credit.charge(packet.size());
    else
        require(body.empty(), "a throttle or credit has a payload");
    if (header.number != channel.expected_number) [[unlikely]] {
        require(header.number - channel.expected_number < max_early_distance,
                "a request is far out of order");
        if (!channel.early) channel.early = std::make_unique<EarlyPackets>();
        require(channel.early->try_emplace(header.number, packet.begin(), packet.end()).second,
                "a request came twice");
        return channel.credit.hold(packet.size());
    }
    ++channel.expected_number;
    dispatch(channel, header, body);
}

void Endpoint::dispatch_early(Channel& channel) {
    while (const auto held = channel.early->extract(channel.expected_number)) {
        Bytes body = held.mapped();
        channel.credit.release(body.size());
        const auto header = wire::expect<wire::Header>(body);
        ++channel.expected_number;
        dispatch(channel, header, body);
    }
    if (channel.early->empty()) channel.early.reset();
}

void Endpoint::dispatch(Channel& channel, const wire::Header& header, Bytes body) {
    if (header.kind <= Kind::atomic)
        require(!channel.assembling && !channel.storing,
                "a request began before the last one's payload ended");
    switch (header.kind) {
    case Kind::message: return on_message(channel, header.flags, body);
    case Kind::write:
        return header.flags & wire::express ? on_express_write(channel, header, body)
                                            : on_write(channel, header, body);
    case Kind::read: return on_read(channel, header, body);
    case Kind::atomic: return on_atomic(channel, header, body);
    case Kind::segment: return on_segment(channel, body);
    case Kind::throttle: return on_throttle(channel, wire::Throttle{header.detail});
    case Kind::credit: channel.credit.refund(); return pump(channel);
    case Kind::offer: return on_offer(channel, body);
    case Kind::pull: return on_pull(channel, body);
    case Kind::data: return on_data(channel, body);
    case Kind::written: return on_written(channel, body);
    case Kind::done: return on_done(channel, Status{header.detail}, body);
    case Kind::answer: return on_answer(channel, Status{header.detail}, body);
    case Kind::ping: return channel.replies.empty() ? reply(channel, {Kind::pong}) : void();
    case Kind::pong: return;
    }
    throw wire::Violation{"a packet is of no known kind"};
}

void Endpoint::on_segment(Channel& channel, Bytes payload) {
    if (channel.assembling) return accept_payload(channel, *channel.assembling, payload);
    if (channel.storing) return store_more(channel, *channel.storing, payload);
    throw wire::Violation{"a segment belongs to nothing"};
}

void Endpoint::on_done(Channel& channel, Status status, Bytes body) {
    Operation* operation = find_operation(channel, wire::expect<PoolId>(body));
    if (!operation) return;
    if (operation->stage == Stage::fetching) {
        require(status != Status::ok || operation->length == 0, "a transfer ended without its data");
    } else {
        require(operation->stage == Stage::announced || operation->stage == Stage::pushing,
                "an operation ended too soon");
    }
    if (operation->role == Role::atomic && status == Status::ok) {
        require(body.size() == operation->request.buffers.size(), "an atomic's result has the wrong size");
        operation->take(0, body);
    }
    operation->partner = PoolId::none;
    finish(*operation, status);
}

void Endpoint::on_throttle(Channel& channel, wire::Throttle level) {
    require(level <= wire::Throttle::pause_messages, "a throttle is of no known level");
    channel.asked_of_us = level;
    if (level == wire::Throttle::pause_messages) return;
    // Paused messages go before all but a request that is half sent.
    Operation* half_sent = channel.requests.front();
    List<Operation, Queued> order;
    if (half_sent && half_sent->stage == Stage::segmenting) order.push_back(*half_sent);
    for (Operation& message : channel.paused) message.stage = Stage::waiting;
    channel.paused_count = 0;
    order.append(channel.paused);
    order.append(channel.requests);
    channel.requests.append(order);
    pump(channel);
}

// Null for an operation that has ended: packets for it may still be on their way.
Operation* Endpoint::find_operation(Channel& channel, PoolId id) {
    Operation* operation = operations_.find(id);
    require(!operation || operation->channel == &channel, "a packet names another peer's operation");
    return operation && !operation->ending ? operation : nullptr;
}

}  // namespace srd::rdm
