// A queue pair's own requests: it holds some back, sends them, sends them again, and completes them.
#pragma once

#include <queue>
#include <random>

#include "peer.hpp"
#include "poller.hpp"
#include "request.hpp"

namespace efasim {

class Initiator {
public:
    class Routes {
    public:
        virtual bool is_cut_off() const = 0;
        virtual Peer& peer_at(const srd::Place& place) = 0;
        virtual void transmit(Peer& peer) = 0;

    protected:
        ~Routes() = default;
    };

    // How long a request is held back, for others to overtake it.
    static constexpr srd::Duration longest_hold = 20us;

    Initiator(Routes& routes, std::uint64_t seed) : routes_(routes), random_(seed) {}
    void serve(WireOwner& owner) { owner_ = &owner; }

    // A blank one, with the memory that an earlier one had for its snapshot.
    WorkRequest blank_request();
    // WireOwner::complete() follows, except for a datagram.
    void submit(WorkRequest request);
    // Ends the requests to one device, or all of them, with Status::flushed.
    void flush(std::optional<DeviceId> device);
    // Forgets the requests without a word.
    void cancel();
    bool has_datagrams() const { return datagrams_ > 0; }

    // Both say whether they got anywhere.
    bool send_request(Peer& peer);
    bool run_timers(Time now);
    Time deadline() const {
        return std::min(probe_at_, postponed_.empty() ? srd::never : postponed_.top().first);
    }

    void on_answer(Peer& peer, const Packet& packet, const Fragment& fragment);
    // False if no answer to a read is waiting to be copied.
    bool copy_borrowed();
    void on_failure(const Peer& peer, Status status);

private:
    struct Flight {
        WorkRequest request;
        std::uint64_t serial = 0;
        Peer* peer = nullptr;  // null while it is postponed
        std::uint32_t bytes_read = 0;
        bool may_lend = true;
        bool rerouted = false;
        Time stranded_at = srd::never;
    };
    using Timer = std::pair<Time, srd::PoolId>;

    void start(Flight& flight);
    void postpone(Flight& flight, srd::Duration pause);
    // Times a request while the device is cut off, and says whether that has ended it.
    bool strand(Flight& flight);
    void on_verdict(Flight& flight, Status status);
    void finish(Flight& flight, Status status);
    void forget(Flight& flight);
    std::vector<srd::PoolId> flights_where(auto condition);
    struct Borrowed {
        const Peer* peer;  // which may have gone, and then has no flight
        Packet packet;
        Fragment fragment;
    };

    Flight* flight_of(const Packet& packet, const Peer* peer);
    void take_answer(const Peer* peer, const Packet& packet, const Fragment& fragment);
    void probe_peers();
    bool strikes(double probability) {
        return probability > 0 && std::bernoulli_distribution(probability)(random_);
    }

    Routes& routes_;
    WireOwner* owner_ = nullptr;
    std::mt19937_64 random_;
    srd::Pool<Flight> flights_;
    std::deque<Borrowed> borrowed_;
    std::uint64_t submitted_ = 0;
    std::size_t datagrams_ = 0;
    std::vector<std::vector<std::byte>> spare_snapshots_;
    std::priority_queue<Timer, std::vector<Timer>, std::greater<>> postponed_;
    Time probe_at_ = srd::never;
};

}  // namespace efasim
