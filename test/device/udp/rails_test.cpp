// Hosts on several simulated networks: first contact, spreading and failover, in virtual time.
#include "device/udp/pair.hpp"

namespace srd::test {
namespace {

constexpr std::uint32_t stream_length = 6000;  // about 30 ms on one link

Place place_on(int wire, int host) {
    Place place{ipv4_any, 4000};
    place.gid[12] = 10;
    place.gid[14] = static_cast<std::uint8_t>(wire);
    place.gid[15] = static_cast<std::uint8_t>(host);
    return place;
}

udp::Listing listing_on(int wire, int host) {
    return {place_on(wire, host).gid, 0, 1472, static_cast<std::uint8_t>(wire), InterfaceKind::nic};
}

// Hosts 1 and 2, on wires of 1 Gbit/s.
struct Wires : Pair {
    explicit Wires(int count = 2, std::uint64_t seed = 1,
                   const std::function<void(udp::Listing&)>& adjust = {})
        : Pair(seed) {
        network.conditions.time_per_byte = 8ns;
        for (const int host : {1, 2}) {
            std::vector<udp::Listing> listings;
            for (int wire = 0; wire < count; ++wire) {
                listings.push_back(listing_on(wire, host));
                if (adjust) adjust(listings.back());
            }
            open(host == 1 ? a : b, listings, host);
        }
    }
    void open(Node& node, const std::vector<udp::Listing>& listings, std::uint32_t qkey) {
        node.queue_pair.reset();
        node.queue_pair =
            network.open(node.context(), {.qpn = 4000, .qkey = qkey, .gid = listings[0].gid}, listings);
    }
    End& connect() { return a.connect(b.queue_pair->name()); }

    void slow_down(int wire, int times) {
        for (const int host : {1, 2}) network.slow_down(place_on(wire, host), times);
    }
    void cut(int wire) {
        network.cuts.insert({place_on(wire, 1), place_on(wire, 2)});
        network.cuts.insert({place_on(wire, 2), place_on(wire, 1)});
    }
    std::uint64_t sent_on(int wire) { return network.bytes_sent_by(place_on(wire, 1)); }

