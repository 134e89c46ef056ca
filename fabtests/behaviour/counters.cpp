// Counters, on endpoints and on regions.
#include "harness/harness.hpp"

namespace {

constexpr uint64_t event_caps = usual_caps | FI_RMA_EVENT;

// Waits for the value, and checks that the counter stops there.
bool reaches(fid_cntr* counter, uint64_t value, Where where = {}) {
    until([&] { return fi_cntr_read(counter) >= value; }, patience, where);
    settle(10ms);
    return fi_cntr_read(counter) == value;
}

}  // namespace

TEST_CASE("a counter and its error count are added to and set apart", "[counters]") {
    Node node;
    fid_cntr* counter = node.open_counter();
    CHECK(fi_cntr_read(counter) == 0);
    CHECK(fi_cntr_readerr(counter) == 0);
    OK(fi_cntr_add(counter, 1ULL << 40));
    OK(fi_cntr_add(counter, 2));
    OK(fi_cntr_adderr(counter, 3));
    CHECK(fi_cntr_read(counter) == (1ULL << 40) + 2);
    CHECK(fi_cntr_readerr(counter) == 3);
    OK(fi_cntr_set(counter, 5));
    CHECK(fi_cntr_readerr(counter) == 3);
    OK(fi_cntr_seterr(counter, 1));
    CHECK(fi_cntr_read(counter) == 5);
    CHECK(fi_cntr_readerr(counter) == 1);
}

TEST_CASE("each operation counts once, on its own counter at each end", "[counters]") {
    // Selective, since a counter must also count what makes no CQ entry.
    Pair pair({.caps = event_caps, .selective = GENERATE(false, true), .counted = any_access});
    Node &a = pair.a, &b = pair.b;
    Buffer out = pattern(large), in(large), copy(large), memory(2 * large + 64);
    const Region region(b, memory);
    const Remote word = region.at(pair.to_b), bulk = word + 64;
    uint64_t one = 1, fetched = 0, swapped = 0, note = 0;

    POST(fi_recv(b.ep, in.data(), large, nullptr, FI_ADDR_UNSPEC, nullptr));
    POST(fi_trecv(b.ep, &note, 8, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr));
    POST(fi_send(a.ep, out.data(), large, nullptr, pair.to_b, nullptr));
    POST(fi_tinject(a.ep, &one, 8, pair.to_b, 0));

    POST(fi_write(a.ep, out.data(), large, nullptr, bulk.peer, bulk.addr, bulk.key, nullptr));
    POST(fi_inject_write(a.ep, &one, 8, word.peer, word.addr + 8, word.key));
    POST(fi_atomic(a.ep, &one, 1, nullptr, word.peer, word.addr, word.key, FI_UINT64, FI_SUM, nullptr));
    POST(fi_inject_atomic(a.ep, &one, 1, word.peer, word.addr, word.key, FI_UINT64, FI_SUM));

    POST(fi_read(a.ep, copy.data(), large, nullptr, bulk.peer, bulk.addr + large, bulk.key, nullptr));
    a.fetch_add(fetched, word);
    POST(fi_compare_atomic(a.ep, &one, 1, nullptr, &one, nullptr, &swapped, nullptr, word.peer, word.addr,
                           word.key, FI_UINT64, FI_CSWAP, nullptr));

    CHECK(reaches(a.counter(FI_SEND), 2));
    CHECK(reaches(b.counter(FI_RECV), 2));
    CHECK(reaches(a.counter(FI_WRITE), 4));
    CHECK(reaches(b.counter(FI_REMOTE_WRITE), 4));
    CHECK(reaches(a.counter(FI_READ), 3));
    CHECK(reaches(b.counter(FI_REMOTE_READ), 3));
    CHECK(fi_cntr_read(a.counter(FI_RECV)) == 0);
    CHECK(fi_cntr_read(a.counter(FI_REMOTE_WRITE)) == 0);
    CHECK(fi_cntr_read(b.counter(FI_SEND)) == 0);
    CHECK(fi_cntr_read(b.counter(FI_WRITE)) == 0);
}

TEST_CASE("reading counters alone moves the data, which is in place once it is counted", "[counters]") {
    Pair pair({.selective = true, .counted = FI_SEND | FI_RECV, .polled = false});
    Buffer out = pattern(large), in(large);
    POST(fi_recv(pair.b.ep, in.data(), large, nullptr, FI_ADDR_UNSPEC, nullptr));
    POST(fi_send(pair.a.ep, out.data(), large, nullptr, pair.to_b, nullptr));
    const auto counted = [&](Node& node, uint64_t event) { return fi_cntr_read(node.counter(event)) == 1; };
    until([&] {
        counted(pair.a, FI_SEND);
        return counted(pair.b, FI_RECV);
    });
    CHECK(in == out);
    until([&] { return counted(pair.b, FI_RECV) && counted(pair.a, FI_SEND); });
}

