#include "support/simulation.hpp"

#include "support/host_memory.hpp"

namespace srd::test {
namespace {

// How long a host may take to notice an arrival. It varies, or flows would lock into one phase for ever.
constexpr Duration slowest_reaction = 3us;
constexpr std::size_t most_quoted = 512;

std::int64_t size_on_wire(const Place& to, std::size_t datagram_size) {
    return static_cast<std::int64_t>(datagram_size + Simulation::ip_overhead(to) +
                                     Simulation::ethernet_overhead);
}

}  // namespace

// A socket, and what its host's kernel has learnt of MTUs.
class Simulation::Port final : public udp::Network {
public:
    Port(Simulation& simulation, Station& station, std::size_t datagram_size, std::uint8_t number = 0)
        : simulation_(simulation), station_(station), datagram_size_(datagram_size), number_(number) {
        station_.port = this;
    }
    ~Port() override {
        for (Flight* flight : inbox_) simulation_.retire(*flight);
        if (station_.port == this) station_.port = nullptr;
    }

    Time now() const override { return simulation_.now(); }
    Place place() const override { return station_.place; }
    std::size_t receive_window() const override { return simulation_.conditions.socket_bytes; }
    int descriptor() const override { return -1; }
    std::size_t datagram_size(const udp::Route& to) const override {
        const auto learnt = learnt_sizes_.find(to);
        return learnt == learnt_sizes_.end() ? datagram_size_ : learnt->second;
    }

    Sent send(const udp::Route& to, udp::PathIndex path, const udp::Train& train) override {
        const HostMemory::Use kernel(nullptr);
        const Conditions& conditions = simulation_.conditions;
        const std::int64_t waiting =
            (station_.sending_until - simulation_.now_) / conditions.time_per_byte / station_.slowness;
        if (waiting > static_cast<std::int64_t>(conditions.socket_bytes)) return Sent::not_now;
        // The kernel fragments a lone datagram without a word.
        const std::size_t limit = datagram_size(to);
        const bool refused = !train.lone() && train.segment_size > limit;
        Station& receiver = simulation_.station_at(to);
        for (udp::Train rest = train; !rest.empty();) {
            std::array<std::byte, udp::max_datagram_size> room;
            const Bytes datagram = rest.pop().copy_to(room);
            simulation_.transmit(station_, receiver, path, datagram).fragmented = datagram.size() > limit;
        }
        return refused ? Sent::too_large : Sent::yes;
    }

    bool receive(udp::DatagramEvents& events, bool) override {
        HostMemory* const memory = HostMemory::current();
        const HostMemory::Use kernel(nullptr);
        const bool any = !inbox_.empty();
        unread_bytes_ = 0;
        for (Flight* flight : std::exchange(inbox_, {})) {
            if (const HostMemory::Use host(memory); flight->kind == Flight::Kind::refusal)
                events.on_trouble({flight->from->place, number_}, flight->bytes, Trouble::refused);
            else
                events.on_datagram({flight->from->place, number_}, flight->bytes, flight->congestion);
            simulation_.retire(*flight);
        }
        return any;
    }

    void take(Flight& flight) {
        if (station_.stopped && unread_bytes_ > simulation_.conditions.socket_bytes)
            return simulation_.retire(flight);
        unread_bytes_ += flight.bytes.size();
        inbox_.push_back(&flight);
    }
    void learn_mtu(const Place& to, std::size_t mtu) {
        learnt_sizes_[to] = std::min(datagram_size_, mtu - ip_overhead(to));
    }

private:
    Simulation& simulation_;
    Station& station_;
    std::size_t datagram_size_;
    std::uint8_t number_;
    std::map<Place, std::size_t> learnt_sizes_;
    std::vector<Flight*> inbox_;
    std::size_t unread_bytes_ = 0;
};

// The sockets of a host that is on several networks.
class Simulation::Ports final : public udp::Network {
public:
    Ports(Simulation& simulation, std::uint16_t qpn, std::span<const udp::Listing> listings) {
        for (const udp::Listing& listing : listings)
            ports_.emplace_back(simulation, simulation.station_at({listing.gid, qpn}), listing.datagram_size,
                                ports_.size());
    }

