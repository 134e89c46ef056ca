// One queue pair's traffic: cuts requests into packets, puts them together again, and returns verdicts.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <random>
#include <unordered_set>

#include "device/queue_pair.hpp"
#include "packet.hpp"
#include "protection_domain.hpp"

namespace efasim {

using srd::Time;

// What all the wires of a process share.
struct Poller {
    srd::Descriptor epoll;
    srd::Alarm alarm;
    srd::Activity activity{alarm};
    std::uint64_t wires_opened = 0;
    std::uint64_t requests = 0;

    bool has_failed() const { return requests >= Config::current().failing_request; }
};

class Wire final : private srd::LinkEvents {
public:
    // The queue pair, which judges what arrives.
    class Owner {
    public:
        virtual const EmulatedPd& domain() const = 0;
        // Asked for each fragment, before it touches memory.
        virtual Status admit(const Packet& packet) = 0;
        // All of a send, or of a write with immediate, has arrived, and its last fragment has been admitted.
        virtual Status deliver(const Packet& packet, Bytes message) = 0;
        virtual void complete(const WorkRequest& request, Status status) = 0;

    protected:
        ~Owner() = default;
    };

    // With a `qpn` of 0 it takes any.
    Wire(Poller& poller, DeviceId device, std::uint16_t qpn);
    ~Wire();

    std::uint16_t qpn() const { return srd_->address().qpn; }
    int descriptor() const { return srd_->descriptor(); }
    void attach(Owner& owner) { owner_ = &owner; }

    // Whether the device has stopped for good. To its peers, its queue pairs have gone.
    bool has_failed() const { return poller_.has_failed(); }
    // False if it fails at this one.
    bool count_request() {
        ++poller_.requests;
        return !has_failed();
    }

    // Owner::complete() follows, except for a datagram.
    void submit(WorkRequest request);
    // Ends the requests to one device, or all of them, with Status::flushed.
    void flush(std::optional<DeviceId> device = std::nullopt);
    // Forgets the requests without a word.
    void cancel();

    // The poller's epoll has reported this wire.
    void note_readable() { readable_ = true; }
    // Says whether there was anything to do.
    bool service(Time now);
    Time deadline();
    // Whether peers have all that we owe them.
    bool settled() const;

    // The owner is going. The wire stays until peers have its verdicts and its goodbye.
    void leave();
    bool gone() const { return said_goodbye_ && srd_->drained(); }

    // How long it is worth waiting to settle.
    static constexpr srd::Duration patience = std::chrono::milliseconds(500);

private:
    // A request of which some fragments are still to come.
    struct Reassembly {
        std::uint32_t bytes = 0;
        Status status = Status::ok;
        std::vector<std::byte> message;
    };
    struct Peer {
        srd::Place place;
        srd::Link* link = nullptr;
        std::deque<Packet> notices;          // verdicts and probes
        std::deque<Packet> reads;            // the peer's, which we are answering
        std::deque<std::uint32_t> requests;  // ours, not yet sent in full
        std::unordered_map<std::uint32_t, Reassembly> arrivals;
    };

    bool on_accept(srd::Link& link, const srd::Address& address) override;
    bool on_packet(srd::Link& link, Bytes bytes) override;
    void on_advance(srd::Link& link) override { transmit(*static_cast<Peer*>(link.owner)); }
    void on_failure(srd::Link& link, Status status) override;
    // The links' own RDMA knows nothing of EFA's rules, and is not used.
    void on_rdma_done(srd::Link&, srd::PoolId, Status) override {}
    bool on_immediate(srd::Link&, const srd::Immediate&) override { return true; }

    void transmit(Peer& peer);
    bool send_notice(Peer& peer);
    static MutableBytes reserve(Peer& peer, std::size_t wanted);
    static void commit(Peer& peer, Packet& packet, MutableBytes room);

    // As the initiator.
    void start(WorkRequest& request);
    bool send_request(Peer& peer);
    void on_read_data(WorkRequest& request, const Packet& packet, Bytes data);
    void on_verdict(WorkRequest& request, Status status);
    void finish(WorkRequest& request, Status status);
    void finish_if(Status status, auto condition);
    void probe_peers();
    bool strikes(double probability) { return std::bernoulli_distribution(probability)(random_); }

    // As the target.
    void on_request(Peer& peer, const Packet& packet, Bytes data);
    Status absorb(Reassembly& arrival, const Packet& packet, Bytes data);
    bool send_read_data(Peer& peer);
    static void answer(Peer& peer, Packet packet, Status status);

    Poller& poller_;
    Owner* owner_ = nullptr;
    srd::Settings settings_;
    srd::Stats stats_;
    std::mt19937_64 random_;
    std::unordered_map<srd::Place, Peer, srd::Place::Hash> peers_;
    std::unordered_set<srd::Place, srd::Place::Hash> fallen_silent_;
    std::unique_ptr<srd::QueuePair> srd_;

    std::unordered_map<std::uint32_t, WorkRequest> requests_;
    std::uint32_t last_id_ = 0;
    std::multimap<Time, std::uint32_t> postponed_;
    Time probe_at_ = srd::never;
    Time goodbye_at_ = srd::never;
    bool said_goodbye_ = false;
    bool readable_ = false;
    bool has_output_ = false;
};

}  // namespace efasim
