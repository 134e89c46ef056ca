// What an EFA queue pair keeps for one peer. The device does the resending.
// link.cpp has the packets and RDMA, and link_life.cpp what a link says of its own, from hello to close.
#pragma once

#include "base/timer_heap.hpp"
#include "device/efa/allowance.hpp"
#include "device/efa/pledge.hpp"
#include "device/efa/shelf.hpp"
#include "device/efa/wire.hpp"

namespace srd::efa {

// What the links of one queue pair have in common.
struct EfaLinkContext {
    QueuePairContext context;
    EfaDevice& device;
    WorkQueues& queues;
    Shelf& shelf;
    WriteRoom& write_room;
    Address address;
    Greeter greeter{context, address, "EFA", wire_version};
    List<EfaLink> changed;  // have news for the layer above, or have ended
    List<EfaLink> starved;  // wait for any work to become free
    TimerHeap<EfaLink> timers;
    std::uint64_t links_made = 0;
};

// Tags the list in which links wait their turn for a knock.
struct InRota;

class EfaLink final : public Link, public Hook<>, public Hook<InRota>, public Timer {
public:
    // An accepted link is `welcoming` until its welcome is delivered, so that no packet overtakes that. One
    // that has `ended` sends nothing but a close, and raises packets until its failure has been raised.
    enum class State { connecting, welcoming, up, ended };

    EfaLink(LinkId id, EfaLinkContext& shared, const Address& peer);

    Handover commit(std::size_t size) override;
    bool borrows(const Slice& payload) const override;
    void gather(std::size_t headers, const Slice& payload) override;
    bool recall(Ticket ticket) override;
    void ring_doorbell() override { shared_.queues.ring_doorbell(); }
    Ticket take_ticket(Urgency urgency) override;
    bool delivered(Ticket ticket) override { return delivered_ >= static_cast<std::uint64_t>(ticket); }
    Registrar* registrar() const override { return shared_.device.registrar(); }
    Window expose(const Slice& memory, Direction direction) override;
    bool start(const Rdma& rdma) override;
    void knock() override;
    bool seal() override;
    void close() override { close(Status::remote_abort); }
    LinkHealth health() const override { return {.device = "efa", .packets_sent = sent_}; }

    State state() const { return state_; }
    LinkId id() const { return id_; }
    LinkId peer_id() const { return peer_id_; }
    const Address& peer() const { return peer_; }
    bool established() const { return state_ == State::welcoming || state_ == State::up; }
    bool accepted() const { return accepted_; }
    std::uint64_t serial() const { return serial_; }
    // For a packet that names this link. True of the first, which shows that a peer is where its hello said.
    bool take_proof() { return accepted_ && established() && !std::exchange(proved_, true); }
    bool takes_packets() const { return established() || (owner && peer_id_ != LinkId::none); }
    bool quiet() const { return Clock::now() > pledge_.until(); }
    // Null only on a link that has ended.
    const AddressHandle* address_handle() const { return address_handle_.get(); }
    // Ended, and with nothing left in the device or to tell.
    bool finished() const {
        return state_ == State::ended && in_flight_ == 0 && !owed_ && !owner && refused_.empty();
    }

    void start_connecting();
    void accept(const EfaHeader& hello, const EfaParameters& theirs);
    // Answers a packet that belongs to no link.
    void turn_away(const EfaHeader& cause, Status status);
    // Says whether the link has come up.
    bool on_welcome(const EfaHeader& header, Bytes body);
    void on_close(const EfaHeader& header, Bytes body);
    void on_notice(const EfaHeader& header, const EfaNotice& notice);
    // For each packet of the peer's but a close.
    void hear(const EfaHeader& header);
    // A packet without its headers, or an immediate.
    void on_arrival(const Received& received);
    void on_completion(Work& work, Status status);
    bool on_postponed(Work& work);
    // Sends what is owed, and raises pending events.
    void report();

    // Tells the peer, which fails its operations with `status`.
    void close(Status status);
    // The failure is raised once our pledge has been kept.
    void fail(Status status);
    // The same, when the peer can take no further packet for delivered.
    void cut_off(Status status);

private:
    MutableBytes make_room(std::size_t least, std::size_t most, std::uintptr_t like) override;
    bool has_room() const;
    Work* next_work();
    void wait_for_work();
    void stage(Work& work);
    std::size_t write_headers(Work& work, EfaKind kind);
    void stage_packet(Work& work, std::size_t size);
    void on_rdma_completion(Work& work, Status status);
    void end_rdma(PoolId token, Status status);
    void confirm();
    bool in_doubt() const { return delivered_ < std::min(awaited_, acked_) || !doubted_rdma_.empty(); }
    bool offer(const Received& received);
    void offer_refused();
    void unshelve(Shelved& shelved);

    EfaParameters own_parameters() const;
    void agree_on_abilities(const EfaParameters& theirs);
    EfaNotice make_notice();
    void owe_notice();
    void ask_for_writes();
    void ask_if_due();
    void send_owed();
    bool has_kept_pledge();
    void raise_events();
    void set_timer();

    EfaLinkContext& shared_;
    std::uint64_t serial_ = shared_.links_made++;
    State state_ = State::connecting;
    LinkId id_;
    LinkId named_as_;  // in packets: one that turns a peer away takes the id that the peer used
    LinkId peer_id_ = LinkId::none;
    Address peer_;
    std::uint16_t region_qpn_ = 0;
    Status status_ = Status::ok;  // why it ended
    std::shared_ptr<const AddressHandle> address_handle_;
    bool accepted_ = false;
    bool proved_ = false;
    bool advanced_ = false;   // since on_advance()
    bool blocked_ = false;    // on_advance() is due once there is room
    bool held_back_ = false;  // by a peer that refuses packets

    // The link's own packets go one at a time, and so in order.
    std::optional<EfaKind> owed_;
    bool own_in_flight_ = false;
    bool asking_ = false;  // in the notice that is owed
    Time ask_at_ = never;
    Duration ask_pause_{};

    std::uint64_t sent_ = 0;
    std::uint64_t awaited_ = 0;    // the last ticket
    std::uint64_t delivered_ = 0;  // all packets before this
    std::uint64_t acked_ = 0;      // the same, by the device's word alone
    std::uint64_t first_lost_ = UINT64_MAX;
    List<Work, Unacked> unacked_;      // by number
    List<Work, Borrowing> borrowing_;  // those whose payload the device may read
    std::uint32_t postponed_ = 0;      // of those in flight, the ones that have found no receive
    std::uint32_t in_flight_ = 0;
    std::uint32_t unended_rdma_ = 0;
    Trust trust_;
    Time acked_at_{};                   // the last time, of a packet or immediate that the peer must raise
    std::vector<PoolId> doubted_rdma_;  // that needs a pledge, and has the device's word alone

    bool has_immediates_ = false;  // though the peer may lack the room for now
    bool denying_writes_ = false;  // in the notice that is owed
    WriteAllowance allowance_;
    WriteGrant grant_{shared_.write_room};

    Pledge pledge_;
    std::optional<WorkQueues::Horizon> horizon_;  // from when a sealed pledge ran out
    List<Shelved> refused_;
    Time offer_at_ = never;
};

}  // namespace srd::efa
