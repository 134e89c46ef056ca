// A thread that makes call after call gets a shorter way through the provider, which other tests are too
// brief to reach. These run long enough, and mix in what must turn off it.
#include <random>

#include "harness/harness.hpp"

namespace {

constexpr int warm_rounds = 1500;

struct StrictAh {
    Setting strict{"FI_SRD_STRICT_AH", "1"};
};

struct WarmPair : StrictAh, Pair {
    // Without FI_SOURCE, whose entries take the longer way.
    WarmPair()
        : Pair({.caps = usual_caps & ~FI_SOURCE,
                .threading = GENERATE(FI_THREAD_DOMAIN, FI_THREAD_SAFE),
                .progress = FI_PROGRESS_MANUAL}) {
        if (!over_shm()) SKIP_BECAUSE("only shared memory has a shorter way");
    }
    size_t any_size() { return dice() % 16 == 0 ? dice() % 5000 : dice() % 80; }

    std::mt19937 dice{1};
};

}  // namespace

TEST_CASE_METHOD(WarmPair, "in a long run of messages, each has its own outcome", "[messages]") {
    for (uint64_t round = 0; round < warm_rounds; ++round) {
        Buffer out = pattern(any_size(), round), in(round % 7 == 0 ? any_size() : out.size()), other(8);
        const bool expected = round % 5 != 0, with_data = round % 3 == 0, passes_one = round % 11 == 0;
        const auto receive = [&] {
            POST(fi_trecv(b.ep, in.data(), in.size(), nullptr, round % 2 ? to_a : FI_ADDR_UNSPEC, round, 0,
                          &in));
        };
        if (passes_one) b.receive(other, ~round);
        if (expected) receive();
        POST(with_data ? fi_tsenddata(a.ep, out.data(), out.size(), nullptr, round + 9, to_b, round, &out)
                       : fi_tsend(a.ep, out.data(), out.size(), nullptr, to_b, round, &out));
        REQUIRE(a.done(&out).flags == (FI_TAGGED | FI_SEND));
        if (!expected) receive();

        const Completion entry = b.result(&in);
        const size_t taken = std::min(in.size(), out.size());
        REQUIRE(entry.err == (taken < out.size() ? FI_ETRUNC : 0));
        REQUIRE(entry.flags == (FI_TAGGED | FI_RECV | (with_data ? FI_REMOTE_CQ_DATA : 0)));
        REQUIRE(std::tuple(entry.len, entry.tag, entry.data) ==
                std::tuple(taken, round, with_data ? round + 9 : 0));
        REQUIRE(in.slice(0, taken) == out.slice(0, taken));
        REQUIRE(in.slice(taken, in.size() - taken).untouched());
        if (passes_one) {
            OK(fi_cancel(b.ep.id(), &other));
            REQUIRE(b.result(&other).err == FI_ECANCELED);
        }
    }
}

TEST_CASE_METHOD(WarmPair, "in a long run of calls, a wrong one is still refused", "[bad input]") {
    Buffer memory(64), word(8), too_long(a.info->tx_attr->inject_size + 1);
    const Region region(b, memory);
    const Remote start = region.at(to_b);
    const fi_addr_t nobody = 77;
    uint64_t fetched = 0;
    for (uint64_t round = 0; round < warm_rounds; ++round) {
        REQUIRE(try_write(a, start + 8, 8, round) == succeeded);
        REQUIRE(memory.slice(8, 8) == pattern(8, round));
        if (round % 100 != 99) continue;
        CHECK(fi_tinject(a.ep, word.data(), 8, nobody, 0) == -FI_EINVAL);
        CHECK(fi_tinject(a.ep, nullptr, 8, to_b, 0) == -FI_EINVAL);
        CHECK(fi_tinject(a.ep, too_long.data(), too_long.size(), to_b, 0) == -FI_EMSGSIZE);
        CHECK(fi_trecv(a.ep, word.data(), 8, nullptr, nobody, 0, 0, &word) == -FI_EINVAL);
        CHECK(fi_trecv(a.ep, nullptr, 8, nullptr, FI_ADDR_UNSPEC, 0, 0, &word) == -FI_EINVAL);
        CHECK(fi_inject_write(a.ep, word.data(), 8, nobody, start.addr, start.key) == -FI_EINVAL);
        CHECK(try_write(a, start + 57, 8) == access_refused);
        a.fetch_add(fetched, start + 64);
        CHECK(a.result(&fetched) == access_refused);
    }
    OK(fi_av_remove(b.av, &to_a, 1, 0));
    CHECK(try_write(a, start, 8) == unknown_to_target);
    OK(fi_av_remove(a.av, &to_b, 1, 0));
    CHECK(fi_tinject(a.ep, word.data(), 8, to_b, 0) == -FI_EINVAL);
    CHECK(b.quiet());
}

TEST_CASE("in a long run of datagrams, one that is too long is still refused", "[bad input]") {
    if (!over_shm()) SKIP_BECAUSE("only shared memory has a shorter way");
    Pair pair({.caps = FI_MSG, .type = FI_EP_DGRAM, .order = 0});
    Buffer out(pair.a.info->ep_attr->max_msg_size + 1);
    for (int round = 0; round < warm_rounds; ++round) {
        POST(fi_send(pair.a.ep, out.data(), 8, nullptr, pair.to_b, &out));
        pair.a.done(&out);
        REQUIRE(fi_send(pair.a.ep, out.data(), out.size(), nullptr, pair.to_b, &out) == -FI_EMSGSIZE);
    }
}
