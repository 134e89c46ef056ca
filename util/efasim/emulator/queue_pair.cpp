#include "queue_pair.hpp"

#include "base/log.hpp"

namespace efasim {
namespace {

constexpr std::uint32_t privileged_qkey = 1U << 31;

struct Transition {
    ibv_qp_state from, to;
    unsigned required, optional;
};

// Besides these, any state leads to RESET, and any but RESET to ERR.
constexpr Transition transitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
    {IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY | IBV_QP_RNR_RETRY},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPS_RTS, IBV_QPS_SQD, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY},
    {IBV_QPS_SQD, IBV_QPS_SQD, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPS_SQD, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
};

bool allowed(unsigned from, unsigned to, unsigned attributes) {
    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return attributes == 0;
    return std::any_of(std::begin(transitions), std::end(transitions), [&](const Transition& transition) {
        return transition.from == from && transition.to == to &&
               (attributes & ~transition.optional) == transition.required;
    });
}

bool device_has(Opcode operation) { return static_cast<unsigned>(operation) <= Config::current().generation; }

Opcode operation_of(const SendDescriptor& descriptor) {
    return static_cast<Opcode>(descriptor.kind & SendDescriptor::operation_mask);
}

std::uint8_t completion_flags(unsigned flags, Opcode operation) {
    return static_cast<std::uint8_t>(flags | (static_cast<unsigned>(operation) & 0x7)
                                                 << CompletionEntry::operation_shift);
}

std::uint16_t announced(const MappedRing& ring, std::uint16_t taken) {
    return static_cast<std::uint16_t>(ring.doorbell().load(std::memory_order_acquire) - taken);
}

}  // namespace

EmulatedQp::EmulatedQp(int file, Shape shape, std::unique_ptr<Wire> wire)
    : shape_(std::move(shape)),
      send_ring_(file, shape_.capacity.max_send_wr * shape_.send_entry_size),
      receive_ring_(file, shape_.receive_descriptors * sizeof(ReceiveDescriptor)),
      wire_(std::move(wire)) {
    wire_->attach(*this);
}

std::unique_ptr<Wire> EmulatedQp::release_wire() {
    wire_->leave();
    return std::move(wire_);
}

void EmulatedQp::modify(const ib_uverbs_modify_qp& change) {
    constexpr unsigned known = IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY |
                               IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN |
                               IBV_QP_RNR_RETRY;
    const unsigned mask = change.attr_mask;
    const unsigned next = mask & IBV_QP_STATE ? change.qp_state : unsigned{state_};
    if (mask & ~known) srd::refuse(EOPNOTSUPP, "EFA has no queue-pair attributes ", mask & ~known);
    if (!allowed(state_, next, mask & ~IBV_QP_STATE))
        srd::refuse(EINVAL, "state ", state_, " does not lead to ", next, " with attribute mask ", mask);
    if ((mask & IBV_QP_PORT) && change.port_num != 1) srd::refuse(EINVAL, "the only port is 1");
    if ((mask & IBV_QP_PKEY_INDEX) && change.pkey_index != 0)
        srd::refuse(EOPNOTSUPP, "the only pkey index is 0");
    if ((mask & IBV_QP_QKEY) && (change.qkey & privileged_qkey))
        srd::refuse(EPERM, "that qkey is privileged");
    if ((mask & IBV_QP_RNR_RETRY) && !Config::current().has(Feature::rnr_retry))
        srd::refuse(EOPNOTSUPP, "this device cannot limit its RNR retries");
    if ((mask & IBV_QP_RNR_RETRY) && (shape_.datagram || change.rnr_retry > 7))
        srd::refuse(EINVAL, "rnr_retry is for SRD, and from 0 to 7");

    if (mask & IBV_QP_QKEY) qkey_ = change.qkey;
    if (mask & IBV_QP_SQ_PSN) first_psn_ = change.sq_psn;
    if (mask & IBV_QP_RNR_RETRY) rnr_retry_ = change.rnr_retry;
    enter(static_cast<ibv_qp_state>(next));
}