    // For further packets, in messages that each wait for the last.
    double seconds_for(End& end, std::uint32_t packets, std::uint32_t messages = 1) {
        const Time start = network.now();
        for (; messages > 0; --messages) {
            const std::uint32_t total = end.sent + packets;
            REQUIRE(
                run_until([&] { return end.failure || (end.send_up_to(total) && a.queue_pair->drained()); }));
            REQUIRE_FALSE(end.failure);
        }
        return std::chrono::duration<double>(network.now() - start).count();
    }
    // Once it has settled.
    double seconds_for(std::uint32_t packets, std::uint32_t messages = 1) {
        End& end = connect();
        seconds_for(end, packets, messages);
        const double seconds = seconds_for(end, packets, messages);
        CHECK(b.ends.back().got_exactly(end.sent));
        return seconds;
    }
};

TEST_CASE("a stream is spread in proportion to what each link carries", "[udp][rails]") {
    const double alone = Wires(1).seconds_for(stream_length);
    const auto [slowness, least_gain] = GENERATE(table<std::vector<int>, double>({{{1, 1}, 1.85},
                                                                                  {{1, 2}, 1.4},
                                                                                  {{2, 1}, 1.4},
                                                                                  {{1, 10}, 1.0},
                                                                                  {{10, 1}, 1.0},
                                                                                  {{1, 100}, 0.97},
                                                                                  {{100, 1}, 0.97},
                                                                                  {{1, 1, 1}, 2.7}}));
    CAPTURE(slowness);
    Wires wires(static_cast<int>(slowness.size()));
    for (std::size_t wire = 0; wire < slowness.size(); ++wire)
        wires.slow_down(static_cast<int>(wire), slowness[wire]);
    CHECK(alone / wires.seconds_for(stream_length) >= least_gain);
}

TEST_CASE("a slow link that was met first holds back no size of message", "[udp][rails]") {
    const std::uint32_t packets = GENERATE(30, 100, 1000);
    const int slow = GENERATE(0, 1);
    CAPTURE(packets, slow);
    Wires wires;
    wires.slow_down(slow, 10);
    CHECK(Wires(1).seconds_for(packets, stream_length / packets) /
              wires.seconds_for(packets, stream_length / packets) >=
          0.97);
}

TEST_CASE("a link that says it is slow, and a tunnel, carry nothing while a better one works",
          "[udp][rails]") {
    const bool tunnel = GENERATE(false, true);
    Wires wires(2, 1, [&](udp::Listing& listing) {
        listing.megabits = listing.interface == 0 && !tunnel ? 1000 : 25'000;
        if (listing.interface == 0 && tunnel) listing.kind = InterfaceKind::tunnel;
    });
    End& end = wires.connect();
    wires.seconds_for(end, 1, 10);
    const std::uint64_t before = wires.sent_on(0);
    wires.seconds_for(end, 2000);
    CHECK(wires.sent_on(0) - before < KiB);
    wires.cut(1);
    wires.seconds_for(end, 100);
    CHECK(wires.b.ends.at(0).got_exactly(end.sent));
}

TEST_CASE_METHOD(Wires, "a link that carries little probes no other rail", "[udp][rails]") {
    seconds_for(connect(), 1, 100);
    run_for(2s);
    CHECK(sent_on(1) == 0);
    CHECK(a.queue_pair->arm() == never);
}

TEST_CASE_METHOD(Wires, "a link that fails costs a short pause, and is used again when it returns",
                 "[udp][rails]") {
    const int wire = GENERATE(0, 1);
    const bool streaming = GENERATE(false, true), rejects = GENERATE(false, true);
    CAPTURE(wire, streaming, rejects);
    network.conditions.refusals = true;
    End& end = connect();
    const std::uint32_t packets = streaming ? 2000 : 1;
    const double usual = seconds_for(end, packets);
    end.send_up_to(end.sent + packets);
    rejects ? void(network.rejecting.insert(place_on(wire, 2))) : cut(wire);
    CHECK(seconds_for(end, packets) < 2 * usual + 0.03);
    CHECK(seconds_for(end, 1, 100) < 0.02);

    network.cuts.clear();
    network.rejecting.clear();
    run_for(1s);
    const std::uint64_t before = sent_on(wire);
    seconds_for(end, stream_length);
    CHECK(sent_on(wire) - before > MiB);
    CHECK(b.ends.at(0).got_exactly(end.sent));
}

TEST_CASE("traffic moves between links of different MTUs", "[udp][rails]") {
    const int jumbo = GENERATE(0, 1);
    Wires wires(2, 1, [&](udp::Listing& listing) {
        listing.datagram_size = listing.interface == jumbo ? 8952 : 1472;
    });
    End& end = wires.connect();
    wires.seconds_for(end, 2000);
    end.send_up_to(end.sent + 100);
    wires.cut(0);
    wires.seconds_for(end, 2000);
    CHECK(end.link->abilities().packet_size == (jumbo == 1 ? 8952 : 1472) - udp::packet_overhead);
    CHECK(wires.b.ends.at(0).got_exactly(end.sent));
}

TEST_CASE("every packet arrives once while links come and go, and lose and reorder", "[udp][rails]") {
    const int seed = GENERATE(range(1, 9));
    CAPTURE(seed);
    Wires wires(3, seed);
    Dice dice(seed);
    wires.network.conditions = {
        .time_per_byte = 8ns, .loss = 0.01 * (seed % 4), .duplication = 0.01, .reordering = 0.05};
    wires.slow_down(static_cast<int>(dice.below(3)), 5);
    End &forth = wires.connect(), &back = wires.b.connect(wires.a.queue_pair->name());
    constexpr std::uint32_t count = 4000;
    const auto is_done = [&] {
        const bool sent_forth = forth.send_up_to(count), sent_back = back.send_up_to(count);
        return sent_forth && sent_back && wires.a.queue_pair->drained() && wires.b.queue_pair->drained();
    };
    for (int change = 0; !wires.run_until(is_done, dice.between(1ms, 20ms)); ++change) {
        REQUIRE(change < 1000);
        wires.network.cuts.clear();
        for (int cuts = 0; cuts < 2; ++cuts) wires.cut(static_cast<int>(dice.below(3)));
    }
    for (const Node* node : {&wires.a, &wires.b})
        CHECK(std::ranges::any_of(node->ends, [](const End& end) { return end.got_exactly(count); }));
}

TEST_CASE_METHOD(Wires, "a peer that refuses on every rail has gone, and one that is silent on all times out",
                 "[udp][rails]") {
    network.conditions.refusals = GENERATE(false, true);
    End& end = connect();
    seconds_for(end, GENERATE(1, 1000));
    b.queue_pair = network.open(b.context(), loopback_address(2));
    end.send_up_to(end.sent + 1);
    REQUIRE(run_until([&] { return end.failure.has_value(); }, network.conditions.refusals ? 100ms : 11s));
    CHECK(end.failure == (network.conditions.refusals ? Status::no_destination : Status::unresponsive));
}

TEST_CASE_METHOD(Wires, "a rail is used only once the peer has shown that it receives there",
                 "[udp][rails]") {
    network.tap = [](Datagram& datagram) {
        if (kind_of(datagram) == udp::UdpKind::rail_echo) datagram.back() ^= std::byte{1};
    };
    End& end = connect();
    seconds_for(end, 2000);
    CHECK(sent_on(1) < KiB);
    CHECK_FALSE(end.link->leads_to(place_on(1, 2)));
}

TEST_CASE("first contact passes over what is silent, refuses, or is another endpoint", "[udp][rails]") {
    Wires wires(3);
    Node other;
    wires.network.conditions.refusals = true;
    wires.cut(1);
    SECTION("silence") { wires.cut(0); }
    SECTION("a refusal") { wires.network.rejecting.insert(place_on(0, 2)); }
    SECTION("another endpoint") { wires.open(other, {listing_on(0, 2)}, 99); }
    End& end = wires.connect();
    REQUIRE(wires.run_until(
        [&] { return other.poll(), end.send_up_to(2000) && wires.a.queue_pair->drained(); }, 100ms));
    CHECK_FALSE(end.failure);
    CHECK(wires.b.ends.at(0).got_exactly(2000));
    CHECK(other.ends.empty());
}

TEST_CASE_METHOD(
    Wires, "first contact waits the whole timeout for an address on our subnet, whatever the others say",
    "[udp][rails]") {
    network.conditions.refusals = true;
    const bool refuses = GENERATE(false, true);
    refuses ? void(network.rejecting.insert(place_on(0, 2))) : cut(0);
    cut(1);
    const End& end = connect();
    run_for(9s);
    REQUIRE_FALSE(end.failure);
    CHECK(end.link->trouble_at(place_on(0, 2).gid) == (refuses ? Trouble::refused : Trouble::silent));
    CHECK(end.link->trouble_at(place_on(1, 2).gid) == Trouble::silent);
    run_for(1200ms);
    CHECK(end.failure == Status::unreachable);
}

TEST_CASE_METHOD(Wires, "a dead peer is known within a second although a far address of its is silent",
                 "[udp][rails]") {
    network.conditions.refusals = true;
    Name name(Address{.qpn = 4000, .qkey = 7, .gid = place_on(0, 3).gid});
    name.add_address(place_on(9, 3).gid);
    network.cuts.insert({place_on(0, 1), place_on(9, 3)});
    const End& end = a.connect(name);
    run_for(1100ms);
    CHECK(end.failure == Status::no_destination);
}

TEST_CASE_METHOD(Wires, "a peer with no qkey is sought only at its first address", "[udp][rails]") {
    Name name = b.queue_pair->name();
    name.first.qkey = Address::any_qkey;
    cut(0);
    a.connect(name);
    run_for(1s);
    CHECK(sent_on(1) == 0);
}

}  // namespace
}  // namespace srd::test