TEST_CASE("a failure counts as an error and not as a success", "[counters]") {
    Pair pair({.caps = event_caps, .counted = any_access});
    Buffer buffer(small), cancelled(small);
    uint64_t fetched = 0;
    const Remote nowhere{pair.to_b, 0, 12345};
    pair.a.write(buffer, nowhere);
    pair.a.read(buffer, nowhere);
    pair.a.fetch_add(fetched, nowhere);
    pair.a.receive(cancelled);
    OK(fi_cancel(pair.a.ep.id(), &cancelled));
    for (int i = 0; i < 4; ++i) CHECK(pair.a.next().err != 0);

    CHECK(fi_cntr_readerr(pair.a.counter(FI_WRITE)) == 1);
    CHECK(fi_cntr_readerr(pair.a.counter(FI_READ)) == 2);
    CHECK(fi_cntr_readerr(pair.a.counter(FI_RECV)) == 1);
    for (const Node* node : {&pair.a, &pair.b}) {
        for (fid_cntr* counter : node->counters) CHECK(fi_cntr_read(counter) == 0);
    }
}

TEST_CASE("one counter can serve several events, but an event only one counter", "[counters][bad input]") {
    Node node;
    fid_cntr* both = node.open_counter();
    Handle<fid_ep> ep;
    OK(fi_endpoint(node.domain, node.info.get(), ep.out(), nullptr));
    OK(fi_ep_bind(ep, node.av.id(), 0));
    OK(fi_ep_bind(ep, node.cq.id(), FI_TRANSMIT | FI_RECV));
    OK(fi_ep_bind(ep, &both->fid, FI_SEND | FI_RECV));
    CHECK(fi_ep_bind(ep, &node.open_counter()->fid, FI_SEND) == -FI_EINVAL);
    OK(fi_enable(ep));
    POST(fi_recv(ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr));
    POST(fi_inject(ep, nullptr, 0, node.insert(name_of(ep))));
    CHECK(reaches(both, 2));
}

TEST_CASE("a region's counter counts the writes into it, once they have landed", "[counters]") {
    Pair pair({.caps = event_caps, .mr_mode = GENERATE(0, +basic_mr_mode)});
    Node &a = pair.a, &b = pair.b;
    fid_cntr* counter = b.open_counter();
    Buffer memory(large), elsewhere(small);
    Region region(b, memory);
    const Region uncounted(b, elsewhere);
    OK(fi_mr_bind(region.mr, &counter->fid, FI_REMOTE_WRITE));
    OK(fi_mr_enable(region.mr));
    const Remote to = region.at(pair.to_b);

    uint64_t writes = 0;
    for (const size_t size : {size_t{0}, small, medium, large}) {
        Buffer out = pattern(size, size);
        a.write(out, to);
        ++writes;
        until([&] { return fi_cntr_read(counter) >= writes; });
        CHECK(memory.slice(0, size) == out);
        a.done(&out);
    }
    const uint64_t one = 1;
    POST(fi_inject_atomic(a.ep, &one, 1, to.peer, to.addr, to.key, FI_UINT64, FI_SUM));

    // None of these changes the region.
    Buffer buffer(small);
    a.read(buffer, to);
    a.done(&buffer);
    a.write(buffer, uncounted.at(pair.to_b));
    a.done(&buffer);
    a.write(buffer, to + large);
    CHECK(a.result(&buffer) == access_refused);
    CHECK(reaches(counter, writes + 1));

    CHECK(b.counters[0].close() == -FI_EBUSY);
    OK(region.mr.close());
    CHECK(b.counters[0].close() == 0);
}

TEST_CASE("fi_cntr_wait returns at its threshold or its timeout", "[counters]") {
    Node node({.wait = GENERATE(FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD)});
    fid_cntr* counter = node.open_counter();
    OK(fi_cntr_set(counter, 2));
    CHECK(fi_cntr_wait(counter, 1, -1) == 0);
    CHECK(fi_cntr_wait(counter, 2, 0) == 0);
    CHECK(fi_cntr_wait(counter, 3, 0) == -FI_ETIMEDOUT);
    const auto start = Clock::now();
    CHECK(fi_cntr_wait(counter, 3, 30) == -FI_ETIMEDOUT);
    CHECK(Clock::now() - start >= 25ms);
}

TEST_CASE("fi_cntr_wait drives an operation, and returns when it fails", "[counters]") {
    Process peer;
    Node node({.wait = FI_WAIT_UNSPEC, .counted = FI_WRITE, .polled = false});
    const Remote to = peer.memory(node.insert(peer.name()));
    Buffer out = pattern(large);
    node.write(out, to);
    CHECK(fi_cntr_wait(node.counter(FI_WRITE), 1, patience_ms) == 0);
    CHECK(peer.holds(large, 1));

    // The error must come during the wait, so the peer sleeps through its start.
    peer.run([](Child& child) { child.node.polled = false; });
    uint64_t one = 1;
    POST(fi_inject_atomic(node.ep, &one, 1, to.peer, to.addr, to.key ^ 1, FI_UINT64, FI_SUM));
    peer.start([](Child& child) {
        settle(100ms);
        child.node.polled = true;
    });
    const int result = fi_cntr_wait(node.counter(FI_WRITE), 2, patience_ms);
    CHECK(result == -FI_EAVAIL);
    CHECK(fi_cntr_readerr(node.counter(FI_WRITE)) == 1);
    peer.finish();
}