    Time now() const override { return ports_[0].now(); }
    Place place() const override { return ports_[0].place(); }
    std::size_t receive_window() const override { return ports_[0].receive_window(); }
    int descriptor() const override { return -1; }
    std::size_t datagram_size(const udp::Route& to) const override {
        return ports_[to.socket].datagram_size(to);
    }
    std::vector<udp::Way> ways_to(const Place& to) const override {
        for (std::size_t index = 0; index < ports_.size(); ++index) {
            const Gid own = ports_[index].place().gid;
            if (share_prefix(own, to.gid, 120))
                return {
                    {{to, static_cast<std::uint8_t>(index)}, own, udp::Way::Reach::on_subnet, own == to.gid}};
        }
        return {{to, place().gid}};
    }
    Sent send(const udp::Route& to, udp::PathIndex path, const udp::Train& train) override {
        return ports_[to.socket].send(to, path, train);
    }
    bool receive(udp::DatagramEvents& events, bool thorough) override {
        bool any = false;
        for (Port& port : ports_) any |= port.receive(events, thorough);
        return any;
    }

private:
    std::deque<Port> ports_;
};

std::unique_ptr<QueuePair> Simulation::open(const QueuePairContext& context, const Address& address,
                                            std::vector<udp::Listing> listings) {
    auto ports = std::make_unique<Ports>(*this, address.qpn, listings);
    return std::make_unique<udp::UdpQueuePair>(context, std::move(ports), address, std::move(listings));
}

std::unique_ptr<QueuePair> Simulation::open(const QueuePairContext& context, const Address& address,
                                            std::size_t datagram_size) {
    return std::make_unique<udp::UdpQueuePair>(
        context, std::make_unique<Port>(*this, station_at(address.place()), datagram_size), address);
}

void Simulation::drive(const Place& place, Turn turn) {
    station_at(place).turn = std::move(turn);
    set_stopped(place, false);
}

void Simulation::set_stopped(const Place& place, bool stopped) {
    Station& station = station_at(place);
    station.stopped = stopped;
    station.turn_at = never;
    wake(station, now());
}

void Simulation::inject(const Place& from, const Place& to, Bytes datagram) {
    arrive(launch(station_at(from), station_at(to), datagram));
}

void Simulation::refuse(const Place& from, const Place& to, Bytes datagram) {
    send_back(launch(station_at(from), station_at(to), datagram), Flight::Kind::refusal);
}

Duration Simulation::queueing_at(const Place& place) {
    return std::chrono::ceil<Duration>(std::max(station_at(place).receiving_until, now_) - now_);
}

void Simulation::advance(Time wanted) {
    constexpr Duration end_of_time = 2400h;  // picoseconds overflow soon after
    const Picoseconds limit = std::min(std::max(wanted, now() + 1ns) - start, end_of_time);
    while (!events_.empty() && events_.top().time <= limit) {
        const Event event = events_.top();
        events_.pop();
        now_ = std::max(now_, event.time);
        switch (event.kind) {
        case Event::Kind::at_route: cross_route(*event.flight); break;
        case Event::Kind::at_switch: cross_switch(*event.flight); break;
        case Event::Kind::at_host: return arrive(*event.flight);
        case Event::Kind::turn: return take_turn(*event.station);
        }
    }
    now_ = limit;
}

bool Simulation::run_until(const std::function<bool()>& done, Duration limit) {
    for (const Time deadline = now() + limit; !done(); advance(deadline)) {
        if (now() >= deadline) return false;
    }
    return true;
}

void Simulation::run_for(Duration time) {
    for (const Time deadline = now() + time; now() < deadline;) advance(deadline);
}

Simulation::Station& Simulation::station_at(const Place& place) {
    const auto [entry, added] = stations_.try_emplace(place);
    if (added) entry->second = {.place = place, .hash = scramble(salt_ + stations_.size())};
    return entry->second;
}

Simulation::Flight& Simulation::launch(Station& from, Station& to, Bytes bytes) {
    if (spare_flights_.empty()) retire(flights_.emplace_back());
    Flight& flight = *spare_flights_.back();
    spare_flights_.pop_back();
    flight = {.from = &from, .to = &to, .bytes = std::move(flight.bytes)};
    flight.bytes.assign(bytes.begin(), bytes.end());
    return flight;
}

void Simulation::schedule(Picoseconds time, Event::Kind kind, Flight& flight) {
    events_.push({time, ++scheduled_, kind, &flight, nullptr});
}

void Simulation::wake(Station& station, Time time) {
    if (!station.turn || station.stopped || time >= station.turn_at) return;
    station.turn_at = time;
    events_.push({time - start, ++scheduled_, Event::Kind::turn, nullptr, &station});
}

void Simulation::take_turn(Station& station) {
    if (station.turn_at > now()) return;  // an earlier turn has overtaken this one
    station.turn_at = never;
    const Time next = Turn(station.turn)();  // a copy, since the host may end in it
    wake(station, std::max(next, now() + 100ns));
}

Simulation::Flight& Simulation::transmit(Station& from, Station& to, udp::PathIndex path, Bytes datagram) {
    Flight& flight = launch(from, to, datagram);
    if (tap) tap(flight.bytes);
    from.sent_bytes += datagram.size();
    const std::uint64_t flow = scramble(scramble(from.hash + path) + to.hash);
    trace = scramble(trace + flow + now_.count()) + datagram.size();
    flight.route = flow % routes.size();
    flight.doomed = vanishes(flight);
    from.sending_until = std::max(from.sending_until, now_) + size_on_wire(to.place, flight.bytes.size()) *
                                                                  conditions.time_per_byte * from.slowness;
    schedule(from.sending_until, Event::Kind::at_route, flight);
    return flight;
}

bool Simulation::vanishes(const Flight& flight) {
    return conditions.partitioned || cuts.contains({flight.from->place, flight.to->place}) ||
           dice_.chance(conditions.loss);
}

void Simulation::cross_route(Flight& flight) {
    Route& route = routes.at(flight.route);
    route.offered_bytes += flight.bytes.size();
    if (route.dead || flight.doomed) return retire(flight);
    if (!flight.fragmented && flight.bytes.size() + ip_overhead(flight.to->place) > route.mtu)
        return route.reports_mtu ? send_back(flight, Flight::Kind::mtu_report) : retire(flight);
    const bool bottleneck = route.time_per_byte > 0ns;
    if (bottleneck && !enqueue(flight, route.busy_until, route.time_per_byte)) return retire(flight);

    const auto pass_on = [&](Flight& copy) {
        const Duration lag = dice_.chance(conditions.reordering) ? dice_.between(0ns, conditions.lag) : 0ns;
        schedule((bottleneck ? route.busy_until : now_) + conditions.delay + route.detour + lag,
                 Event::Kind::at_switch, copy);
    };
    pass_on(flight);
    if (dice_.chance(conditions.duplication)) pass_on(launch(*flight.from, *flight.to, flight.bytes));
}

void Simulation::cross_switch(Flight& flight) {
    if (!enqueue(flight, flight.to->receiving_until, conditions.time_per_byte)) return retire(flight);
    schedule(flight.to->receiving_until, Event::Kind::at_host, flight);
}

// False if the queue is full.
bool Simulation::enqueue(Flight& flight, Picoseconds& busy_until, Picoseconds time_per_byte) {
    busy_until = std::max(busy_until, now_);
    const std::int64_t size = size_on_wire(flight.to->place, flight.bytes.size());
    const auto waiting = static_cast<std::size_t>((busy_until - now_) / time_per_byte);
    if (waiting + size > conditions.queue_bytes) {
        ++overflows;
        return false;
    }
    if (waiting > conditions.marking_bytes) {
        flight.congestion = udp::Congestion::marked;
        ++marks;
    }
    busy_until += size * time_per_byte;
    return true;
}

void Simulation::arrive(Flight& flight) {
    Station& station = *flight.to;
    if (!station.port || (rejecting.contains(station.place) && flight.kind == Flight::Kind::datagram)) {
        const bool refused = conditions.refusals && flight.kind == Flight::Kind::datagram;
        return refused ? send_back(flight, Flight::Kind::refusal) : retire(flight);
    }
    if (flight.kind == Flight::Kind::mtu_report) {
        station.port->learn_mtu(flight.from->place, routes.at(flight.route).mtu);
        return retire(flight);
    }
    station.port->take(flight);
    wake(station, now() + dice_.between(0ns, slowest_reaction));
}

// Turns the datagram into the ICMP error that quotes it.
void Simulation::send_back(Flight& flight, Flight::Kind kind) {
    flight.kind = kind;
    std::swap(flight.from, flight.to);
    flight.bytes.resize(std::min(flight.bytes.size(), most_quoted));
    if (vanishes(flight)) return retire(flight);
    schedule(now_ + conditions.delay, Event::Kind::at_host, flight);
}

}  // namespace srd::test
