// A network in memory and in virtual time. The same seed gives the same run.
//
//   sender ── its link ──┬─ route ─┬── switch port ── receiver
//                        ├─ route ─┤
//                        └─ route ─┘
//
// Each place is a host with a link of its own. A hash of both places and the source port picks the route.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <queue>
#include <set>
#include <vector>

#include "device/udp/queue_pair.hpp"
#include "support/dice.hpp"

namespace srd::test {

class Simulation {
public:
    using Datagram = std::vector<std::byte>;
    using Picoseconds = std::chrono::duration<std::int64_t, std::pico>;

    // These and the routes may change at any time.
    struct Conditions {
        Duration delay = 20us;                 // one way
        Picoseconds time_per_byte = 1ns;       // of every link
        std::size_t queue_bytes = MiB;         // what may wait at a switch port
        std::size_t marking_bytes = SIZE_MAX;  // a longer queue sets ECN's mark
        std::size_t socket_bytes = MiB;        // each host's send buffer, and its receive window
        double loss = 0;
        double duplication = 0;
        double reordering = 0;
        Duration lag = 200us;  // the most that a reordered datagram is late by
        bool partitioned = false;
        bool refusals = false;  // ICMP answers what comes to a closed port
    };

    struct Route {
        bool dead = false;
        Duration detour{};
        Picoseconds time_per_byte{};  // if it is a bottleneck
        std::size_t mtu = SIZE_MAX;
        bool reports_mtu = false;  // by ICMP; otherwise it is a black hole for larger datagrams

        std::uint64_t offered_bytes = 0;
        Picoseconds busy_until{};
    };

    // Does a host's work, and says when it next has some even if nothing arrives.
    using Turn = std::function<Time()>;

    explicit Simulation(std::uint64_t seed = 1) : dice_(seed), salt_(dice_.below(UINT64_MAX)) {}

    // What IP and UDP add to a datagram, and what Ethernet adds to that, with its preamble and gap.
    static std::size_t ip_overhead(const Place& place) { return is_ipv4(place.gid) ? 28 : 48; }
    static constexpr std::size_t ethernet_overhead = 38;

    // It takes the place over from any queue pair that was there.
    std::unique_ptr<QueuePair> open(const QueuePairContext& context, const Address& address,
                                    std::size_t datagram_size = 1472);
    // The same with a link for each listing. Addresses that differ only in their last byte share a network.
    std::unique_ptr<QueuePair> open(const QueuePairContext& context, const Address& address,
                                    std::vector<udp::Listing> listings);
    void slow_down(const Place& sender, int times) { station_at(sender).slowness = times; }
    // From now on the simulation calls `turn`, unless that is empty, whenever the host has work.
    void drive(const Place& place, Turn turn);
    void wake(const Place& place) { wake(station_at(place), now()); }
    // A stopped host gets no turns, and its socket keeps what it has room for.
    void set_stopped(const Place& place, bool stopped);
    bool stopped(const Place& place) { return station_at(place).stopped; }

    Time now() const { return start + std::chrono::ceil<Duration>(now_); }
    // Moves to `wanted`, or only until a datagram has arrived or a host has had its turn.
    void advance(Time wanted);
    bool run_until(const std::function<bool()>& done, Duration limit);
    void run_for(Duration time);
    // Nothing is in flight, and no driven host waits for a deadline.
    bool quiet() const { return events_.empty(); }

    // Arrives at once, whatever the conditions.
    void inject(const Place& from, const Place& to, Bytes datagram);
    // As if ICMP had answered this datagram.
    void refuse(const Place& from, const Place& to, Bytes datagram);

    Conditions conditions;
    std::vector<Route> routes{1};
    std::set<std::pair<Place, Place>> cuts;  // nothing passes from the first to the second
    std::set<Place> rejecting;               // as if nothing listened there
    std::function<void(Datagram&)> tap;      // sees, and may change, all that is sent

    std::uint64_t overflows = 0;
    std::uint64_t marks = 0;
    std::uint64_t trace = 0;  // a digest of when each datagram left, for where, and how large it was
    std::uint64_t bytes_sent_by(const Place& place) { return station_at(place).sent_bytes; }
    // How long a datagram for `place` would now wait at its switch port.
    Duration queueing_at(const Place& place);

private:
    class Port;
    class Ports;
    struct Station;
    static constexpr Time start{1h};

    struct Flight {
        enum class Kind { datagram, refusal, mtu_report };
        Kind kind = Kind::datagram;
        Station* from = nullptr;
        Station* to = nullptr;
        std::size_t route = 0;
        udp::Congestion congestion = udp::Congestion::none;
        bool fragmented = false;
        bool doomed = false;
        Datagram bytes;
    };

    struct Station {
        Place place;
        std::uint64_t hash = 0;
        Port* port = nullptr;
        std::uint64_t sent_bytes = 0;
        int slowness = 1;  // of its link, in sending
        Picoseconds sending_until{};
        Picoseconds receiving_until{};
        Turn turn;
        Time turn_at = never;
        bool stopped = false;
    };

    struct Event {
        enum class Kind { at_route, at_switch, at_host, turn };
        Picoseconds time;
        std::uint64_t order;
        Kind kind;
        Flight* flight;
        Station* station;

        bool operator>(const Event& other) const {
            return time != other.time ? time > other.time : order > other.order;
        }
    };

    Station& station_at(const Place& place);
    Flight& launch(Station& from, Station& to, Bytes bytes);
    void retire(Flight& flight) { spare_flights_.push_back(&flight); }
    void schedule(Picoseconds time, Event::Kind kind, Flight& flight);
    void wake(Station& station, Time time);

    Flight& transmit(Station& from, Station& to, udp::PathIndex path, Bytes datagram);
    void cross_route(Flight& flight);
    void cross_switch(Flight& flight);
    void arrive(Flight& flight);
    void take_turn(Station& station);
    void send_back(Flight& flight, Flight::Kind kind);
    bool enqueue(Flight& flight, Picoseconds& busy_until, Picoseconds time_per_byte);
    bool vanishes(const Flight& flight);

    Dice dice_;
    std::uint64_t salt_;
    Picoseconds now_{};
    std::uint64_t scheduled_ = 0;
    std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
    std::map<Place, Station> stations_;
    std::deque<Flight> flights_;
    std::vector<Flight*> spare_flights_;
};

}  // namespace srd::test
