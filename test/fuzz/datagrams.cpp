// Two real UDP queue pairs talk while the fuzzer spoils the datagrams between them, in virtual time. One of
// them also has a link with a third, which must not notice, and hears from a stranger, who must gain nothing.
#include <sanitizer/allocator_interface.h>

#include <set>

#include "device/udp/queue_pair.hpp"
#include "fuzz/input.hpp"
#include "support/node.hpp"

namespace srd::fuzz {
namespace {

constexpr std::uint16_t victim_port = 1, partner_port = 2, bystander_port = 3;
const Place strangers_place{.gid = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1},
                            .qpn = partner_port};

// Each endpoint may have an address on each of two wires.
Gid gid_on(std::uint8_t wire) {
    Gid gid = ipv4_loopback;
    gid.back() += wire;
    return gid;
}
std::uint8_t wire_of(const Place& place) { return place.gid == gid_on(1); }

struct Datagram {
    Place from, to;
    Packet bytes;
    udp::Congestion congestion = udp::Congestion::none;
    bool refusal = false;  // it has come back, quoted
};

struct Air {
    Time now = Time() + 1h;
    std::size_t datagram_size = udp::max_datagram_size;
    bool sockets_full = false;
    std::deque<Datagram> in_flight;
};

class MockNetwork final : public udp::Network {
public:
    MockNetwork(Air& air, const Place& place) : air_(air), place_(place) {}

    Time now() const override { return air_.now; }
    Place place() const override { return place_; }
    std::size_t receive_window() const override { return MiB; }
    std::size_t datagram_size(const udp::Route&) const override { return air_.datagram_size; }
    std::vector<udp::Way> ways_to(const Place& to) const override {
        return {{{to, wire_of(to)}, gid_on(wire_of(to))}};
    }
    int descriptor() const override { return -1; }

    Sent send(const udp::Route& to, udp::PathIndex path, const udp::Train& train) override {
        check(path < Settings().paths && train.segment_size > 0 &&
                  train.segment_size <= udp::max_datagram_size && train.bytes.size() <= udp::max_batch_bytes,
              "a batch is one that a socket takes");
        if (answered_stranger_) {
            *answered_stranger_ += train.bytes.size();
            return Sent::yes;
        }
        if (air_.sockets_full) return Sent::not_now;
        if (train.segment_size > air_.datagram_size) return Sent::too_large;
        for (udp::Train rest = train; !rest.empty();) {
            const udp::Train datagram = rest.pop();
            air_.in_flight.push_back({{gid_on(to.socket), place_.qpn}, to, Packet(datagram.bytes.size())});
            datagram.copy_to(air_.in_flight.back().bytes);
        }
        return Sent::yes;
    }

    bool receive(udp::DatagramEvents& events, bool) override {
        const std::vector<Datagram> datagrams = std::exchange(arrived, {});
        for (const Datagram& datagram : datagrams) {
            if (datagram.refusal)
                events.on_trouble({datagram.from, wire_of(datagram.from)}, datagram.bytes, Trouble::refused);
            else if (datagram.from == strangers_place)
                receive_from_stranger(events, datagram.bytes);
            else
                events.on_datagram({datagram.from, wire_of(datagram.to)}, datagram.bytes,
                                   datagram.congestion);
        }
        return !datagrams.empty();
    }

    std::vector<Datagram> arrived;

private:
    void receive_from_stranger(udp::DatagramEvents& events, Bytes datagram) {
        answered_stranger_ = 0;
        const std::size_t memory = __sanitizer_get_current_allocated_bytes();
        events.on_datagram(strangers_place, datagram, udp::Congestion::none);
        check(__sanitizer_get_current_allocated_bytes() == memory, "an unproven sender gets no state");
        check(answered_stranger_ <= datagram.size(), "an unproven sender gets no more than it sent");
        answered_stranger_.reset();
    }

    Air& air_;
    Place place_;
    std::optional<std::size_t> answered_stranger_;
};

class DatagramRun {
public:
    explicit DatagramRun(Input& input) : input_(input) {
        const bool named = input.flag(), multihomed = input.flag();
        for (const std::uint16_t port : {victim_port, partner_port, bystander_port}) {
            const Address address = test::loopback_address(port);
            auto network = std::make_unique<MockNetwork>(air_, address.place());
            networks_[port - 1] = network.get();
            QueuePairContext context = node(port).context();
            context.open_to_strangers = named;
            std::vector<udp::Listing> listings;
            for (const std::uint8_t wire : std::array<std::uint8_t, 2>{0, 1}) {
                if (multihomed) listings.push_back({gid_on(wire), 0, udp::max_datagram_size, wire});
            }
            node(port).queue_pair =
                std::make_unique<udp::UdpQueuePair>(context, std::move(network), address, listings);
        }
    }

    void run() {
        test::Node& victim = node(victim_port);
        test::End& honest = node(bystander_port).connect(victim.address());
        settle([&] {
            return honest.send_up_to(2) && !victim.ends.empty() && victim.ends.front().got_exactly(2);
        });
        if (!input_.flag()) {
            node(partner_port).connect(victim.address());
            settle([&] { return victim.ends.size() == 2; });
        }
        for (int step = 0; step < 200 && !input_.empty(); ++step) take_step();

        air_.sockets_full = false;
        test::End& ours = victim.ends.front();
        settle([&] {
            const bool sent = honest.send_up_to(4);
            return ours.send_up_to(4) && sent && honest.got_exactly(4) && ours.got_exactly(4);
        });
    }

private:
    test::Node& node(std::uint16_t port) { return nodes_[port - 1]; }

