// Moving a payload from its source to its sink, whichever kind of request it belongs to.
#include "rdm/endpoint.hpp"

namespace srd::rdm {
namespace {

using wire::require;

// What one channel pushes before the others, and the program, get a turn.
constexpr std::size_t bytes_per_turn = 2 * MiB;
// Pulls and offers take no credit. This is over twice the messages that an endpoint keeps waiting.
constexpr std::size_t max_unread_replies = 1 << 19;

}  // namespace

// Part of a payload that came with its request or in a segment.
void Endpoint::accept_payload(Channel& channel, Operation& sink, Bytes payload) {
    sink.stage = Stage::assembling;
    require(payload.size() <= sink.length - sink.next, "a payload is longer than it said");
    sink.take(sink.next, payload);
    sink.next += payload.size();
    if (sink.next < sink.length)
        channel.assembling = &sink;
    else
        finish(sink, Status::ok);
}

// No window if the peer could not use one.
Window Endpoint::expose_source(Channel& channel, const Operation& source) {
    const MutableBytes memory = source.request.buffers.contiguous_at(0);
    return memory.size() < source.length || source.request.buffers.accelerator()
               ? Window{}
               : channel.link->expose(Slice::of(memory), Direction::read);
}

void Endpoint::begin_fetch(Channel& channel, Operation& sink) {
    sink.stage = Stage::fetching;
    sink.missing = sink.end = sink.wanted();
    if (sink.missing == 0) return finish(sink, Status::ok);
    channel.fetches.push_back(sink);
    fetch(channel);
}

// Starts on the bytes from `next` to `end` of each sink in turn.
void Endpoint::fetch(Channel& channel) {
    if (channel.broken != Status::ok) return;
    while (Operation* sink = channel.fetches.front()) {
        if (!channel.link->abilities().rdma_read || sink->request.buffers.accelerator()) sink->remote = {};
        if (!plan_fetch(channel, *sink)) return;
        if (sink->remote) {
            if (!start_next_copy(channel, *sink)) return;
            continue;
        }
        channel.fetches.remove(*sink);
        // A source serves one pull at a time. If it has one, the end of that brings us back here.
        if (sink->missing == sink->end - sink->next) pull(channel, *sink, sink->next, {});
    }
}

// Where there is a choice of method, makes it once. False if the sink must wait for earlier ones.
bool Endpoint::plan_fetch(Channel& channel, Operation& sink) {
    if (!sink.remote || sink.timed || !channel.link->abilities().rdma_takes_cpu ||
        sink.wanted() <= wire::max_eager_size)
        return true;
    sink.timed = channel.express->fetch_policy.begin(sink.wanted(), Clock::now());
    if (sink.timed == FetchPolicy::push) sink.remote = {};
    if (sink.timed == FetchPolicy::halves) {
        const std::size_t half = round_up(sink.end / 2, cache_line);
        const MutableBytes second = sink.request.buffers.contiguous_at(half);
        if (second.size() >= sink.end - half)
            sink.exposed = channel.link->expose(Slice::of(second.first(sink.end - half)), Direction::write);
        if (sink.exposed) pull(channel, sink, half, sink.exposed);
    }
    return sink.timed.has_value();
}

// Leaves the bytes from `begin` to `end` to the source.
void Endpoint::pull(Channel& channel, Operation& sink, std::uint64_t begin, const Window& window) {
    reply(channel, {wire::Kind::pull},
          wire::Pull{sink.partner, operations_.id_of(sink), begin, sink.end, window});
    sink.end = begin;
}

// Some of its bytes have come.
void Endpoint::advance_sink(Channel& channel, Operation& sink) {
    if (sink.missing == 0) return finish(sink, Status::ok);
    if (sink.next == sink.end || sink.copying > 0) return;
    channel.fetches.push_front(sink);
    fetch(channel);
}

void Endpoint::push(Channel& channel) {
    std::size_t budget = bytes_per_turn;
    while (Operation* source = channel.pushes.front()) {
        if (source->next < source->end && source->remote && channel.link->abilities().rdma_write) {
            if (!start_next_copy(channel, *source)) return;
            continue;
        }
        if (!push_packets(channel, *source, budget)) return;
        channel.pushes.remove(*source);
        source->stage = Stage::announced;
        // A reader that was made no offer does not know whom to tell that it is done.
        if (source->status != Status::ok || (source->role == Role::serve_read && !source->exposed))
            finish(*source, source->status);
    }
}

// False if the link is full or the budget spent.
bool Endpoint::push_packets(Channel& channel, Operation& source, std::size_t& budget) {
    constexpr std::size_t headers_size = sizeof(wire::Header) + sizeof(wire::Data);
    while (source.next < source.end) {
        if (budget == 0) {
            mark_busy(channel);
            return false;
        }
        // A small read is answered in one packet.
        const std::size_t rest = headers_size + source.end - source.next;
        MutableBytes packet =
            channel.link->reserve(rest <= guaranteed_packet_size ? rest : headers_size + 1, rest,
                                  reinterpret_cast<std::uintptr_t>(source.next_address()) - headers_size);
        if (packet.empty()) return false;
        put(packet, wire::Header{wire::Kind::data});
        put(packet, wire::Data{source.partner, source.next});
        if (!source.staging.read(source.request.buffers, source.next, packet, source.end)) {
            source.status = Status::local_access;
            break;
        }
        channel.link->commit(headers_size + packet.size());
        source.next += packet.size();
        budget -= std::min(budget, packet.size());
    }
    return true;
}

// Our side of the transfer lost its buffers before it knew whom to tell.
void Endpoint::turn_down(Channel& channel, PoolId partner) {
    require(channel.replies.size() < max_unread_replies, "the peer asks and does not read the answers");
    if (!closing_) send_done(channel, partner, Status::remote_access);
}

void Endpoint::on_offer(Channel& channel, Bytes body) {
    const auto offer = wire::expect<wire::Offer>(body);
    Operation* sink = find_operation(channel, offer.sink);
    if (!sink) return turn_down(channel, offer.source);
    require(sink->role == Role::read && sink->stage == Stage::fetching && sink->missing == sink->length &&
                sink->partner == PoolId::none && offer.source != PoolId::none,
            "an offer answers no read");
    sink->partner = offer.source;
    sink->remote = offer.window;
    begin_fetch(channel, *sink);
}

void Endpoint::on_pull(Channel& channel, Bytes body) {
    const auto pull = wire::expect<wire::Pull>(body);
    Operation* source = find_operation(channel, pull.source);
    if (!source) return turn_down(channel, pull.sink);
    require(source->is_source() && source->stage == Stage::announced && pull.begin <= pull.end &&
                pull.end <= source->length,
            "a pull asks for what was not announced");
    source->partner = pull.sink;
    source->remote = source->request.buffers.accelerator() ? Window{} : pull.window;
    source->remote_start = source->next = pull.begin;
    source->end = pull.end;
    source->stage = Stage::pushing;
    channel.pushes.push_back(*source);
    pump(channel);
}

void Endpoint::on_data(Channel& channel, Bytes body) {
    const auto data = wire::expect<wire::Data>(body);
    Operation* sink = expect_bytes(channel, data.sink, body.size());
    if (!sink) return;
    require(fits_within(data.offset, body.size(), sink->wanted()), "data lies outside its buffer");
    sink->take(data.offset, body);
    sink->missing -= body.size();
    advance_sink(channel, *sink);
}

void Endpoint::on_written(Channel& channel, Bytes body) {
    const auto written = wire::expect<wire::Written>(body);
    Operation* sink = expect_bytes(channel, written.sink, written.length);
    if (!sink) return;
    require(bool(sink->exposed), "a write is reported where no window was open");
    sink->missing -= written.length;
    advance_sink(channel, *sink);
}

// The sink for `count` bytes that its source has moved, or null if it has ended.
Operation* Endpoint::expect_bytes(Channel& channel, PoolId id, std::uint64_t count) {
    Operation* sink = find_operation(channel, id);
    require(!sink || (sink->stage == Stage::fetching && count <= sink->missing - (sink->end - sink->next)),
            "data came that was not asked for");
    return sink;
}

}  // namespace srd::rdm
