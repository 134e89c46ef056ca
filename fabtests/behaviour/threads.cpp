// Threads. Nothing here forks, and the harness adds no lock that could hide a race from ThreadSanitizer.
#include <atomic>
#include <future>

#include "harness/harness.hpp"

namespace {

constexpr size_t thread_count = 4;

const Options thread_safe{.threading = FI_THREAD_SAFE, .polled = false};

// Runs `body(index)` on several threads at once, and passes on what they throw.
void in_parallel(const std::function<void(size_t)>& body) {
    std::vector<std::future<void>> threads;
    for (size_t i = 0; i < thread_count; ++i) threads.push_back(std::async(std::launch::async, body, i));
    for (auto& thread : threads) thread.get();
}

// The context of an operation. Whichever thread reads the completion marks it.
using Done = std::atomic<bool>;

void await(Done& done, std::initializer_list<fid_cq*> queues, Where where = {}) {
    const auto poll = [&] {
        for (fid_cq* cq : queues) {
            fi_cq_tagged_entry entry;
            const ssize_t count = fi_cq_read(cq, &entry, 1);
            if (count == -FI_EAGAIN) continue;
            require_success(count, "fi_cq_read", where);
            static_cast<Done*>(entry.op_context)->store(true, std::memory_order_release);
        }
        return done.load(std::memory_order_acquire);
    };
    until(poll, patience, where);
}

// Passes messages of mixed sizes from one endpoint to another, under a tag that no other thread uses.
// Returns how many arrived intact.
size_t exchange(fid_ep* from, fi_addr_t address, fid_ep* to, std::initializer_list<fid_cq*> queues,
                uint64_t tag, size_t rounds) {
    size_t intact = 0;
    for (size_t round = 0; round < rounds; ++round) {
        const size_t size = round % 50 == 25 ? large : round * 101;
        Buffer out = pattern(size, tag + round), in(size);
        Done sent, received;
        OK(fi_tsend(from, out.data(), size, nullptr, address, tag, &sent));
        OK(fi_trecv(to, in.data(), size, nullptr, FI_ADDR_UNSPEC, tag, 0, &received));
        await(sent, queues);
        await(received, queues);
        intact += in == out;
    }
    return intact;
}

// Calls `wake` after `sleep` has had time to block, and returns what `sleep` does.
ssize_t woken(const std::function<ssize_t()>& sleep, const std::function<void()>& wake) {
    const auto start = Clock::now();
    auto sleeper = std::async(std::launch::async, sleep);
    // Again and again, in case the sleeper was slow to start.
    while (sleeper.wait_for(30ms) != std::future_status::ready) wake();
    if (Clock::now() - start >= patience) fail("only the timeout woke the thread");
    return sleeper.get();
}

}  // namespace

TEST_CASE("every threading level is granted and works", "[threads]") {
    const fi_threading level =
        GENERATE(FI_THREAD_SAFE, FI_THREAD_FID, FI_THREAD_DOMAIN, FI_THREAD_COMPLETION, FI_THREAD_ENDPOINT);
    CHECK(Node({.threading = level}).info->domain_attr->threading == level);
    // Separate domains need no lock between them at any level, from fi_getinfo to fi_close.
    std::atomic<size_t> intact = 0;
    in_parallel([&](size_t index) {
        Pair pair({.threading = level, .polled = false});
        intact += exchange(pair.a.ep, pair.to_b, pair.b.ep, {pair.a.cq, pair.b.cq}, index, 30);
    });
    CHECK(intact == thread_count * 30);
}

TEST_CASE("threads share an endpoint and its CQ from the first call", "[threads]") {
    constexpr size_t rounds = 100;
    Options options = thread_safe;
    options.progress = GENERATE(FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO);
    options.counted = FI_SEND | FI_RECV;
    Node a(options), b(options);
    std::atomic<size_t> intact = 0;
    in_parallel([&](size_t index) {
        Node &from = index % 2 ? a : b, &to = index % 2 ? b : a;
        intact += exchange(from.ep, from.insert(to), to.ep, {a.cq, b.cq}, index, rounds);
    });
    CHECK(intact == thread_count * rounds);
    CHECK(fi_cntr_read(a.counter(FI_SEND)) == thread_count * rounds / 2);
    CHECK(fi_cntr_read(a.counter(FI_RECV)) == thread_count * rounds / 2);
}

