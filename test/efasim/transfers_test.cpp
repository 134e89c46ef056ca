// What the device does with requests. Statuses appear as the numbers that EFA gives them.
#include <cstring>
#include <set>

#include "harness.hpp"

using namespace efasim;
using namespace efasim::test;

TEST_CASE("a send is gathered, scattered and reported", "[transfers][healthy]") {
    auto [a, b] = Pair();
    const std::size_t size = GENERATE(0, 2, 1200, 8928), half = size / 2;
    REQUIRE(b.receive({b.buffer(half), b.buffer(10'000, 20'000)}, 7) == 0);
    REQUIRE(a.send({a.buffer(half), a.buffer(half, 30'000)}, 9) == 0);
    const Outcome sent = a.next(), received = b.next();
    CHECK((sent.status == 0 && sent.id == 9));
    CHECK((received.status == 0 && received.id == 7));
    CHECK(received.length == size);
    CHECK(received.source_qpn == a.name().qpn);
    CHECK(same(a.buffer(half), b.buffer(half)));
    CHECK(same(a.buffer(half, 30'000), b.buffer(half, 20'000)));
}

TEST_CASE("an inline send with immediate reaches its own queue pair", "[transfers]") {
    Node a;
    a.aim_at(a.name());
    REQUIRE(a.receive({a.buffer(32, 100)}, 1) == 0);
    ibv_qp_ex* const batch = ibv_qp_to_qp_ex(a.qp.get());
    ibv_wr_start(batch);
    ibv_wr_send_imm(batch, htobe32(77));
    ibv_wr_set_inline_data(batch, a.memory.data(), 32);
    ibv_wr_set_ud_addr(batch, a.handle.get(), a.destination.qpn, a.destination.qkey);
    REQUIRE(ibv_wr_complete(batch) == 0);
    CHECK(a.next().immediate == 77U);
    CHECK(a.status() == 0);
    CHECK(same(a.buffer(32), a.buffer(32, 100)));
}

TEST_CASE("the source is an address handle, or else a GID", "[transfers]") {
    Node a, b;
    a.aim_at(b.name());
    const auto exchange = [&] {
        REQUIRE((b.receive({b.buffer(8)}) == 0 && a.send({a.buffer(8)}) == 0));
        return b.next();
    };
    const Outcome stranger = exchange();
    const ibv_gid gid = a.name().gid, reported = stranger.source_gid.value_or(ibv_gid{});
    CHECK(stranger.source_handle == 0xffff);
    CHECK(std::memcmp(&reported, &gid, sizeof gid) == 0);

    b.aim_at(a.name());
    efadv_ah_attr number{};
    REQUIRE(efadv_query_ah(b.make_handle(gid).get(), &number, sizeof number) == 0);
    const Outcome known = exchange();
    CHECK(known.source_handle == number.ahn);
    CHECK(!known.source_gid);
}

TEST_CASE("a bad send fails alone", "[transfers]") {
    auto [a, b] = Pair();
    REQUIRE(b.receive({b.buffer(100)}) == 0);
    const auto outcome_of = [&a = a](ibv_sge buffer) { return a.send({buffer}) == 0 ? a.status() : 999; };
    ibv_sge foreign = a.buffer(8);
    foreign.lkey = b.region->lkey;
    CHECK(outcome_of(foreign) == 5);
    CHECK(outcome_of(a.buffer(8, a.memory.size() - 7)) == 5);
    CHECK(outcome_of(a.buffer(8929)) == 6);
    ++a.destination.qkey;
    CHECK(outcome_of(a.buffer(8)) == 9);
    CHECK(b.quiet());

    --a.destination.qkey;
    CHECK(outcome_of(a.buffer(101)) == 11);
    CHECK(b.status() == 6);
    REQUIRE(b.receive({foreign}) == 0);
    CHECK(outcome_of(a.buffer(8)) == 8);
    CHECK(b.status() == 5);
    REQUIRE(b.receive({b.buffer(100)}) == 0);
    CHECK(outcome_of(a.buffer(100)) == 0);
}

TEST_CASE("RNR ends a send when its retries are spent", "[transfers][healthy]") {
    auto [a, b] = Pair({.rnr_retry = static_cast<std::uint8_t>(GENERATE(0, 3, 6))});
    REQUIRE(a.send({a.buffer(8)}) == 0);
    CHECK(a.status() == 10);
}

TEST_CASE("a full queue waits for receives, and each send arrives once", "[transfers]") {
    auto [a, b] = Pair();
    for (unsigned id = 0; id < a.setup.depth; ++id) REQUIRE(a.send({a.buffer(id)}, id) == 0);
    CHECK(a.send({a.buffer(8)}) == ENOMEM);
    CHECK(a.quiet());
    for (unsigned id = 0; id < a.setup.depth; ++id) REQUIRE(b.receive({b.buffer(100)}) == 0);
    std::set<std::uint64_t> ids, lengths;
    for (unsigned count = 0; count < a.setup.depth; ++count) {
        ids.insert(a.next().id);
        lengths.insert(b.next().length);
    }
    CHECK(ids.size() == a.setup.depth);
    CHECK(ids == lengths);
}

TEST_CASE("the rings and their 16-bit counters wrap", "[wrap]") {
    auto [a, b] = Pair({.depth = 1024}, {.depth = 1024});
    unsigned failures = 0;
    for (int round = 0; round < 70; ++round) {
        for (int count = 0; count < 1000; ++count)
            failures += b.receive({b.buffer(8)}) + a.send({a.buffer(8)});
        for (int count = 0; count < 1000; ++count) failures += a.status() + b.status();
    }
    CHECK(failures == 0);
}

TEST_CASE("a queue that is always polled until it is empty is not overrun", "[healthy]") {
    auto [a, b] = Pair({.depth = 16});
    ibv_poll_cq_attr none{};
    for (int sent = 0, completed = 0; sent < 200; ++sent) {
        REQUIRE(b.receive({b.buffer(8)}) + a.send({a.buffer(8)}) + b.status() == 0);
        while (ibv_start_poll(a.cq.get(), &none) != 0) continue;
        for (++completed; ibv_next_poll(a.cq.get()) == 0;) ++completed;
        ibv_end_poll(a.cq.get());
        REQUIRE(completed == sent + 1);
    }
}

TEST_CASE("an error state flushes work and turns peers away", "[transfers]") {
    auto [a, b] = Pair();
    REQUIRE((a.send({a.buffer(8)}, 1) == 0 && a.receive({a.buffer(8)}, 2) == 0));
    REQUIRE(a.move_to(IBV_QPS_ERR) == 0);
    for (const std::uint64_t id : {1, 2}) {
        const Outcome flushed = a.next();
        CHECK((flushed.id == id && flushed.status == 1));
    }
    REQUIRE(b.send({b.buffer(8)}) == 0);
    CHECK(b.status() == 9);

    REQUIRE(a.move_to(IBV_QPS_RESET) == 0);
    REQUIRE(a.move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) == 0);
    REQUIRE((a.move_to(IBV_QPS_RTR) == 0 && a.receive({a.buffer(8)}) == 0 && b.send({b.buffer(8)}) == 0));
    CHECK(a.status() == 0);
}

TEST_CASE("destroying an address handle flushes its requests", "[transfers]") {
    auto [a, b] = Pair();
    REQUIRE(a.send({a.buffer(8)}) == 0);
    a.make_handle(b.name().gid).reset();
    CHECK(a.quiet());
    a.handle.reset();
    CHECK(a.status() == 1);
}

TEST_CASE("a destroyed queue pair gives 9", "[transfers]") {
    auto [a, b] = Pair();
    REQUIRE(a.send({a.buffer(8)}) == 0);
    CHECK(a.quiet());
    b.qp.reset();
    CHECK(a.status() == 9);
    REQUIRE(a.send({a.buffer(8)}) == 0);
    CHECK(a.status() == 9);
}

TEST_CASE("a datagram has a prefix, and is lost without a receive", "[datagrams]") {
    auto [a, b] = Pair({.datagram = true}, {.datagram = true});
    REQUIRE(a.send({a.buffer(8)}) == 0);
    CHECK(a.status() == 0);
    CHECK(b.quiet());
    REQUIRE((b.receive({b.buffer(30), b.buffer(110, 30)}) == 0 && a.send({a.buffer(100)}) == 0));
    CHECK(b.next().length == 140);
    CHECK(same(a.buffer(100), b.buffer(100, 40)));

    Node reliable;
    reliable.aim_at(b.name());
    REQUIRE((b.receive({b.buffer(100)}) == 0 && reliable.send({reliable.buffer(8)}) == 0));
    CHECK(reliable.status() == 9);
}

TEST_CASE("RDMA moves exactly its bytes", "[transfers][healthy]") {
    const std::size_t size = GENERATE(0, 1, 300, 9000, 40'000, 2'200'000);
    auto [a, b] = Pair({.memory = size + 16}, {.memory = size + 16});
    std::vector<std::byte> expected = a.memory;
    std::copy_n(b.memory.begin() + 8, size, expected.begin() + 8);
    SECTION("read") {
        REQUIRE(a.read(a.buffer(size, 8), b.buffer(size, 8)) == 0);
        CHECK(a.status() == 0);
    }
    SECTION("write") {
        b.write(b.buffer(size, 8), a.buffer(size, 8));
        CHECK(b.status() == 0);
        CHECK(a.quiet());
    }
    CHECK((a.memory == expected));
}

TEST_CASE("a write with immediate takes a receive", "[transfers]") {
    auto [a, b] = Pair({.rnr_retry = 0});
    const std::vector<std::byte> before = b.memory;
    a.write(a.buffer(20'000), b.buffer(20'000), 5);
    CHECK(a.status() == 10);
    CHECK((b.memory == before));
    REQUIRE(b.receive({b.buffer(0)}, 3) == 0);
    a.write(a.buffer(20'000), b.buffer(20'000), 5);
    const Outcome landed = b.next();
    CHECK((landed.id == 3 && landed.length == 20'000 && landed.immediate == 5U));
    CHECK(same(a.buffer(20'000), b.buffer(20'000)));
}

TEST_CASE("refused RDMA changes no byte", "[transfers]") {
    constexpr std::size_t size = 200'000;
    auto [a, b] = Pair({.memory = size}, {.memory = size});
    const std::vector<std::byte> a_before = a.memory, b_before = b.memory;
    const Handle<ibv_pd> other_domain(ibv_alloc_pd(b.context.get()));
    Handle<ibv_mr> region;
    ibv_sge local = a.buffer(size), remote = b.buffer(size);
    std::uint32_t expected = 7;
    SECTION("wrong key") { remote.lkey ^= 1; }
    SECTION("one byte past the end") { ++remote.addr; }
    SECTION("one byte before the start") { --remote.addr; }
    SECTION("an address that wraps") { remote.addr = UINT64_MAX - 10; }
    SECTION("closed region") { b.region.reset(); }
    SECTION("no right") { region = b.make_region(b.memory, IBV_ACCESS_LOCAL_WRITE); }
    SECTION("another domain") {
        region.reset(ibv_reg_mr(other_domain.get(), b.memory.data(), size, all_access));
    }
    SECTION("no address handle at the target") {
        b.handle.reset();
        expected = 14;
    }
    SECTION("wrong local key") {
        local.lkey ^= 1;
        expected = 5;
    }
    if (region) remote.lkey = region->rkey;

    REQUIRE(a.read(local, remote) == 0);
    CHECK(a.status() == expected);
    a.write(local, remote);
    CHECK(a.status() == expected);
    CHECK((a.memory == a_before && b.memory == b_before));
}

TEST_CASE("long reads are right while queue pairs come and go, which spoils their loans",
          "[transfers][healthy]") {
    constexpr std::size_t size = 100'000;
    auto [a, b] = Pair({.memory = size}, {.memory = size});
    for (int round = 0; round < 20; ++round) {
        std::ranges::fill(a.memory, std::byte{0});
        const std::uint64_t served = count_of("served_read_bytes");
        REQUIRE(a.read(a.buffer(size), b.buffer(size)) == 0);
        b.make_qp().reset();
        REQUIRE(a.status() == 0);
        REQUIRE(count_of("served_read_bytes") == served + size);
        REQUIRE((a.memory == b.memory));
    }
}

TEST_CASE("a read needs local memory that is writable", "[transfers]") {
    auto [a, b] = Pair();
    a.region = a.make_region(a.memory, 0);
    REQUIRE(a.read(a.buffer(8), b.buffer(8)) == 0);
    CHECK(a.status() == 5);
}

TEST_CASE("memory that was unmapped while registered fails the request", "[transfers]") {
    auto [a, b] = Pair();
    const srd::Mapping pages(4096);
    const Handle<ibv_mr> region = b.make_region({pages.as<std::byte>(), 4096}, all_access);
    REQUIRE(::mprotect(region->addr, 4096, PROT_NONE) == 0);
    const ibv_sge gone{reinterpret_cast<std::uintptr_t>(region->addr), 8, region->rkey};
    REQUIRE((a.read(a.buffer(8), gone) == 0 && b.send({gone}) == 0));
    CHECK(a.status() == 7);
    CHECK(b.status() == 5);
}

TEST_CASE("a bad descriptor ends with a status", "[transfers]") {
    auto [a, b] = Pair();
    const auto outcome_of = [&a = a](auto edit) {
        a.tamper([&] { return a.send({a.buffer(8)}); }, edit);
        return a.status();
    };
    CHECK(outcome_of([](SendDescriptor& entry) { entry.kind = 0; }) == 2);
    CHECK(outcome_of([](SendDescriptor& entry) { entry.control ^= SendDescriptor::phase; }) == 2);
    CHECK(outcome_of([](SendDescriptor& entry) { entry.count = 500; }) == 2);
    CHECK(outcome_of([](SendDescriptor& entry) { entry.kind |= SendDescriptor::operation_mask; }) == 3);
    CHECK(outcome_of([](SendDescriptor& entry) { entry.address_handle = 999; }) == 4);
    CHECK(outcome_of([](SendDescriptor& entry) { entry.qpn = 9999; }) == 9);
    CHECK(outcome_of([](SendDescriptor& entry) {
              entry.kind |= SendDescriptor::is_inline;
              entry.count = 33;
          }) == 6);
}

TEST_CASE("a doorbell past the queue's depth breaks the queue pair", "[transfers]") {
    Node a;
    REQUIRE(a.receive({a.buffer(8)}) == 0);
    a.send_doorbell() = a.setup.depth + 1;
    CHECK(a.status() == 1);
}
