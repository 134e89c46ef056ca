// What UDP queue pairs allocate, and what they do when they cannot.
#include "device/udp/pair.hpp"
#include "support/host_memory.hpp"

namespace srd::test {
namespace {

// A node whose queue pair allocates from `memory`, while the test's own records do not.
struct Metered final : LinkEvents {
    Metered(Simulation& network, std::uint16_t port) {
        node.queue_pair = network.open({*this, node.settings, node.stats, node.activity},
                                       loopback_address(port), udp::max_datagram_size);
        network.drive(node.address().place(), [this] {
            const HostMemory::Use use(&memory);
            for (End& end : node.ends) end.send_up_to(wanted);
            return node.poll() ? Time{} : node.queue_pair->arm();
        });
    }
    End& connect(const Address& peer) {
        Link* link = nullptr;
        {
            const HostMemory::Use use(&memory);
            link = node.queue_pair->connect(peer);
        }
        return node.add(*link, peer);
    }

    bool on_accept(Link& link, const Address& peer) override {
        if (!memory.grants()) throw std::bad_alloc();
        const HostMemory::Use nobody(nullptr);
        return node.on_accept(link, peer);
    }
    bool on_packet(Link& link, Bytes packet) override {
        const HostMemory::Use nobody(nullptr);
        return node.on_packet(link, packet);
    }
    void on_advance(Link&) override {}
    void on_alive(Link& link) override { node.on_alive(link); }
    void on_rdma_done(Link&, PoolId, Status) override {}
    bool on_immediate(Link&, const Immediate&) override { return true; }
    void on_failure(Link& link, Status status) override { node.on_failure(link, status); }

    HostMemory memory;
    std::uint32_t wanted = 0;  // packets on each link
    Node node;
};

struct Hosts {
    explicit Hosts(std::uint64_t seed = 1) : network(seed) {}

    void send(Metered& host, std::uint32_t total) {
        host.wanted = total;
        network.wake(host.node.address().place());
    }
    bool settle() {
        return network.run_until([&] { return network.quiet(); }, 60s);
    }

    Simulation network;
    Metered a{network, 1}, b{network, 2};
};

TEST_CASE("allocations that fail lose no packet and end no link", "[udp]") {
    const int seed = GENERATE(range(1, 7));
    CAPTURE(seed);
    Hosts hosts(seed);
    hosts.network.conditions = {.loss = 0.1, .duplication = 0.05, .reordering = 0.1};
    if (seed % 2 == 0) hosts.network.routes[0].mtu = 1300;  // so that there are pieces
    const End& end = hosts.a.connect(hosts.b.node.address());
    for (Metered* host : {&hosts.a, &hosts.b}) {
        host->memory.fail(0.5, seed);
        hosts.send(*host, 500);
    }
    REQUIRE(hosts.settle());
    CHECK(end.got_exactly(500));
    CHECK(hosts.b.node.ends.at(0).got_exactly(500));
    CHECK(hosts.b.memory.failures() > 0);
}

TEST_CASE_METHOD(Hosts, "a peer with no memory at all is heard to live", "[udp]") {
    a.node.settings.timeout = b.node.settings.timeout = 100ms;
    const End& end = a.connect(b.node.address());
    send(a, 1);
    SECTION("when it cannot make a link") {}
    SECTION("when its owner cannot take the link") {
        bool welcomed = false;
        network.tap = [&](const Datagram& datagram) {
            welcomed |= kind_of(datagram) == udp::UdpKind::welcome;
        };
        REQUIRE(network.run_until([&] { return welcomed; }, 1s));
        network.tap = {};
    }
    SECTION("when it cannot answer") { REQUIRE(settle()); }
    b.memory.fail(1, 1);
    send(b, 1);
    network.run_for(1s);
    CHECK_FALSE(end.failure);
    CHECK(end.signs_of_life > 100);
    CHECK(end.received.empty());

    b.memory.fail(0, 1);
    REQUIRE(settle());
    CHECK(end.got_exactly(1));
    CHECK(b.node.ends.at(0).got_exactly(1));
}

// Two blocks stay at hand, with a little for each link.
constexpr std::ptrdiff_t kept_when_idle = 2 * sizeof(udp::Block) + 4 * KiB;

TEST_CASE_METHOD(Hosts, "what a stream has taken comes back when it is over", "[udp]") {
    network.conditions.delay = 1ms;
    a.connect(b.node.address());
    send(a, 10'000);
    REQUIRE(network.run_until([&] { return a.memory.bytes() > 8 * kept_when_idle; }, 1s));
    SECTION("and all has arrived") {}
    SECTION("since the peer has died") { network.conditions.partitioned = true; }
    REQUIRE(settle());
    CHECK(a.memory.bytes() < kept_when_idle);
}

TEST_CASE_METHOD(Hosts, "the pieces of a datagram go when it has come whole", "[udp]") {
    a.connect(b.node.address());
    REQUIRE(settle());
    const std::ptrdiff_t before = b.memory.bytes();
    bool has_piece = false;
    network.tap = [&](Datagram& datagram) {
        const bool whole = kind_of(datagram) == udp::UdpKind::data;
        if (whole && !std::exchange(has_piece, true)) {
            // The first of two pieces in its place.
            udp::UdpHeader header = header_of(datagram);
            header.kind = udp::UdpKind::piece;
            datagram.resize(udp::min_datagram_size);
            MutableBytes output = datagram;
            put(output, header);
            put(output, udp::Piece{2 * udp::piece_size, 0});
        }
    };
    send(a, 1);
    REQUIRE(network.run_until([&] { return b.memory.bytes() > before; }, 1s));
    REQUIRE(settle());
    CHECK(b.node.ends.at(0).got_exactly(1));
    CHECK(b.memory.bytes() == before);
}

TEST_CASE_METHOD(Hosts, "links that have ended leave nothing in the tables", "[udp]") {
    network.conditions.refusals = true;
    for (std::uint16_t port = 10; port < 2010; ++port) a.connect(loopback_address(port));
    REQUIRE(settle());
    CHECK(a.node.ends.back().failure == Status::no_destination);
    CHECK(a.memory.bytes() < 1024);
}

}  // namespace
}  // namespace srd::test