TEST_CASE("threads open and close endpoints that share a CQ, a counter and an AV", "[threads]") {
    constexpr size_t lives = 3, rounds = 30;
    Options options = thread_safe;
    options.counted = FI_RECV;
    Node node(options);
    std::atomic<size_t> intact = 0;
    in_parallel([&](size_t index) {
        for (size_t life = 0; life < lives; ++life) {
            const Handle<fid_ep> ep = node.open_endpoint();
            fi_addr_t address = node.insert(name_of(ep));
            intact += exchange(node.ep, address, ep, {node.cq}, index, rounds);
            OK(fi_av_remove(node.av, &address, 1, 0));
        }
    });
    CHECK(intact == thread_count * lives * rounds);
    CHECK(fi_cntr_read(node.counter(FI_RECV)) == intact);
}

TEST_CASE("under FI_THREAD_COMPLETION each thread has an endpoint and a CQ of its own", "[threads]") {
    Node node({.threading = FI_THREAD_COMPLETION, .polled = false});
    struct Lane {
        Handle<fid_cq> cq;
        Handle<fid_ep> ep;
        fi_addr_t address;
    };
    std::array<Lane, thread_count> lanes;
    for (Lane& lane : lanes) {
        fi_cq_attr attr{.format = FI_CQ_FORMAT_TAGGED};
        OK(fi_cq_open(node.domain, &attr, lane.cq.out(), nullptr));
        OK(fi_endpoint(node.domain, node.info.get(), lane.ep.out(), nullptr));
        OK(fi_ep_bind(lane.ep, node.av.id(), 0));
        OK(fi_ep_bind(lane.ep, lane.cq.id(), FI_TRANSMIT | FI_RECV));
        OK(fi_enable(lane.ep));
        lane.address = node.insert(name_of(lane.ep));
    }
    std::atomic<size_t> intact = 0;
    in_parallel([&](size_t index) {
        const Lane& lane = lanes[index];
        intact += exchange(lane.ep, lane.address, lane.ep, {lane.cq}, index, 60);
    });
    CHECK(intact == thread_count * 60);
}

TEST_CASE("threads register, write and close regions on one domain", "[threads]") {
    Pair pair(thread_safe);
    std::atomic<size_t> intact = 0;
    in_parallel([&](size_t index) {
        for (size_t round = 0; round < 50; ++round) {
            Buffer out = pattern(medium, index + round), memory(medium);
            const Region region(pair.b, memory);
            const Remote to = region.at(pair.to_b);
            Done written;
            OK(fi_write(pair.a.ep, out.data(), medium, nullptr, to.peer, to.addr, to.key, &written));
            await(written, {pair.a.cq, pair.b.cq});
            // A call on the target's side orders this thread after the one that placed the data.
            fi_cq_read(pair.b.cq, nullptr, 0);
            intact += memory == out;
        }
    });
    CHECK(intact == thread_count * 50);
}

TEST_CASE("an atomic too wide for the CPU is still atomic across domains", "[threads][atomics]") {
    constexpr size_t each = 300;
    struct {
        long double real, imaginary;
    } sum{0, 0}, step{1, 2};
    in_parallel([&](size_t) {
        Pair pair({.polled = false});
        const Region region(pair.b, &sum, sizeof sum);
        const Remote to = region.at(pair.to_b);
        for (size_t i = 0; i < each; ++i) {
            Done added;
            OK(fi_atomic(pair.a.ep, &step, 1, nullptr, to.peer, to.addr, to.key, FI_LONG_DOUBLE_COMPLEX,
                         FI_SUM, &added));
            await(added, {pair.a.cq, pair.b.cq});
        }
    });
    CHECK(sum.real == thread_count * each);
    CHECK(sum.imaginary == 2 * thread_count * each);
}

