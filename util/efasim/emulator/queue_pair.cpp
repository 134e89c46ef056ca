#include "queue_pair.hpp"

#include "privileges.hpp"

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

}  // namespace

EmulatedQp::EmulatedQp(int file, QpShape shape, std::unique_ptr<Wire> wire, std::uint64_t program_object)
    : shape_(std::move(shape)),
      program_object_(program_object),
      sends_(file, shape_, counters_),
      receives_(file, shape_),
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
    if ((mask & IBV_QP_QKEY) && (change.qkey & privileged_qkey) && !has_capability(CAP_NET_RAW))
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
    if (state == IBV_QPS_ERR) wire_->initiator().flush(std::nullopt);
    if (state != IBV_QPS_RESET) return;
    wire_->initiator().cancel();
    sends_.reset();
    receives_.reset();
}

void EmulatedQp::attach(const std::shared_ptr<EmulatedCounter>& counter, std::uint32_t events) {
    if (state_ != IBV_QPS_RESET && state_ != IBV_QPS_INIT)
        srd::refuse(EINVAL, "a counter must be attached before its queue pair is ready");
    counters_.attach(counter, events);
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
    const std::atomic<bool>& removed = shape_.opening.state().removed;
    if (removed) return false;
    const bool sends_overrun = sends_.is_overrun(), receives_overrun = receives_.is_overrun();
    if (sends_overrun || receives_overrun ||
        (sends_.take_failure() && Config::current().has(Quirk::fragile_qps)))
        enter(IBV_QPS_ERR);

    bool worked = false;
    if (state_ == IBV_QPS_ERR) {
        for (; receives_.has_receive(); worked = true) receives_.flush_entry();
        for (; sends_.has_entries(); worked = true) sends_.flush_entry();
    }
    // Bounded, as another thread may keep posting.
    for (unsigned count = 0;
         state_ == IBV_QPS_RTS && count < limits::send_depth && !removed && sends_.has_entries(); ++count) {
        sends_.fetch(wire_->initiator(), rnr_retry_);
        worked = true;
    }
    return worked;
}

Status EmulatedQp::admit(const Packet& packet) {
    const bool receiving = state_ == IBV_QPS_RTR || state_ == IBV_QPS_RTS || state_ == IBV_QPS_SQD;
    if (!receiving || packet.to != shape_.opening.id() || packet.qkey != qkey_ ||
        bool(packet.flags & Packet::datagram) != shape_.datagram)
        return Status::no_destination;
    if (packet.operation == Opcode::send) {
        if (packet.remote.length > limits::message_size) return Status::remote_length;
        return receives_.has_receive() ? Status::ok : Status::receiver_not_ready;
    }
    if (!device_has(packet.operation)) return Status::feature_mismatch;
    if (domain().handle_for(packet.from) == no_address_handle &&
        !Config::current().has(Quirk::unchecked_handles))
        return Status::unknown_peer;
    if (!packet.completes_at_target()) return Status::ok;
    if (bool(packet.flags & Packet::unsolicited) != shape_.unsolicited) return Status::feature_mismatch;
    return shape_.unsolicited || receives_.has_receive() ? Status::ok : Status::receiver_not_ready;
}

Status EmulatedQp::deliver(const Packet& packet, Bytes message) {
    using Event = AttachedCounters::Event;
    Opening& opening = shape_.opening;
    const Status status = packet.completes_at_target() ? receives_.deliver(packet, message) : Status::ok;
    if (packet.operation == Opcode::send) {
        counters_.count(Event::receive, status == Status::ok);
        if (status != Status::ok) return status;
        opening.count(Count::receives);
        opening.count(Count::receive_bytes, message.size());
        return status;
    }
    const bool read = packet.operation == Opcode::read;
    counters_.count(read ? Event::remote_read : Event::remote_write, true);
    opening.count(read ? Count::served_read_bytes : Count::served_write_bytes, packet.remote.length);
    if (!domain().note_use(packet.remote))
        report(Misuse::freed_buffer, read ? "ibv_wr_rdma_read" : "ibv_wr_rdma_write", " from ",
               name_of_peer(packet.from, packet.source_qpn), " to queue pair ", shape_.qpn, ": ",
               packet.remote, " has been freed");
    return status;
}

}  // namespace efasim
