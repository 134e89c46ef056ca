// From a program's request to packets on a link.
#include "base/error.hpp"
#include "rdm/express.hpp"

namespace srd::rdm {
namespace {

using wire::Kind;

// Whether anybody can see the request succeed.
bool observed(const Request& request) { return (request.flags & FI_COMPLETION) || request.counter; }

bool wants_done(const Operation& operation) {
    return operation.role != Role::send || (operation.request.flags & answered_levels);
}

// False if the link is full. Credit is never queued, so a peer that does not read gets none.
bool give_back_credit(Channel& channel) {
    for (; channel.credit.due(); channel.credit.give_back()) {
        MutableBytes packet = channel.link->reserve(sizeof(wire::Header), sizeof(wire::Header));
        if (packet.empty()) return false;
        put(packet, wire::Header{.kind = Kind::credit, .number = channel.next_number++});
        channel.link->commit(sizeof(wire::Header));
    }
    return true;
}

// Whether a send is complete once its packets are committed.
bool ends_at_commit(const Request& request, const Link& link) {
    if (request.flags & (FI_TRANSMIT_COMPLETE | answered_levels)) return false;
    return link.abilities().commit_is_delivery || ((request.flags & FI_INJECT_COMPLETE) && observed(request));
}

bool payload_stays_here(const Channel& channel, const Operation& operation) {
    if (!operation.is_source()) return false;
    const bool throttled = operation.role == Role::send && channel.asked_of_us != wire::Throttle::none;
    return operation.length > (throttled ? Stash::inline_size : wire::max_eager_size);
}

// The headers of a request, up to its Window.
class Headers {
public:
    Headers(const Channel& channel, Operation& operation, bool rendezvous) {
        const Request& request = operation.request;
        wire::Header header{.flags = request.wire_flags(), .number = channel.next_number};
        if (rendezvous) header.flags |= wire::rendezvous;
        const PoolId id = Pool<Operation>::id_of(operation);
        if (operation.role == Role::send) {
            const bool whole = sizeof header + sizeof(wire::Envelope) + operation.length <=
                               channel.link->abilities().packet_size;
            const bool answered = rendezvous || wants_done(operation);
            header.kind = Kind::message;
            if (answered || !whole) header.flags |= wire::has_transfer;
            if (request.flags & FI_MATCH_COMPLETE) header.flags |= wire::done_on_match;
            add(header);
            add(wire::Envelope{request.tag, request.data});
            if (answered || !whole) add(wire::Transfer{answered ? id : PoolId::none, operation.length});
            return;
        }
        header.kind = operation.role == Role::write  ? Kind::write
                      : operation.role == Role::read ? Kind::read
                                                     : Kind::atomic;
        const auto ranges = static_cast<unsigned>(operation.ranges.size());
        header.detail = wire::Access{ranges, operation.atomic.datatype, operation.atomic.op}.pack();
        add(header);
        add(id);
        if (header.flags & wire::has_data) add(request.data);
        for (const RemoteRange& range : operation.ranges) add(range);
    }

    Bytes bytes() const { return {bytes_.data(), size_}; }

private:
    template <class Part>
    void add(const Part& part) {
        std::memcpy(&bytes_[size_], &part, sizeof part);
        size_ += sizeof part;
    }

