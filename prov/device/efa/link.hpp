// What an EFA queue pair keeps for one peer. The device does the resending.
#pragma once

#include <unordered_map>

#include "device/efa/wire.hpp"
#include "device/efa/work_queues.hpp"

namespace srd::efa {

// What the links of one queue pair have in common.
struct LinkCommons {
    QueuePairContext context;
    EfaDevice& device;
    WorkQueues& queues;
    Address address;
    List<EfaLink> changed;  // have news for the layer above, or have ended
    List<EfaLink> starved;  // wait for any work to become free

    // The device vouches for the sender, so a proof that names both queue pairs is of no use to a third. A
    // welcome's also covers the id that the hello drew.
    Proof prove(const Header& header, const Greeting& greeting, const Address& to) const {
        return context.job_key.sign({bytes_of(header), bytes_of(greeting), bytes_of(to)});
    }
    bool is_proof(const Proof& proof, const Header& header, const Greeting& greeting) const {
        return context.job_key.verify(proof, {bytes_of(header), bytes_of(greeting), bytes_of(address)});
    }
};

class EfaLink final : public Link, public Hook<> {
public:
    // An accepted link is `welcoming` until its welcome is delivered, so that no packet overtakes that.
    enum class State { connecting, welcoming, up, ended };

    EfaLink(LinkId id, LinkCommons& commons, const Address& peer);

    Handover commit(std::size_t size) override;
    void ring_doorbell() override { commons_.queues.ring_doorbell(); }
    Ticket take_ticket(Urgency) override { return Ticket{sent_}; }
    bool delivered(Ticket ticket) override { return delivered_ >= static_cast<std::uint64_t>(ticket); }
    Registrar* registrar() const override { return commons_.device.registrar(); }
    Window expose(const Slice& memory, Direction direction) override;
    bool withdraw(const Window& window, Direction direction) override;
    bool start(const Rdma& rdma) override;
    void close() override { close(Status::remote_abort); }
    LinkHealth health() const override { return {.device = "efa", .packets_sent = sent_}; }

    State state() const { return state_; }
    LinkId id() const { return id_; }
    LinkId peer_id() const { return peer_id_; }
    const Address& peer() const { return peer_; }
    // Ended, and with nothing left in the device or to tell.
    bool finished() const { return state_ == State::ended && in_flight_ == 0 && !owed_ && !owner; }

    void start_connecting();
    void accept(const Header& hello, const Greeting& greeting);
    // Answers a packet that belongs to no link.
    void turn_away(const Header& cause, Status status);
    void on_packet(const Header& header, Bytes body);
    void on_completion(Work& work, Status status);
    // Sends what is owed, and raises pending events.
    void report();

    // Tells the peer, which fails its operations with `status`.
    void close(Status status);
    void fail(Status status);

private:
    MutableBytes make_room(std::size_t least, std::size_t most, std::uintptr_t like) override;
    Work* next_work();
    void stage(Work& work);
    std::size_t write_headers(Work& work, Kind kind) const;
    void stage_packet(Work& work, std::size_t size);
    void send_owed();
    Greeting own_greeting() const;
    void agree_on_abilities(const Greeting& theirs);
    void on_rdma_completion(Work& work, Status status);

    LinkCommons& commons_;
    State state_ = State::connecting;
    LinkId id_;
    LinkId named_as_;  // in packets: one that turns a peer away takes the id that the peer used
    LinkId peer_id_ = LinkId::none;
    Address peer_;
    std::uint16_t region_qpn_ = 0;
    std::shared_ptr<ibv_ah> address_handle_;
    std::optional<Kind> owed_;    // a hello, welcome or close that has found no free work yet
    Status status_ = Status::ok;  // why it ended

    std::uint64_t sent_ = 0;
    std::uint64_t delivered_ = 0;         // all packets before this
    std::uint64_t delivered_beyond_ = 0;  // bit i: packet delivered_ + i
    std::size_t in_flight_ = 0;
    std::size_t rdma_in_flight_ = 0;
    // Several may share one cached registration.
    std::unordered_multimap<std::uint64_t, SharedRegistration> windows_;
};

}  // namespace srd::efa
