// Faults on demand. meson.build gives each tag its options.
#include <bit>
#include <cstring>

#include "child.hpp"

using namespace efasim;
using namespace efasim::test;

TEST_CASE("faults strike their own requests, the same ones in each process", "[.faults]") {
    // A bit for each send that failed.
    const auto outcomes = [] {
        auto [a, b] = Pair();
        std::uint64_t failures = 0;
        for (unsigned index = 0; index < 64; ++index) {
            b.receive({b.buffer(8)});
            a.send({a.buffer(8)});
            failures |= std::uint64_t{a.status() == 11} << index;
        }
        return failures;
    };
    const std::uint64_t ours = outcomes();
    Node a;
    const Child child(a, [&](Node& node) {
        std::memcpy(node.memory.data(), std::array{outcomes()}.data(), sizeof(std::uint64_t));
        do {
            node.send({node.buffer(8)});
        } while (node.status() != 0);
        sleep_on(node);
    });
    CHECK((std::popcount(ours) > 5 && std::popcount(ours) < 30));
    REQUIRE(a.receive({a.buffer(8)}) + a.status() == 0);
    CHECK(std::memcmp(a.memory.data(), &ours, sizeof ours) == 0);

    for (const std::uint32_t status : {0, 7, 0}) {
        REQUIRE(a.read(a.buffer(8), child.memory()) == 0);
        CHECK(a.status() == status);
    }
    a.write(a.buffer(8), child.memory());
    CHECK(a.status() == 14);
}

TEST_CASE("a send that is on its way when the link goes down arrives once", "[.link-flap]") {
    auto [a, b] = Pair({.device = 0}, {.device = 1});
    for (int count = 0; count < 4; ++count) REQUIRE(b.receive({b.buffer(8)}) == 0);
    REQUIRE(a.move_to(IBV_QPS_SQD) + a.send({a.buffer(1)}) + a.send({a.buffer(2)}) == 0);
    REQUIRE(a.move_to(IBV_QPS_RTS) == 0);
    CHECK(a.status() + a.status() == 0);
    CHECK(b.next().length + b.next().length == 3);
    CHECK(b.quiet());
}

TEST_CASE("requests outlast a link that is down for a while, and time out on one that stays down",
          "[.link-down]") {
    auto [a, b] = Pair();
    const auto read = [&a = a, &b = b] { return a.read(a.buffer(8), b.buffer(8)) + a.status(); };
    CHECK(read() == 0);
    const srd::Time start = srd::Clock::now();
    CHECK(read() == 0);
    CHECK(srd::Clock::now() - start >= 100ms);
    CHECK(read() == 13);
    ibv_port_attr port{};
    CHECK((ibv_query_port(a.context.get(), 1, &port) == 0 && port.state == IBV_PORT_DOWN));
}

TEST_CASE("a removed device completes nothing more, and its peers find it gone", "[.removal]") {
    auto [a, b] = Pair({.device = 0}, {.device = 1});
    CHECK(a.read(a.buffer(8), b.buffer(8)) + a.status() == 0);
    REQUIRE(a.read(a.buffer(8), b.buffer(8)) == 0);
    CHECK(a.quiet());
    pollfd channel{a.channel->fd, POLLIN};
    CHECK((::poll(&channel, 1, 0) == 1 && (channel.revents & POLLHUP)));
    CHECK(refusal(a.make_region(a.memory, 0)) == EIO);
    REQUIRE(b.send({b.buffer(8)}) == 0);
    CHECK(b.status() == 9);
    CHECK(ibv_destroy_qp(a.qp.release()) == 0);
}