TEST_CASE("one thread wakes another", "[threads][waiting]") {
    Options options = thread_safe;
    options.wait = GENERATE(FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD);
    Node node(options);
    fid_cntr* counter = node.open_counter();
    fi_cq_tagged_entry entry;
    const auto on_cq = [&] { return fi_cq_sread(node.cq, &entry, 1, nullptr, patience_ms); };
    const auto on_counter = [&] { return fi_cntr_wait(counter, 2, patience_ms); };

    SECTION("with fi_cq_signal") {
        const ssize_t result = woken(on_cq, [&] { OK(fi_cq_signal(node.cq)); });
        CHECK((result == -FI_EAGAIN || result == -FI_ECANCELED));
    }
    SECTION("by posting an operation") {
        const fi_addr_t self = node.insert(node);
        CHECK(woken(on_cq, [&] { OK(fi_send(node.ep, nullptr, 0, nullptr, self, nullptr)); }) == 1);
    }
    SECTION("by cancelling a receive") {
        OK(fi_recv(node.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, context(1)));
        CHECK(woken(on_cq, [&] { fi_cancel(node.ep.id(), context(1)); }) == -FI_EAVAIL);
    }
    SECTION("by adding to a counter") {
        CHECK(woken(on_counter, [&] { OK(fi_cntr_add(counter, 1)); }) == 0);
    }
    SECTION("by setting a counter") {
        CHECK(woken(on_counter, [&] { OK(fi_cntr_set(counter, 9)); }) == 0);
    }
    SECTION("by counting an error") {
        CHECK(woken(on_counter, [&] { OK(fi_cntr_adderr(counter, 1)); }) == -FI_EAVAIL);
    }
    SECTION("by writing an event") {
        Handle<fid_eq> eq;
        fi_eq_attr attr{.flags = FI_WRITE, .wait_obj = options.wait};
        OK(fi_eq_open(node.fabric, &attr, eq.out(), nullptr));
        fi_eq_entry in{}, out{};
        uint32_t event = 0;
        CHECK(woken([&] { return fi_eq_sread(eq, &event, &in, sizeof in, patience_ms, 0); },
                    [&] { OK(fi_eq_write(eq, FI_NOTIFY, &out, sizeof out, 0)); }) > 0);
    }
}

TEST_CASE("several threads sleep on one counter, each for its own threshold", "[threads][waiting]") {
    constexpr uint64_t steps = 400;
    Options options = thread_safe;
    options.wait = GENERATE(FI_WAIT_UNSPEC, FI_WAIT_FD);
    Node node(options);
    fid_cntr* counter = node.open_counter();
    const auto start = Clock::now();
    // Each passes the turn to the next, so one lost wake-up stalls them all.
    in_parallel([&](size_t index) {
        for (uint64_t turn = index; turn < steps; turn += thread_count) {
            OK(fi_cntr_wait(counter, turn, patience_ms));
            OK(fi_cntr_add(counter, 1));
        }
    });
    CHECK(fi_cntr_read(counter) == steps);
    CHECK(Clock::now() - start < patience);
}

TEST_CASE("triggers fire once each while threads arm them and move the counter", "[threads][triggers]") {
    constexpr size_t each = 200;
    Options options = thread_safe;
    options.caps |= FI_TRIGGER;
    Node node(options);
    fid_cntr *gate = node.open_counter(), *fired = node.open_counter();
    fi_op_cntr add{fired, 1};
    std::vector<fi_deferred_work> work(thread_count * each);
    in_parallel([&](size_t index) {
        for (size_t i = index; i < work.size(); i += thread_count) {
            work[i] = {{}, i + 1, gate, nullptr, FI_OP_CNTR_ADD, {.cntr = &add}};
            OK(fi_control(node.domain.id(), FI_QUEUE_WORK, &work[i]));
            OK(fi_cntr_add(gate, 1));
        }
    });
    until([&] { return fi_cntr_read(fired) >= work.size(); });
    CHECK(fi_cntr_read(fired) == work.size());
}
