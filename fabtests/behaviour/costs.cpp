// What a small transfer costs the threads at both its ends.
#include "harness/harness.hpp"
#include "harness/meter.hpp"

namespace {

// Both ends, driven by bare calls, since the harness allocates as it polls.
struct SmallTransfers : Pair {
    enum Kind { send, inject, unexpected, write, inject_write, fetch_add, kinds };
    static constexpr uint64_t window = 16;

    SmallTransfers() : Pair({.threading = FI_THREAD_DOMAIN}) { deliver(a, to_b, b); }

    // Each ring goes round more than once in 40 windows.
    void run(Kind kind, int windows = 40) {
        for (; windows > 0; --windows) {
            ++value;
            for (uint64_t index = 0; index < window; ++index) start(kind, &words[index]);
            if (kind == unexpected) {
                poll_both();
                for (uint64_t& word : words) expect(&word);
            }
            const auto deadline = Clock::now() + patience;
            while (pending > 0 || (kind != fetch_add && words.back() != value)) {
                if (Clock::now() > deadline) fail("a transfer did not end");
                poll_both();
            }
        }
    }

    void start(Kind kind, uint64_t* word) {
        if (kind == send || kind == inject) expect(word);
        const auto [peer, address, key] = region.at(to_b) + (word - words.data()) * sizeof *word;
        if (kind == inject || kind == unexpected) return OK(fi_tinject(a.ep, &value, sizeof value, peer, 1));
        if (kind == inject_write) return OK(fi_inject_write(a.ep, &value, sizeof value, peer, address, key));
        ++pending;
        if (kind == send) return OK(fi_tsend(a.ep, &value, sizeof value, nullptr, peer, 1, word));
        if (kind == write) return OK(fi_write(a.ep, &value, sizeof value, nullptr, peer, address, key, word));
        OK(fi_fetch_atomic(a.ep, &value, 1, nullptr, &fetched, nullptr, peer, address, key, FI_UINT64, FI_SUM,
                           word));
    }

    void expect(uint64_t* word) {
        ++pending;
        OK(fi_trecv(b.ep, word, sizeof *word, nullptr, FI_ADDR_UNSPEC, 1, 0, word));
    }

    void poll_both() {
        for (const Node* node : {&b, &a}) {
            fi_cq_tagged_entry entries[window];
            const ssize_t count = fi_cq_read(node->cq, entries, window);
            if (count == -FI_EAGAIN) continue;
            OK(count);
            pending -= count;
        }
    }

    std::array<uint64_t, window> words{};
    Region region{b, words.data(), sizeof words};
    uint64_t value = 0, fetched = 0;
    ssize_t pending = 0;
};

#define SKIP_UNLESS_COSTS_COUNT()                                                             \
    if (!over_shm() || on_accelerator()) SKIP_BECAUSE("it is about host memory on one host"); \
    if (const char* reason = why_costs_are_unknown()) SKIP_BECAUSE(reason)

TEST_CASE("small transfers over shared memory make no allocation and no system call", "[costs]") {
    SKIP_UNLESS_COSTS_COUNT();
    const auto kind = SmallTransfers::Kind(GENERATE(range(0, +SmallTransfers::kinds)));
    CAPTURE(kind);
    SmallTransfers pair;
    const Cost cost = least_cost([&] { pair.run(kind); }, 500);
    CHECK(cost.allocations == 0);
    CHECK(cost.system_calls == 0);
    CHECK(pair.b.stat("shm_packets_received") >= 40 * SmallTransfers::window);
}

TEST_CASE("the provider's allocations and system calls are seen where it makes them", "[costs]") {
    SKIP_UNLESS_COSTS_COUNT();
    const Setting network("FI_SRD_SHM", "0");
    SmallTransfers pair;
    CHECK(least_cost([&] { pair.run(SmallTransfers::inject, 1); }, 3).system_calls > 0);
    CHECK(least_cost([&] { const Region region(pair.a, &pair.value, 8); }, 3).allocations > 0);
}

#undef SKIP_UNLESS_COSTS_COUNT

}  // namespace