void EmulatedQp::enter(ibv_qp_state state) {
    state_ = state;
    if (state == IBV_QPS_ERR) wire_->flush();
    if (state != IBV_QPS_RESET) return;
    wire_->cancel();
    send_ring_.doorbell().store(0);
    receive_ring_.doorbell().store(0);
    sends_outstanding_ = sends_fetched_ = descriptors_taken_ = 0;
}

void EmulatedQp::describe(ib_uverbs_query_qp_resp& reply) const {
    reply.max_send_wr = shape_.capacity.max_send_wr;
    reply.max_recv_wr = shape_.capacity.max_recv_wr;
    reply.max_send_sge = shape_.capacity.max_send_sge;
    reply.max_recv_sge = shape_.capacity.max_recv_sge;
    reply.max_inline_data = shape_.capacity.max_inline_data;
    reply.qkey = qkey_;
    reply.sq_psn = first_psn_;
    reply.qp_state = reply.cur_qp_state = static_cast<std::uint8_t>(state_);
    reply.port_num = 1;
    reply.rnr_retry = rnr_retry_;
}

bool EmulatedQp::poll_doorbells() {
    if (std::exchange(breaking_, false)) enter(IBV_QPS_ERR);
    if (wire_->has_failed()) return false;
    const std::uint16_t sends = announced(send_ring_, sends_fetched_);
    const std::uint16_t descriptors = announced(receive_ring_, descriptors_taken_);
    // Past this, the rings hold nothing that we could trust enough to complete.
    const bool sends_overrun = sends_outstanding_ + sends > shape_.capacity.max_send_wr;
    const bool receives_overrun = descriptors > shape_.receive_descriptors;
    if (sends_overrun) sends_fetched_ += sends;
    if (receives_overrun) descriptors_taken_ += descriptors;
    if (sends_overrun || receives_overrun) {
        srd::log::warn("queue pair ", wire_->qpn(), " fails: a doorbell ran past the end of its queue");
        enter(IBV_QPS_ERR);
        return true;
    }

    while (state_ == IBV_QPS_ERR && has_receive()) {
        shape_.receive_cq->stage({.request_id = take_receive().program_id,
                                  .status = static_cast<std::uint8_t>(Status::flushed),
                                  .flags = CompletionEntry::of_receive,
                                  .qpn = wire_->qpn()});
    }
    if (state_ != IBV_QPS_RTS && state_ != IBV_QPS_ERR) return false;
    for (unsigned count = 0; count < sends && wire_->count_request(); ++count) fetch_send();
    return sends > 0;
}

void EmulatedQp::fetch_send() {
    const std::uint32_t depth = shape_.capacity.max_send_wr;
    SendDescriptor descriptor{};
    std::memcpy(&descriptor, send_ring_.entries() + sends_fetched_ % depth * shape_.send_entry_size,
                shape_.send_entry_size);
    const unsigned control = SendDescriptor::first | SendDescriptor::last | sends_fetched_ / depth % 2;
    const bool well_formed =
        (descriptor.kind & SendDescriptor::valid) &&
        (descriptor.control & (SendDescriptor::first | SendDescriptor::last | SendDescriptor::phase)) ==
            control;
    ++sends_fetched_;
    ++sends_outstanding_;

    WorkRequest request{.packet = {.operation = operation_of(descriptor)},
                        .program_id = descriptor.request_id};
    if (state_ == IBV_QPS_ERR) return complete(request, Status::flushed);
    if (forced(descriptor)) return complete(request, static_cast<Status>(Config::current().forced_status));
    const Status status = well_formed ? decode(descriptor, request) : Status::internal_error;
    if (status != Status::ok || shape_.datagram) complete(request, status);
    if (status == Status::ok) wire_->submit(std::move(request));
}

bool EmulatedQp::forced(const SendDescriptor& descriptor) {
    const Config& config = Config::current();
    if (config.force_rdma_only && operation_of(descriptor) == Opcode::send) return false;
    return ++requests_counted_ == config.forced_request;
}

