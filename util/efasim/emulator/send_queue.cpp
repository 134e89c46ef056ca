#include "send_queue.hpp"

#include "base/log.hpp"
#include "copies.hpp"

namespace efasim {
namespace {

// Of each end of a long write.
constexpr std::size_t sample_size = 256;

unsigned local_access_for(const WorkRequest& request) {
    return request.packet.operation == Opcode::read ? IBV_ACCESS_LOCAL_WRITE : 0;
}

}  // namespace

SendQueue::SendQueue(int file, const QpShape& shape, const AttachedCounters& counters)
    : shape_(shape),
      counters_(counters),
      ring_(file, std::size_t{shape.capacity.max_send_wr} * shape.send_entry_size),
      doorbell_(ring_, shape.opening),
      faults_(shape.opening) {}

void SendQueue::reset() {
    doorbell_.reset();
    outstanding_ = 0;
}

bool SendQueue::is_overrun() {
    const std::uint16_t waiting = doorbell_.waiting();
    if (outstanding_ + waiting <= shape_.capacity.max_send_wr) return false;
    report(Misuse::overrun, "the send doorbell of queue pair ", shape_.qpn, ": ", outstanding_ + waiting,
           " requests overrun a queue of ", shape_.capacity.max_send_wr);
    doorbell_.take(waiting);
    return true;
}

bool SendQueue::take(SendDescriptor& descriptor, WorkRequest& request) {
    const std::uint32_t depth = shape_.capacity.max_send_wr, taken = doorbell_.taken();
    std::memcpy(&descriptor, ring_.entries() + std::size_t{taken % depth} * shape_.send_entry_size,
                shape_.send_entry_size);
    doorbell_.take();
    ++outstanding_;
    request.packet.operation = static_cast<Opcode>(descriptor.kind & SendDescriptor::operation_mask);
    request.program_id = descriptor.request_id;
    request.destination_qpn = descriptor.qpn;

    constexpr unsigned whole = SendDescriptor::first | SendDescriptor::last;
    return (descriptor.kind & SendDescriptor::valid) &&
           (descriptor.control & (whole | SendDescriptor::phase)) == (whole | taken / depth % 2);
}

void SendQueue::flush_entry() {
    SendDescriptor descriptor{};
    WorkRequest request;
    take(descriptor, request);
    stage(request, Status::flushed);
}

void SendQueue::fetch(Initiator& initiator, unsigned rnr_retry) {
    SendDescriptor descriptor{};
    WorkRequest request = initiator.blank_request();
    request.rnr_retry = rnr_retry;
    const bool well_formed = take(descriptor, request);
    const std::optional<DeviceId> peer = shape_.domain->peer_at(descriptor.address_handle);
    request.packet.to = peer.value_or(DeviceId{});
    if (const auto forced = faults_.strike(request.packet.operation, peer)) return stage(request, *forced);
    if (shape_.opening.state().removed) return;

    const Status status = well_formed ? decode(descriptor, request) : Status::internal_error;
    if (status != Status::ok || shape_.datagram) complete(request, status);
    if (status == Status::ok) initiator.submit(std::move(request));
}

Status SendQueue::decode(const SendDescriptor& descriptor, WorkRequest& request) const {
    Packet& packet = request.packet;
    const bool immediate = descriptor.kind & SendDescriptor::has_immediate;
    if (!device_has(packet.operation) || (shape_.datagram && packet.operation != Opcode::send) ||
        (packet.operation == Opcode::read && (immediate || (descriptor.kind & SendDescriptor::is_inline))))
        return Status::unsupported;
    if (packet.to == DeviceId{}) return Status::invalid_ah;

    if (immediate) packet.flags |= Packet::has_immediate;
    if (shape_.datagram) packet.flags |= Packet::datagram;
    if (shape_.unsolicited) packet.flags |= Packet::unsolicited;
    packet.from = shape_.opening.id();
    packet.qkey = descriptor.qkey;
    packet.immediate = descriptor.immediate;
    packet.source_qpn = shape_.qpn;
    return decode_payload(descriptor, request);
}

Status SendQueue::decode_payload(const SendDescriptor& descriptor, WorkRequest& request) const {
    Packet& packet = request.packet;
    const bool rdma = packet.operation != Opcode::send;
    const std::span<const Buffer> buffers = std::span(descriptor.buffers).subspan(rdma ? 1 : 0);
    if (rdma) packet.remote = descriptor.buffers[0];

    if (descriptor.kind & SendDescriptor::is_inline) {
        const bool wide = shape_.send_entry_size == SendDescriptor::wide;
        if (rdma && !wide) return Status::unsupported;
        if (descriptor.count > (wide ? wide_inline_size : narrow_inline_size)) return Status::local_length;
        const Bytes bytes = std::as_bytes(buffers).first(descriptor.count);
        request.snapshot.assign(bytes.begin(), bytes.end());
        packet.remote.length = descriptor.count;
        Copies::of_process().count(bytes.size());
        return Status::ok;
    }
    if (rdma ? descriptor.count != 1 : descriptor.count > limits::send_buffers) return Status::internal_error;
    std::copy_n(buffers.begin(), descriptor.count, request.buffers.begin());
    std::uint64_t length = 0;
    for (const Buffer& buffer : request.buffers) length += buffer.length;
    if (rdma ? length != packet.remote.length || length > limits::rdma_size : length > limits::message_size)
        return Status::local_length;
    packet.remote.length = static_cast<std::uint32_t>(length);

    const bool reachable = (!rdma || shape_.domain->locate(buffers[0], local_access_for(request))) &&
                           take_snapshot(request, request.snapshot);
    return reachable ? Status::ok : Status::local_access;
}

bool SendQueue::take_snapshot(const WorkRequest& request, std::vector<std::byte>& snapshot) const {
    if (request.packet.operation == Opcode::read) return true;
    snapshot.resize(request.is_long() ? 2 * sample_size : request.packet.remote.length);
    MutableBytes room = snapshot;
    for (const Buffer& buffer : request.buffers) {
        if (buffer.length == 0) continue;
        const auto memory = shape_.domain->locate(buffer, 0);
        if (memory && request.is_long())
            return dma(room, memory->first(sample_size)) &&
                   dma(room.subspan(sample_size), memory->last(sample_size));
        if (!memory || !dma(room, *memory)) return false;
        room = room.subspan(buffer.length);
    }
    return true;
}

void SendQueue::complete(const WorkRequest& request, Status status) {
    check(request, status);
    stage(request, status);
}

std::string SendQueue::name_of(const WorkRequest& request) const {
    constexpr std::array calls{"ibv_post_send or ibv_wr_send", "ibv_wr_rdma_read", "ibv_wr_rdma_write"};
    const auto operation = static_cast<std::size_t>(request.packet.operation);
    const std::string call =
        srd::concat(operation < calls.size() ? calls[operation] : "a request", " on queue pair ", shape_.qpn);
    return request.packet.to == DeviceId{}
               ? call
               : call + " to " + name_of_peer(request.packet.to, request.destination_qpn);
}

void SendQueue::check(const WorkRequest& request, Status status) {
    const auto say = [&](Misuse kind, const auto&... rule) { report(kind, name_of(request), ": ", rule...); };
    const EmulatedPd& domain = *shape_.domain;
    switch (status) {
    case Status::ok: break;
    case Status::internal_error: return say(Misuse::descriptor, "its descriptor is malformed");
    case Status::unsupported: return say(Misuse::descriptor, "this device or queue pair lacks the operation");
    case Status::invalid_ah:
        return say(Misuse::address_handle, "its address handle does not exist in this protection domain");
    case Status::unknown_peer:
        return say(Misuse::address_handle, "the target of RDMA needs an address handle for its initiator");
    case Status::local_length: return say(Misuse::length, "it is longer than the device allows");
    case Status::remote_access:
        return say(Misuse::remote_buffer, request.packet.remote,
                   " must be registered at the target, with remote access");
    case Status::local_access:
        return say(Misuse::local_buffer, domain.fault_in(request.buffers, local_access_for(request)));
    default: return;
    }

    for (const Buffer& buffer : request.buffers) {
        if (!domain.note_use(buffer)) return say(Misuse::freed_buffer, buffer, " has been freed");
    }
    if (request.is_datagram() || request.packet.operation == Opcode::read ||
        request.buffers[0].length + request.buffers[1].length == 0)
        return;
    if (!take_snapshot(request, second_snapshot_))
        say(Misuse::local_buffer, "its buffer was deregistered or unmapped before its completion");
    else if (std::memcmp(second_snapshot_.data(), request.snapshot.data(), request.snapshot.size()) != 0)
        say(Misuse::changed_buffer, "its buffer was changed before its completion");
}

void SendQueue::count(const WorkRequest& request, Status status) const {
    using Event = AttachedCounters::Event;
    const Opcode operation = request.packet.operation;
    const std::uint64_t length = request.packet.remote.length;
    Opening& opening = shape_.opening;
    counters_.count(operation == Opcode::read    ? Event::read
                    : operation == Opcode::write ? Event::write
                                                 : Event::send,
                    status == Status::ok);
    if (status == Status::ok || status == Status::receiver_not_ready) {
        const std::uint64_t packets =
            std::max<std::uint64_t>(1, (length + limits::message_size - 1) / limits::message_size);
        opening.count(Count::packets, packets * (request.refusals + 1));
    }
    if (status != Status::ok) {
        if (status != Status::flushed)
            opening.count(status == Status::receiver_not_ready ? Count::not_ready : Count::failures);
        return;
    }
    const auto [requests, bytes] = operation == Opcode::read    ? std::pair(Count::reads, Count::read_bytes)
                                   : operation == Opcode::write ? std::pair(Count::writes, Count::write_bytes)
                                   : shape_.datagram ? std::pair(Count::datagrams, Count::datagram_bytes)
                                                     : std::pair(Count::sends, Count::send_bytes);
    opening.count(requests);
    opening.count(bytes, length);
}

void SendQueue::stage(const WorkRequest& request, Status status) {
    // Programs pace themselves by status 10, and their ends flush what is left.
    if (status != Status::ok && status != Status::receiver_not_ready && status != Status::flushed &&
        srd::log::enabled(srd::log::Level::info))
        srd::log::info(name_of(request), " ends with status ", static_cast<int>(status), ", ",
                       srd::describe(status).name);
    count(request, status);
    --outstanding_;
    failed_ |= status != Status::ok;
    shape_.send_cq->stage({.request_id = request.program_id,
                           .status = static_cast<std::uint8_t>(status),
                           .flags = completion_flags(CompletionEntry::of_send, request.packet.operation),
                           .qpn = shape_.qpn});
}

}  // namespace efasim