    void take_step() {
        const std::size_t choice = input_.below(32);
        const std::uint16_t self = choice % 2 == 0 ? victim_port : partner_port;
        const std::uint16_t other = self == victim_port ? partner_port : victim_port;
        switch (choice / 2) {
        case 0:
            node(self).connect({test::loopback_address(other, input_.one_of({7U, Address::any_qkey, 8U})),
                                node(other).queue_pair->name().alternates});
            break;
        case 1:
        case 2: use_link(node(self)); break;
        case 3: air_.now += input_.one_of<Duration>({10us, 1ms, 30ms, 250ms, 11s}); break;
        case 4: change_network(); break;
        case 5: exchange(); break;
        case 6: be_stranger(); break;
        case 7:
            arrive({node(other).address().place(), node(self).address().place(), spoiled(meddler_.replay())});
            break;
        default: move_datagram(choice / 2 - 8);
        }
        for (test::Node& each : nodes_) each.poll();
        deliver_if(concerns_bystander);
    }

    void use_link(test::Node& user) {
        if (user.ends.empty()) return;
        test::End& end = user.ends[user.ends.size() - 1 - input_.below(user.ends.size())];
        if (end.failure || &end == &node(victim_port).ends.front()) return;
        const std::size_t count = input_.one_of<std::size_t>({1, 3, 20, 70, 0});
        end.send_up_to(static_cast<std::uint32_t>(end.sent + count));
        if (count > 0) return input_.flag() ? void(end.link->take_ticket(Urgency::prompt)) : void();
        end.link->close();
        end.failure = Status::flushed;
    }

    void change_network() {
        air_.datagram_size =
            input_.one_of<std::size_t>({udp::max_datagram_size, 1472, udp::min_datagram_size});
        air_.sockets_full = input_.below(4) == 3;
    }

    void move_datagram(std::size_t how) {
        if (air_.in_flight.empty()) return;
        const auto position =
            air_.in_flight.begin() + static_cast<std::ptrdiff_t>(input_.below(air_.in_flight.size()));
        if (concerns_bystander(*position)) return;
        Datagram datagram = std::move(*position);
        air_.in_flight.erase(position);
        overhear(datagram);
        if (how == 0) return;
        if (how == 1) datagram.congestion = udp::Congestion::marked;
        if (how == 2) {
            datagram.refusal = true;
            std::swap(datagram.to, datagram.from);
        }
        if (how != 1) datagram.bytes = spoiled(std::move(datagram.bytes));
        arrive(std::move(datagram));
    }

    // A peer that has the job key can sign whatever greeting it likes.
    Packet spoiled(Packet datagram) {
        meddler_.spoil(datagram);
        Bytes rest = datagram;
        const auto header = take<udp::UdpHeader>(rest);
        const auto greeting = header ? udp::UdpGreeting::parse(*header, rest) : std::nullopt;
        if (greeting && !input_.flag()) {
            udp::UdpGreeting::Binding binding;
            QueuePairContext context = node(partner_port).context();
            context.protocol_version = static_cast<std::uint8_t>(greeting->protocol_version);
            const auto kind =
                header->kind == udp::UdpKind::hello ? GreetingKind::hello : GreetingKind::welcome;
            MutableBytes body = MutableBytes(datagram).subspan(sizeof *header);
            put(body, Greeter(context, greeting->sender, "UDP", udp::wire_version)
                          .sign(kind, {.qkey = greeting->recipient_qkey}, greeting->parameters,
                                udp::UdpGreeting::bind(binding, header->from, greeting->listings)));
        }
        return datagram;
    }

    // It knows all that the partner does but the victim's ids, and hears no answers.
    void be_stranger() {
        Packet datagram = spoiled(meddler_.replay());
        Bytes rest = datagram;
        if (auto header = take<udp::UdpHeader>(rest); header && victims_ids_.contains(header->to)) {
            header->to = udp::ConnectionId{~static_cast<std::uint32_t>(header->to)};
            MutableBytes front = datagram;
            put(front, *header);
        }
        arrive({strangers_place, node(victim_port).address().place(), std::move(datagram)});
    }

    void overhear(const Datagram& datagram) {
        meddler_.overhear(datagram.bytes);
        Bytes bytes = datagram.bytes;
        const auto header = take<udp::UdpHeader>(bytes);
        if (header) victims_ids_.insert(datagram.from.qpn == victim_port ? header->from : header->to);
    }

    static bool concerns_bystander(const Datagram& datagram) {
        return datagram.from.qpn == bystander_port || datagram.to.qpn == bystander_port;
    }

    void arrive(Datagram datagram) {
        for (MockNetwork* network : networks_)
            if (network->place().qpn == datagram.to.qpn && datagram.to.gid == gid_on(wire_of(datagram.to)))
                return network->arrived.push_back(std::move(datagram));
    }

    void deliver_if(bool (*wanted)(const Datagram&)) {
        for (Datagram& datagram : std::exchange(air_.in_flight, {})) {
            if (!wanted(datagram)) {
                air_.in_flight.push_back(std::move(datagram));
                continue;
            }
            if (!concerns_bystander(datagram)) overhear(datagram);
            arrive(std::move(datagram));
        }
    }

    void exchange() {
        deliver_if([](const Datagram&) { return true; });
        for (test::Node& each : nodes_) each.poll();
    }

    void settle(auto done) {
        for (int round = 0; !done(); ++round, air_.now += 100us * round) {
            check(round < 200, "another peer's link is undisturbed");
            exchange();
        }
    }

    Input& input_;
    Meddler meddler_{input_};
    std::set<udp::ConnectionId> victims_ids_;
    Air air_;
    std::array<MockNetwork*, 3> networks_{};
    std::array<test::Node, 3> nodes_;
};

}  // namespace

void datagrams(Input& input) { DatagramRun(input).run(); }

}  // namespace srd::fuzz
