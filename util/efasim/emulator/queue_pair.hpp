// An emulated queue pair: its state, its two rings, and what it accepts from the program and from peers.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>

#include "completion_queue.hpp"
#include "wire.hpp"

namespace efasim {

class EmulatedQp final : private Wire::Owner {
public:
    struct Shape {
        DeviceId device;
        bool datagram;     // UD, rather than SRD
        bool unsolicited;  // a write with immediate takes no receive
        std::uint32_t send_entry_size;
        std::uint32_t receive_descriptors;
        ibv_qp_cap capacity;
        std::shared_ptr<EmulatedPd> domain;
        std::shared_ptr<EmulatedCq> send_cq;
        std::shared_ptr<EmulatedCq> receive_cq;
    };

    EmulatedQp(int file, Shape shape, std::unique_ptr<Wire> wire);

    const EmulatedPd& domain() const override { return *shape_.domain; }
    const MappedRing& send_ring() const { return send_ring_; }
    const MappedRing& receive_ring() const { return receive_ring_; }
    Wire& wire() { return *wire_; }
    // The last thing to do with a queue pair.
    std::unique_ptr<Wire> release_wire();

    void modify(const ib_uverbs_modify_qp& change);
    void describe(ib_uverbs_query_qp_resp& reply) const;

    // Acts on the doorbells, and says whether they had rung.
    bool poll_doorbells();

private:
    // A posted receive, whose buffers have yet to be checked.
    struct Receive {
        std::uint16_t program_id = 0;
        bool well_formed = false;
        std::vector<Buffer> buffers;
    };

    void enter(ibv_qp_state state);

    void fetch_send();
    bool forced(const SendDescriptor& descriptor);
    Status decode(const SendDescriptor& descriptor, WorkRequest& request) const;
    Status decode_payload(const SendDescriptor& descriptor, WorkRequest& request) const;
    void complete(const WorkRequest& request, Status status) override;

    bool has_receive() const;
    Receive take_receive();
    Status admit(const Packet& packet) override;
    Status deliver(const Packet& packet, Bytes message) override;
    Status scatter(const Receive& receive, Bytes message) const;

    Shape shape_;
    MappedRing send_ring_;
    MappedRing receive_ring_;
    std::unique_ptr<Wire> wire_;

    ibv_qp_state state_ = IBV_QPS_RESET;
    std::uint32_t qkey_ = 0;
    std::uint32_t first_psn_ = 0;
    std::uint8_t rnr_retry_ = 7;
    bool breaking_ = false;  // the wire is in use when a request fails

    // These wrap as the doorbells do.
    std::uint16_t sends_fetched_ = 0;
    std::uint16_t descriptors_taken_ = 0;
    std::uint32_t sends_outstanding_ = 0;
    std::uint64_t requests_counted_ = 0;  // towards the forced status
};

}  // namespace efasim
