// One queue pair's traffic: its links, over shared rings where the peer is near and else over UDP.
#pragma once

#include <memory>
#include <unordered_set>

#include "host/ledger.hpp"
#include "initiator.hpp"
#include "local_links.hpp"
#include "target.hpp"

namespace efasim {

class Wire final : private srd::LinkEvents, private Initiator::Routes {
public:
    // How long it is worth waiting to settle.
    static constexpr srd::Duration patience = 500ms;

    // Throws EADDRINUSE if the number is taken.
    Wire(Poller& poller, DeviceId device, const Ledger::DeviceState& state, std::uint16_t qpn);

    std::uint16_t qpn() const { return qpn_; }
    void attach(WireOwner& owner);
    Initiator& initiator() { return initiator_; }

    // Says whether there was anything to do.
    bool service(Time now);
    // Has the poller's descriptor tell of work, and gives the time at which to come back regardless.
    Time arm();
    // Whether peers have all that we owe them.
    bool settled() const;

    // The owner is going. The wire stays until peers have its verdicts and its goodbye.
    void leave();
    bool gone() const { return said_goodbye_ && network_->drained(); }
    // If a forked child kept the sockets, the queue pair would seem to outlive its process.
    void close_in_child() const;

private:
    bool is_cut_off() const override { return said_goodbye_ || is_down(); }
    Peer& peer_at(const srd::Place& place) override;
    void transmit(Peer& peer) override;
    bool is_down() const { return state_.down_until.load() != Time{} && state_.is_down(Clock::now()); }
    Peer& add_peer(srd::Link& link, const srd::Place& place);
    bool poll_network(Time now);
    void say_goodbye();
    Status explain(const Peer& peer, Status status);

    bool on_accept(srd::Link& link, const srd::Address& address) override;
    bool on_packet(srd::Link& link, Bytes bytes) override;
    void on_advance(srd::Link& link) override { transmit(*static_cast<Peer*>(link.owner)); }
    void on_failure(srd::Link& link, Status status) override;
    // The links' own RDMA knows nothing of EFA's rules, and is not used.
    void on_rdma_done(srd::Link&, srd::PoolId, Status) override {}
    bool on_immediate(srd::Link&, const srd::Immediate&) override { return true; }

    Poller& poller_;
    const Ledger::DeviceState& state_;
    std::uint16_t qpn_;
    srd::Place place_;
    srd::Settings settings_;
    srd::Stats stats_;

    std::unordered_map<const srd::Link*, Peer> peers_;
    // Peers that connect to each other at once have two links, and send on one each.
    std::unordered_map<srd::Place, Peer*, srd::Place::Hash> routes_;
    std::unordered_set<srd::Place, srd::Place::Hash> fallen_silent_;
    Initiator initiator_;
    Target target_;

    LocalLinks local_;
    std::unique_ptr<srd::QueuePair> network_;
    Poller::Watch network_watch_;
    Time network_due_ = srd::never;

    Time goodbye_at_ = srd::never;
    bool said_goodbye_ = false;
};

}  // namespace efasim