    std::array<std::byte, wire::max_headers_size> bytes_;
    std::size_t size_ = 0;
};

}  // namespace

bool Endpoint::queue_access(const RemoteRequest& request) {
    const Role role = request.kind & FI_ATOMIC ? Role::atomic
                      : request.kind & FI_READ ? Role::read
                                               : Role::write;
    return enqueue(role, request, &request);
}

void Endpoint::post_unattended(const RemoteRequest& request) {
    const std::size_t limit = std::exchange(backlog_limit_, SIZE_MAX);
    try {
        if (request.kind & FI_RECV)
            receive(request);
        else
            std::ignore = request.kind & FI_SEND ? send(request) : access(request);
    } catch (const Error& error) {
        reporter_.failed(request, error.code());
    } catch (const std::bad_alloc&) {
        reporter_.failed(request, FI_ENOMEM);
    }
    backlog_limit_ = limit;
}

bool Endpoint::enqueue(Role role, const Request& request, const RemoteRequest* remote) {
    Peer& peer = peers_.at(request.peer);
    // RMA and atomics pass paused messages.
    if (peer.channel &&
        peer.channel->backlog - (role == Role::send ? 0 : peer.channel->paused_count) >= backlog_limit_)
        return false;
    const std::size_t length =
        role == Role::atomic && !remote->atomic.modifies() ? remote->results.size() : request.buffers.size();

    const bool forced = ++posted_ == settings_.faults.status_operation;
    Channel* channel = forced ? nullptr : peer.channel ? peer.channel : connect(peer);
    if (!channel) {
        stats_.faults_injected += forced;
        reporter_.failed(request, length, forced ? Status{settings_.faults.status} : Status::unreachable,
                         peer);
        return true;
    }

    Operation& operation = operations_.create(role, Stage::waiting, request);
    operation.length = length;
    if (remote) operation.ranges = remote->ranges;

    const bool copied = role == Role::atomic ? keep_operands(operation, *remote)
                                             : !(request.flags & FI_INJECT) || keep_payload(operation);
    if (!copied) {
        operations_.destroy(operation);
        reporter_.failed(request, length, Status::local_access, peer);
        return true;
    }
    ++(role == Role::send    ? stats_.messages_sent
       : role == Role::write ? stats_.rma_writes
       : role == Role::read  ? stats_.rma_reads
                             : stats_.atomics);

    join(operation, *channel);
    channel->requests.push_back(operation);
    ++channel->backlog;
    pump(*channel);
    if (!(request.flags & FI_MORE)) channel->link->ring_doorbell();
    attention_.rouse();
    return true;
}

// These two copy what the operation will send, so that the program's buffers are free. False if they cannot.
bool Endpoint::keep_payload(Operation& operation) try {
    const MutableBytes copy = operation.stash.allocate(stash_pool_, operation.length);
    const bool copied = operation.request.buffers.read(0, copy);
    operation.request.buffers = Buffers(copy.data(), copy.size());
    return copied;
} catch (const std::bad_alloc&) {
    operation.request.buffers = {};
    return false;
}

bool Endpoint::keep_operands(Operation& operation, const RemoteRequest& request) try {
    const std::size_t size = request.buffers.size();
    const MutableBytes copy = operation.stash.allocate(stash_pool_, size + request.compares.size());
    operation.atomic = request.atomic;
    operation.request.buffers = request.results;
    return request.buffers.read(0, copy.first(size)) && request.compares.read(0, copy.subspan(size));
} catch (const std::bad_alloc&) {
    return false;
}

// Sends whatever the link has room for.
void Endpoint::pump(Channel& channel) {
    if (channel.broken != Status::ok) return;
    for (; !channel.replies.empty(); channel.replies.pop_front()) {
        const Bytes reply = channel.replies.front();
        const MutableBytes packet = channel.link->reserve(reply.size(), reply.size());
        if (packet.empty()) return;
        std::memcpy(packet.data(), reply.data(), reply.size());
        channel.link->commit(reply.size());
    }
    if (give_back_credit(channel) && pump_requests(channel) && !channel.pushes.empty()) push(channel);
}

// False if the link is full.
bool Endpoint::pump_requests(Channel& channel) {
    while (Operation* operation = channel.requests.front()) {
        if (operation->stage == Stage::waiting) {
            if (operation->role == Role::send && channel.asked_of_us == wire::Throttle::pause_messages) {
                if (operation->request.flags & FI_FENCE) return true;  // what follows must not pass it
                operation->stage = Stage::paused;
                channel.paused.push_back(*operation);
                ++channel.paused_count;
                continue;
            }
            if ((operation->request.flags & FI_FENCE) &&
                (channel.started > 0 || channel.awaits_answers() || !channel.paused.empty()))
                return true;
            if (!channel.credit.left() && !channel.link->abilities().lossy) return true;
            if (const std::optional<Rdma> rdma = as_direct_rdma(channel, *operation)) {
                if (!start_rdma(channel, *operation, *rdma)) return false;
                operation->stage = Stage::direct;
                ++channel.started;
                --channel.backlog;
                continue;
            }
            const Emitted emitted = emit_request(channel, *operation);
            if (emitted == Emitted::no_room) return false;
            if (emitted == Emitted::unreadable) {
                finish(*operation, Status::local_access);
                continue;
            }
        }
        if (!emit_segments(channel, *operation)) return false;
        --channel.backlog;
        await_delivery(channel, *operation);
    }
    return true;
}

// Sends the first packet, and leaves in `next` and `end` what segments must carry.
Endpoint::Emitted Endpoint::emit_request(Channel& channel, Operation& operation) {
    // Nothing answers a datagram.
    if (channel.link->abilities().lossy) operation.request.flags &= ~answered_levels;
    const bool rendezvous = payload_stays_here(channel, operation);
    const Headers built(channel, operation, rendezvous);
    const Bytes headers = built.bytes();
    const Bytes operands = operation.role == Role::atomic ? operation.stash.bytes() : Bytes();
    const std::size_t fixed = headers.size() + operands.size() + (rendezvous ? sizeof(Window) : 0);
    const std::size_t payload = operation.is_source() && !rendezvous ? operation.length : 0;

    // What fits in one packet is never split.
    const bool whole = fixed + payload <= channel.link->abilities().packet_size;
    MutableBytes packet =
        channel.link->reserve(whole ? fixed + payload : fixed, fixed + payload,
                              reinterpret_cast<std::uintptr_t>(operation.next_address()) - fixed);
    if (packet.empty()) return Emitted::no_room;
    const std::size_t size = packet.size();

    std::memcpy(packet.data(), headers.data(), headers.size());
    packet = packet.subspan(headers.size());
    if (rendezvous) {
        operation.exposed = expose_source(channel, operation);
        put(packet, operation.exposed);
        stats_.rendezvous_sent += operation.role == Role::send;
    } else if (payload > 0) {
        if (!operation.staging.read(operation.request.buffers, 0, packet, payload))
            return Emitted::unreadable;
        operation.next = packet.size();
    } else {
        copy_bytes(packet.data(), operands.data(), operands.size());
    }
    channel.link->commit(size);
    channel.credit.spend(size);
    ++channel.next_number;
    ++channel.started;
    operation.end = payload;
    operation.stage = Stage::segmenting;
    return Emitted::yes;
}

bool Endpoint::emit_segments(Channel& channel, Operation& operation) {
    constexpr std::size_t header_size = sizeof(wire::Header);
    while (operation.next < operation.end) {
        MutableBytes packet =
            channel.link->reserve(header_size + 1, header_size + operation.end - operation.next,
                                  reinterpret_cast<std::uintptr_t>(operation.next_address()) - header_size);
        if (packet.empty()) return false;
        put(packet, wire::Header{.kind = Kind::segment, .number = channel.next_number++});
        // It cannot fail: the first packet staged all of an accelerator's payload.
        static_assert(wire::max_eager_size <= Accelerator::bounce_size);
        std::ignore =
            operation.staging.read(operation.request.buffers, operation.next, packet, operation.end);
        operation.next += packet.size();
        channel.link->commit(header_size + packet.size());
        channel.credit.spend(header_size + packet.size());
    }
    return true;
}

// Everything that goes unasked has been sent.
void Endpoint::await_delivery(Channel& channel, Operation& operation) {
    channel.requests.remove(operation);
    operation.stage = Stage::announced;
    if (operation.role == Role::read) {
        operation.stage = Stage::fetching;
        operation.missing = operation.length;
    }
    if (wants_done(operation) || operation.next < operation.length) return;
    if (ends_at_commit(operation.request, *channel.link)) return finish(operation, Status::ok);
    const Ticket ticket =
        channel.link->take_ticket(observed(operation.request) ? Urgency::prompt : Urgency::relaxed);
    operation.order = static_cast<std::uint64_t>(ticket);
    operation.stage = Stage::unconfirmed;
    channel.unconfirmed.push_back(operation);
}

void Endpoint::send_reply(Channel& channel, Bytes head, Bytes tail) try {
    if (channel.broken != Status::ok) return;
    const std::size_t size = head.size() + tail.size();
    MutableBytes packet = channel.replies.empty() ? channel.link->reserve(size, size) : MutableBytes();
    const bool direct = !packet.empty();
    if (!direct) packet = channel.replies.emplace_back(size);
    copy_bytes(packet.data(), head.data(), head.size());
    copy_bytes(packet.data() + head.size(), tail.data(), tail.size());
    if (direct) channel.link->commit(size);
} catch (const std::bad_alloc&) {
    give_up(channel, Status::internal_error);  // or the peer would wait for ever
}

void Endpoint::send_done(Channel& channel, PoolId operation, Status status, Bytes fetched) {
    const struct {
        wire::Header header;
        PoolId operation;
    } done{{.kind = Kind::done, .detail = static_cast<std::uint16_t>(status)}, operation};
    send_reply(channel, bytes_of(done), fetched);
}

}  // namespace srd::rdm
