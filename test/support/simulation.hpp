// A network in memory and in virtual time. The same seed gives the same run.
#pragma once

#include <functional>
#include <map>
#include <random>
#include <vector>

#include "device/udp/queue_pair.hpp"

namespace srd::test {

class Simulation {
public:
    using Datagram = std::vector<std::byte>;

    struct Conditions {
        Duration delay = 20us;
        Duration time_per_byte = 1ns;   // of the port in front of each receiver...
        std::size_t queue_bytes = MiB;  // ...and what may wait there
        double loss = 0;
        double duplication = 0;
        double reordering = 0;
        bool partitioned = false;
    };

    explicit Simulation(std::uint64_t seed = 1) : random_(seed) {}

    std::unique_ptr<QueuePair> open(const QueuePairContext& context, const Address& address,
                                    std::size_t datagram_size = 1472) {
        return std::make_unique<udp::UdpQueuePair>(
            context, std::make_unique<Port>(*this, address.place(), datagram_size), address);
    }

    Time now() const { return now_; }

    // Moves to `wanted` or to the next arrival, whichever is first.
    void advance(Time wanted) {
        for (const auto& [place, inbox] : inboxes_) {
            const auto next = inbox.flights.upper_bound(now_);
            if (next != inbox.flights.end()) wanted = std::min(wanted, next->first);
        }
        now_ = std::max(wanted, now_ + 1ns);
    }

    // Bypasses the conditions.
    void inject(const Place& from, const Place& to, Bytes datagram) {
        inboxes_[to].flights.emplace(now_, Flight{from, {datagram.begin(), datagram.end()}});
    }

    Conditions conditions;
    std::function<void(Datagram&)> tap;  // sees, and may change, all that is sent
    std::size_t overflows = 0;

private:
    struct Flight {
        Place from;
        Datagram datagram;
    };
    struct Inbox {
        std::multimap<Time, Flight> flights;
        Time busy_until{};
    };

    class Port final : public udp::Network {
    public:
        Port(Simulation& simulation, const Place& place, std::size_t datagram_size)
            : simulation_(simulation), place_(place), datagram_size_(datagram_size) {
            simulation_.inboxes_[place] = {};
        }

        Time now() const override { return simulation_.now_; }
        Place place() const override { return place_; }
        std::size_t receive_window() const override { return MiB; }
        std::size_t datagram_size(const Place&) const override { return datagram_size_; }
        int descriptor() const override { return -1; }

        Sent send(const Place& to, udp::PathIndex, Bytes datagrams, std::size_t segment_size) override {
            while (!datagrams.empty()) {
                const Bytes datagram = datagrams.first(std::min(segment_size, datagrams.size()));
                simulation_.carry(to, {place_, {datagram.begin(), datagram.end()}});
                datagrams = datagrams.subspan(datagram.size());
            }
            return Sent::yes;
        }

        bool receive(udp::DatagramEvents& events, bool) override {
            auto& flights = simulation_.inboxes_[place_].flights;
            bool any = false;
            for (; !flights.empty() && flights.begin()->first <= now(); any = true) {
                const auto flight = flights.extract(flights.begin());
                events.on_datagram(flight.mapped().from, flight.mapped().datagram, udp::Congestion::none);
            }
            return any;
        }

    private:
        Simulation& simulation_;
        Place place_;
        std::size_t datagram_size_;
    };

    bool strikes(double probability) {
        return static_cast<double>(random_() % 10'000) < probability * 10'000;
    }

    void carry(const Place& to, Flight flight) {
        if (tap) tap(flight.datagram);
        if (conditions.partitioned || strikes(conditions.loss)) return;
        Inbox& inbox = inboxes_[to];
        const Time start = std::max(inbox.busy_until, now_);
        if (static_cast<std::size_t>((start - now_) / conditions.time_per_byte) > conditions.queue_bytes) {
            ++overflows;
            return;
        }
        inbox.busy_until = start + conditions.time_per_byte * std::ssize(flight.datagram);
        for (int copies = strikes(conditions.duplication) ? 2 : 1; copies > 0; --copies) {
            const Duration lag(strikes(conditions.reordering) ? random_() % 200'000 : 0);
            inbox.flights.emplace(inbox.busy_until + conditions.delay + lag, flight);
        }
    }

    std::mt19937_64 random_;
    Time now_{1h};
    std::map<Place, Inbox> inboxes_;
};

}  // namespace srd::test