Status EmulatedQp::decode(const SendDescriptor& descriptor, WorkRequest& request) const {
    Packet& packet = request.packet;
    const bool immediate = descriptor.kind & SendDescriptor::has_immediate;
    if (!device_has(packet.operation) || (shape_.datagram && packet.operation != Opcode::send) ||
        (packet.operation == Opcode::read && (immediate || (descriptor.kind & SendDescriptor::is_inline))))
        return Status::unsupported;
    const std::optional<DeviceId> peer = domain().peer_at(descriptor.address_handle);
    if (!peer) return Status::invalid_ah;

    if (immediate) packet.flags |= Packet::has_immediate;
    if (shape_.datagram) packet.flags |= Packet::datagram;
    if (shape_.unsolicited) packet.flags |= Packet::unsolicited;
    packet.from = shape_.device;
    packet.to = *peer;
    packet.qkey = descriptor.qkey;
    packet.immediate = descriptor.immediate;
    packet.source_qpn = wire_->qpn();
    request.destination = place_of(*peer, descriptor.qpn);
    request.rnr_retry = rnr_retry_;
    return decode_payload(descriptor, request);
}

Status EmulatedQp::decode_payload(const SendDescriptor& descriptor, WorkRequest& request) const {
    Packet& packet = request.packet;
    const bool rdma = packet.operation != Opcode::send;
    const std::span<const Buffer> buffers = std::span(descriptor.buffers).subspan(rdma ? 1 : 0);
    if (rdma) packet.remote = descriptor.buffers[0];

    if (descriptor.kind & SendDescriptor::is_inline) {
        const bool wide = shape_.send_entry_size == SendDescriptor::wide;
        if (rdma && !wide) return Status::unsupported;
        if (descriptor.count > (wide ? wide_inline_size : narrow_inline_size)) return Status::local_length;
        const Bytes bytes = std::as_bytes(buffers).first(descriptor.count);
        request.payload.assign(bytes.begin(), bytes.end());
    } else if (rdma) {
        if (descriptor.count != 1) return Status::internal_error;
        const Buffer& local = request.local.emplace(buffers[0]);
        if (local.length != packet.remote.length || local.length > limits::rdma_size)
            return Status::local_length;
        const unsigned access = packet.operation == Opcode::read ? IBV_ACCESS_LOCAL_WRITE : 0;
        return domain().locate(local, access) ? Status::ok : Status::local_access;
    } else {
        if (descriptor.count > limits::send_buffers) return Status::internal_error;
        for (const Buffer& buffer : buffers.first(descriptor.count)) {
            const std::size_t offset = request.payload.size();
            if (offset + buffer.length > limits::message_size) return Status::local_length;
            if (buffer.length == 0) continue;
            request.payload.resize(offset + buffer.length);
            const auto source = domain().locate(buffer, 0);
            if (!source || !dma(MutableBytes(request.payload).subspan(offset), *source))
                return Status::local_access;
        }
    }
    packet.remote.length = static_cast<std::uint32_t>(request.payload.size());
    return Status::ok;
}

void EmulatedQp::complete(const WorkRequest& request, Status status) {
    if (status != Status::ok)
        srd::log::info("a request of queue pair ", wire_->qpn(), " ends with status ",
                       static_cast<int>(status), ", ", srd::describe(status).name);
    --sends_outstanding_;
    breaking_ |= status != Status::ok && Config::current().has(Quirk::fragile_qps);
    shape_.send_cq->stage({.request_id = request.program_id,
                           .status = static_cast<std::uint8_t>(status),
                           .flags = completion_flags(CompletionEntry::of_send, request.packet.operation),
                           .qpn = wire_->qpn()});
}

bool EmulatedQp::has_receive() const {
    const std::uint16_t descriptors = announced(receive_ring_, descriptors_taken_);
    return descriptors > 0 && descriptors <= shape_.receive_descriptors;
}

