// What an EFA queue pair keeps for one peer. The device does the resending.
#pragma once

#include "device/efa/wire.hpp"
#include "device/efa/work_queues.hpp"

namespace srd::efa {

// What the links of one queue pair have in common.
struct EfaLinkContext {
    QueuePairContext context;
    EfaDevice& device;
    WorkQueues& queues;
    Address address;
    Greeter greeter{context, address, "EFA", wire_version};
    List<EfaLink> changed;  // have news for the layer above, or have ended
    List<EfaLink> starved;  // wait for any work to become free
};

class EfaLink final : public Link, public Hook<> {
public:
    // An accepted link is `welcoming` until its welcome is delivered, so that no packet overtakes that.
    enum class State { connecting, welcoming, up, ended };

    EfaLink(LinkId id, EfaLinkContext& shared, const Address& peer);

    Handover commit(std::size_t size) override;
    bool borrows(const Slice& payload) const override;
    void gather(std::size_t headers, const Slice& payload) override;
    bool recall(Ticket ticket) override;
    void ring_doorbell() override { shared_.queues.ring_doorbell(); }
    Ticket take_ticket(Urgency) override { return Ticket{sent_}; }
    bool delivered(Ticket ticket) override { return delivered_ >= static_cast<std::uint64_t>(ticket); }
    Registrar* registrar() const override { return shared_.device.registrar(); }
    Window expose(const Slice& memory, Direction direction) override;
    bool start(const Rdma& rdma) override;
    void close() override { close(Status::remote_abort); }
    LinkHealth health() const override { return {.device = "efa", .packets_sent = sent_}; }

    State state() const { return state_; }
    LinkId id() const { return id_; }
    LinkId peer_id() const { return peer_id_; }
    const Address& peer() const { return peer_; }
    bool established() const { return state_ == State::welcoming || state_ == State::up; }
    // Null only on a link that has ended.
    const AddressHandle* address_handle() const { return address_handle_.get(); }
    // Ended, and with nothing left in the device or to tell.
    bool finished() const { return state_ == State::ended && in_flight_ == 0 && !owed_ && !owner; }

    void start_connecting();
    void accept(const EfaHeader& hello, const EfaParameters& theirs);
    // Answers a packet that belongs to no link.
    void turn_away(const EfaHeader& cause, Status status);
    // Says whether the link has come up.
    bool on_welcome(const EfaHeader& header, Bytes body);
    void on_close(const EfaHeader& header, Bytes body);
    void on_data(Bytes packet);
    void on_completion(Work& work, Status status);
    void on_postponed(Work& work);
    // Sends what is owed, and raises pending events.
    void report();

    // Tells the peer, which fails its operations with `status`.
    void close(Status status);
    void fail(Status status);

private:
    MutableBytes make_room(std::size_t least, std::size_t most, std::uintptr_t like) override;
    Work* next_work();
    void stage(Work& work);
    std::size_t write_headers(Work& work, EfaKind kind) const;
    void stage_packet(Work& work, std::size_t size);
    void send_owed();
    EfaParameters own_parameters() const;
    void agree_on_abilities(const EfaParameters& theirs);
    std::uint64_t bit_of(std::uint64_t packet) const { return 1ULL << (packet - delivered_); }
    void on_rdma_completion(Work& work, Status status);

    EfaLinkContext& shared_;
    State state_ = State::connecting;
    LinkId id_;
    LinkId named_as_;  // in packets: one that turns a peer away takes the id that the peer used
    LinkId peer_id_ = LinkId::none;
    Address peer_;
    std::uint16_t region_qpn_ = 0;
    std::shared_ptr<const AddressHandle> address_handle_;
    std::optional<EfaKind> owed_;  // a hello, welcome or close that has found no free work yet
    Status status_ = Status::ok;   // why it ended

    std::uint64_t sent_ = 0;
    std::uint64_t delivered_ = 0;         // all packets before this
    std::uint64_t delivered_beyond_ = 0;  // bit i: packet delivered_ + i
    std::uint64_t borrowing_ = 0;         // the same bits, for packets whose payload the device may read
    std::size_t in_flight_ = 0;
    std::size_t rdma_in_flight_ = 0;
};

}  // namespace srd::efa
