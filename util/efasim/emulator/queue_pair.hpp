// An emulated queue pair: its state, and what it accepts from the program and from peers.
#pragma once

#include <rdma/ib_user_verbs.h>

#include "receive_queue.hpp"
#include "send_queue.hpp"
#include "wire/wire.hpp"

namespace efasim {

class EmulatedQp final : private WireOwner {
public:
    // `program_object` is the address of libibverbs' ibv_qp.
    EmulatedQp(int file, QpShape shape, std::unique_ptr<Wire> wire, std::uint64_t program_object);

    const EmulatedPd& domain() const override { return *shape_.domain; }
    const MappedRing& send_ring() const { return sends_.ring(); }
    const MappedRing& receive_ring() const { return receives_.ring(); }
    std::uint64_t program_object() const { return program_object_; }
    Wire& wire() { return *wire_; }
    // The last thing to do with a queue pair.
    std::unique_ptr<Wire> release_wire();

    void modify(const ib_uverbs_modify_qp& change);
    void describe(ib_uverbs_query_qp_resp& reply) const;
    void attach(const std::shared_ptr<EmulatedCounter>& counter, std::uint32_t events);

    // Acts on the doorbells, and says whether there were requests.
    bool poll_doorbells();

private:
    void enter(ibv_qp_state state);

    Status admit(const Packet& packet) override;
    bool lends_to_readers() const override { return !counters_.counts(AttachedCounters::Event::remote_read); }
    Status deliver(const Packet& packet, Bytes message) override;
    void complete(const WorkRequest& request, Status status) override { sends_.complete(request, status); }

    QpShape shape_;
    std::uint64_t program_object_;
    AttachedCounters counters_;
    SendQueue sends_;
    ReceiveQueue receives_;
    std::unique_ptr<Wire> wire_;

    ibv_qp_state state_ = IBV_QPS_RESET;
    std::uint32_t qkey_ = 0;
    std::uint32_t first_psn_ = 0;
    std::uint8_t rnr_retry_ = 7;
};

}  // namespace efasim