EmulatedQp::Receive EmulatedQp::take_receive() {
    Receive receive;
    bool began = false;
    while (has_receive() && receive.buffers.size() < limits::receive_buffers) {
        ReceiveDescriptor descriptor;
        const std::size_t index = descriptors_taken_++ % shape_.receive_descriptors;
        std::memcpy(&descriptor, receive_ring_.entries() + index * sizeof descriptor, sizeof descriptor);
        if (receive.buffers.empty()) {
            receive.program_id = descriptor.request_id;
            began = descriptor.key_and_flags & ReceiveDescriptor::first;
        }
        receive.buffers.push_back(
            {descriptor.length, descriptor.key_and_flags & local_key_mask, descriptor.address});
        if (descriptor.key_and_flags & ReceiveDescriptor::last) {
            receive.well_formed = began;
            break;
        }
    }
    return receive;
}

Status EmulatedQp::admit(const Packet& packet) {
    const bool receiving = state_ == IBV_QPS_RTR || state_ == IBV_QPS_RTS || state_ == IBV_QPS_SQD;
    if (!receiving || packet.to != shape_.device || packet.qkey != qkey_ ||
        bool(packet.flags & Packet::datagram) != shape_.datagram)
        return Status::no_destination;
    if (packet.operation == Opcode::send) {
        if (packet.remote.length > limits::message_size) return Status::remote_length;
        return has_receive() ? Status::ok : Status::receiver_not_ready;
    }
    if (!device_has(packet.operation)) return Status::feature_mismatch;
    if (domain().handle_for(packet.from) == no_address_handle &&
        !Config::current().has(Quirk::unchecked_handles))
        return Status::unknown_peer;
    if (!packet.completes_at_target()) return Status::ok;
    if (bool(packet.flags & Packet::unsolicited) != shape_.unsolicited) return Status::feature_mismatch;
    return shape_.unsolicited || has_receive() ? Status::ok : Status::receiver_not_ready;
}

Status EmulatedQp::deliver(const Packet& packet, Bytes message) {
    const bool written = packet.operation == Opcode::write;
    const std::size_t length = packet.remote.length + (shape_.datagram ? datagram_prefix : 0);
    CompletionEntry completion{.flags = completion_flags(CompletionEntry::of_receive, packet.operation),
                               .qpn = wire_->qpn(),
                               .length = static_cast<std::uint16_t>(length),
                               .address_handle = domain().reported_handle_for(packet.from),
                               .source_qpn = packet.source_qpn,
                               .immediate = packet.immediate};
    if (packet.flags & Packet::has_immediate) completion.flags |= CompletionEntry::has_immediate;
    if (written)
        completion.extra = {static_cast<std::uint8_t>(length >> 16), static_cast<std::uint8_t>(length >> 24)};
    else if (completion.address_handle == no_address_handle && shape_.receive_cq->with_source_gid())
        completion.extra = gid_of(packet.from);

    Status status = Status::ok;
    if (written && shape_.unsolicited) {
        completion.flags |= CompletionEntry::unsolicited;
    } else {
        const Receive receive = take_receive();
        completion.request_id = receive.program_id;
        if (!written) status = scatter(receive, message);
    }
    completion.status = static_cast<std::uint8_t>(status);
    shape_.receive_cq->stage(completion);
    if (status == Status::ok) return status;
    return status == Status::local_length ? Status::remote_length : Status::remote_abort;
}

// A datagram's prefix is left as it was.
Status EmulatedQp::scatter(const Receive& receive, Bytes message) const {
    if (!receive.well_formed) return Status::internal_error;
    std::size_t skip = shape_.datagram ? datagram_prefix : 0;
    std::size_t room = 0;
    for (const Buffer& buffer : receive.buffers) room += buffer.length;
    if (skip + message.size() > room) return Status::local_length;

    for (const Buffer& buffer : receive.buffers) {
        const std::size_t skipped = std::min<std::size_t>(skip, buffer.length);
        const std::size_t size = std::min(message.size(), buffer.length - skipped);
        skip -= skipped;
        if (size == 0) continue;
        const auto target = domain().locate(buffer, IBV_ACCESS_LOCAL_WRITE);
        if (!target || !dma(target->subspan(skipped), message.first(size))) return Status::local_access;
        message = message.subspan(size);
    }
    return Status::ok;
}

}  // namespace efasim
