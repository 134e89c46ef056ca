// Moving a payload from its source to its sink, whichever kind of request it belongs to.
#include "rdm/endpoint.hpp"

namespace srd::rdm {
namespace {

using wire::require;

// What one channel moves before the others, and the program, get a turn.
constexpr std::size_t bytes_per_turn = 2 * MiB;

}  // namespace

// Part of a payload that came with its request or in a segment.
void Endpoint::accept_payload(Channel& channel, Operation& sink, Bytes payload) {
    sink.stage = Stage::assembling;
    require(payload.size() <= sink.length - sink.moved, "a payload is longer than it said");
    sink.request.buffers.write(sink.moved, payload);
    sink.moved += payload.size();
    if (sink.moved < sink.length)
        channel.assembling = &sink;
    else
        finish(sink, sink.status);
}

// No window if the peer could not use one.
Window Endpoint::expose(Channel& channel, const Operation& source) {
    const Bytes memory = source.request.buffers.contiguous_at(0);
    if (!channel.link->abilities().rdma_read || memory.size() < source.length) return {};
    return channel.device->expose(memory);
}

void Endpoint::begin_fetch(Channel& channel, Operation& sink) {
    sink.goal = std::min<std::uint64_t>(sink.length, sink.request.buffers.size());
    sink.stage = Stage::fetching;
    channel.fetches.push_back(sink);
    if (sink.window)
        mark_busy(channel);
    else
        fetch(channel);
}

void Endpoint::fetch(Channel& channel) {
    std::size_t budget = bytes_per_turn;
    while (Operation* sink = channel.fetches.front()) {
        if (sink->moved == sink->goal) {
            finish(*sink, Status::ok);
        } else if (!sink->window) {
            channel.fetches.remove(*sink);
            sink->stage = Stage::pulling;
            reply(channel, {wire::Kind::pull},
                  wire::Pull{sink->partner, operations_.id_of(*sink), sink->moved, sink->goal});
        } else if (budget == 0) {
            return mark_busy(channel);
        } else {
            const MutableBytes room = sink->request.buffers.contiguous_at(sink->moved);
            const MutableBytes part = room.first(std::min({room.size(), sink->goal - sink->moved, budget}));
            budget -= part.size();
            // Whatever went wrong, the source can push the rest, or else tell us why not.
            if (channel.link->read(sink->window, sink->moved, part) == Status::ok)
                sink->moved += part.size();
            else
                sink->window = {};
        }
    }
}

void Endpoint::push(Channel& channel) {
    constexpr std::size_t headers_size = sizeof(wire::Header) + sizeof(wire::Data);
    std::size_t pushed = 0;
    while (Operation* source = channel.pushes.front()) {
        while (source->moved < source->goal) {
            if (pushed >= bytes_per_turn) return mark_busy(channel);
            // A small read is answered in one packet.
            const std::size_t rest = headers_size + source->goal - source->moved;
            MutableBytes packet =
                channel.link->reserve(rest <= guaranteed_packet_size ? rest : headers_size + 1, rest);
            if (packet.empty()) return;
            put(packet, wire::Header{wire::Kind::data});
            put(packet, wire::Data{source->partner, source->moved});
            source->request.buffers.read(source->moved, packet);
            channel.link->commit(headers_size + packet.size());
            source->moved += packet.size();
            pushed += packet.size();
        }
        channel.pushes.remove(*source);
        source->stage = Stage::announced;
        // A reader that was made no offer does not know whom to tell that it is done.
        if (source->role == Role::serve_read && !source->window) finish(*source, Status::ok);
    }
}

void Endpoint::on_offer(Channel& channel, Bytes body) {
    const auto offer = wire::expect<wire::Offer>(body);
    Operation* sink = find_operation(channel, offer.sink);
    if (!sink) return;
    require(sink->role == Role::read && sink->stage == Stage::pulling && sink->moved == 0 &&
                sink->partner == PoolId::none && offer.source != PoolId::none,
            "an offer answers no read");
    sink->partner = offer.source;
    sink->window = offer.window;
    begin_fetch(channel, *sink);
}

void Endpoint::on_pull(Channel& channel, Bytes body) {
    const auto pull = wire::expect<wire::Pull>(body);
    Operation* source = find_operation(channel, pull.source);
    if (!source) return;
    require(source->is_source() && source->stage == Stage::announced && pull.begin <= pull.end &&
                pull.end <= source->length,
            "a pull asks for what was not announced");
    source->partner = pull.sink;
    source->moved = pull.begin;
    source->goal = pull.end;
    source->stage = Stage::pushing;
    channel.pushes.push_back(*source);
    pump(channel);
}

void Endpoint::on_data(Channel& channel, Bytes body) {
    const auto data = wire::expect<wire::Data>(body);
    Operation* sink = find_operation(channel, data.sink);
    if (!sink) return;
    require(sink->stage == Stage::pulling && fits_within(data.offset, body.size(), sink->goal) &&
                body.size() <= sink->goal - sink->moved,
            "data came that was not asked for");
    sink->request.buffers.write(data.offset, body);
    sink->moved += body.size();
    if (sink->moved == sink->goal) finish(*sink, Status::ok);
}

}  // namespace srd::rdm
