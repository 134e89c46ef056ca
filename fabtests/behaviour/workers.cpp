// Threads that each have endpoints and queues of their own in one domain, and what crosses between them.
// As in threads.cpp, the harness adds no lock that could hide a race from ThreadSanitizer.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <future>

#include "harness/harness.hpp"
#include "harness/memory.hpp"

namespace {

const Options for_lanes{
    .caps = usual_caps | FI_TRIGGER | FI_RMA_EVENT, .threading = FI_THREAD_SAFE, .polled = false};

// The context of an operation. Whichever thread reads the completion sets its error, or 0.
struct Ending {
    bool came() const { return error.load(std::memory_order_acquire) >= 0; }

    fi_triggered_context trigger{};
    std::atomic<int> error = -1;
};

Handle<fid_ep> open_between(Node& node, fid_cq* transmits, fid_cq* receives, fid_cntr* received = nullptr) {
    Handle<fid_ep> ep;
    OK(fi_endpoint(node.domain, node.info.get(), ep.out(), nullptr));
    OK(fi_ep_bind(ep, node.av.id(), 0));
    OK(fi_ep_bind(ep, &transmits->fid, FI_TRANSMIT));
    OK(fi_ep_bind(ep, &receives->fid, FI_RECV));
    if (received) OK(fi_ep_bind(ep, &received->fid, FI_RECV));
    OK(fi_enable(ep));
    return ep;
}

Handle<fid_cq> open_lane_queue(Node& node) {
    Handle<fid_cq> cq;
    fi_cq_attr attr{.format = FI_CQ_FORMAT_TAGGED};
    OK(fi_cq_open(node.domain, &attr, cq.out(), nullptr));
    return cq;
}

// An endpoint with a queue and a counter of receives, which shares only the domain and its address vector.
struct OwnLane {
    explicit OwnLane(Node& node)
        : received(node.open_counter()),
          cq(open_lane_queue(node)),
          ep(open_between(node, cq, cq, received)),
          address(node.insert(name_of(ep))) {}

    void poll() const {
        fi_cq_err_entry entry{};
        fi_addr_t source = 0;
        ssize_t count = fi_cq_readfrom(cq, &entry, 1, &source);
        if (count == -FI_EAVAIL) count = fi_cq_readerr(cq, &entry, 0);
        if (count == -FI_EAGAIN) return;
        OK(count);
        static_cast<Ending*>(entry.op_context)->error.store(entry.err, std::memory_order_release);
    }

    int await(const Ending& ending, Where where = {}) const {
        until([&] { return poll(), ending.came(); }, patience, where);
        return ending.error;
    }

    void send_to_itself(size_t size = small) const {
        Buffer out = pattern(size, size), in(size);
        Ending sent, arrived;
        OK(fi_trecv(ep, in.data(), size, nullptr, FI_ADDR_UNSPEC, 0, 0, &arrived));
        OK(fi_tsend(ep, out.data(), size, nullptr, address, 0, &sent));
        if (await(sent) != 0 || await(arrived) != 0 || in != out) fail("a message did not arrive intact");
    }

    // Gives the error.
    int write(Buffer& from, Remote to) const {
        Ending written;
        OK(fi_write(ep, from.data(), from.size(), nullptr, to.peer, to.addr, to.key, &written));
        return await(written);
    }

    // Often enough for the thread to earn the bias of the lane's lock.
    void settle_in() const {
        for (int turn = 0; turn < 600; ++turn) poll();
    }

    fid_cntr* received;
    Handle<fid_cq> cq;
    Handle<fid_ep> ep;
    fi_addr_t address;
};

// A thread that takes one step after another on a lane.
class Busy {
public:
    explicit Busy(const OwnLane& lane) : Busy(lane, [&lane] { lane.send_to_itself(); }) {}
    Busy(const OwnLane& lane, const std::function<void()>& step)
        : thread_(std::async(std::launch::async, [this, &lane, step] {
              for (; !stopping_; steps_.fetch_add(1, std::memory_order_relaxed)) {
                  if (steps_ % 8 == 0) lane.settle_in();
                  step();
              }
          })) {}
    ~Busy() { stopping_ = true; }

    // Waits until it has begun and ended another step, and passes on what it throws.
    void goes_on() {
        const size_t goal = steps_ + 2;
        until([&] { return steps_ >= goal || thread_.wait_for(0s) == std::future_status::ready; });
        if (steps_ < goal) thread_.get();
    }
    void stop() {
        stopping_ = true;
        thread_.get();
    }

private:
    std::atomic<bool> stopping_ = false;
    std::atomic<size_t> steps_ = 0;
    std::future<void> thread_;
};

struct TwoLanes {
    explicit TwoLanes(const Options& options = for_lanes) : node(options) {}
    Node node;
    OwnLane left{node}, right{node};
};

// Accelerator memory whose copies, which run inside a worker, first call a hook of the thread that makes
// them.
thread_local std::function<void()> before_copy;

struct HookedLanes : TwoLanes {
    HookedLanes() : TwoLanes(with_hmem(for_lanes)) {
        fi_hmem_override_ops copies{
            sizeof copies,
            [](void* to, size_t size, fi_hmem_iface, uint64_t, const iovec* from, size_t, uint64_t) {
                return copy(to, from->iov_base, size);
            },
            [](fi_hmem_iface, uint64_t, const iovec* to, size_t, uint64_t, const void* from, size_t size) {
                return copy(to->iov_base, from, size);
            }};
        OK(fi_set_ops(node.domain.id(), FI_SET_OPS_HMEM_OVERRIDE, 0, &copies, nullptr));
    }
    ~HookedLanes() { before_copy = nullptr; }

    static ssize_t copy(void* to, const void* from, size_t size) {
        if (before_copy) before_copy();
        memcpy(host_address(to), host_address(from), size);
        return static_cast<ssize_t>(size);
    }
};

TEST_CASE_METHOD(HookedLanes, "a thread that is held inside its worker holds up no other",
                 "[threads][workers][memory]") {
    const bool biased = GENERATE(false, true);
    const OwnLane unpolled(node);
    const Memory source(node, Kind::overridden, pattern(small));
    std::atomic<bool> held = false, released = false, timed_out = false;
    std::optional<Region> region;  // closing it would wait for every worker

    Busy holder(left, [&] {
        Ending sent;
        left.send_to_itself();
        if (biased) left.settle_in();
        before_copy = [&] {
            held = true;
            for (const auto deadline = Clock::now() + patience; !released && !timed_out; usleep(100))
                timed_out = Clock::now() > deadline;
        };
        OK(fi_tsend(left.ep, source.data(), small, source.desc, left.address, 1, &sent));
        left.await(sent);
    });
    until([&] { return held.load(); });

    for (const size_t size : {small, medium, large}) right.send_to_itself(size);
    // This needs a registration, a new connection, and the domain's own thread at the target.
    Buffer memory(medium), out = pattern(medium);
    region.emplace(node, memory);
    CHECK(right.write(out, region->at(unpolled.address)) == 0);
    Ending triggered{{FI_TRIGGER_THRESHOLD, {.threshold = {right.received, 4}}}};
    const fi_msg_tagged message{.addr = unpolled.address, .context = &triggered};
    OK(fi_tsendmsg(right.ep, &message, FI_TRIGGER));
    right.send_to_itself();
    CHECK(right.await(triggered) == 0);
    CHECK(fi_cntr_read(node.open_counter()) == 0);

    released = true;
    holder.stop();
    region.reset();
    CHECK_FALSE(timed_out);
    CHECK(memory == out);
}

// Connects to this process's one domain as srd-stat does, and gives the size of the answer.
size_t size_of_report() {
    const std::string prefix =
        "@srd-stat/" + std::to_string(geteuid()) + '/' + std::to_string(getpid()) + '/';
    std::string name;
    for (std::ifstream sockets("/proc/net/unix"); sockets >> name && !name.starts_with(prefix);) continue;
    sockaddr_un address{.sun_family = AF_UNIX};
    const size_t length =
        offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, sizeof address.sun_path - 1, 1);
    const int reader = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    Buffer report(64 * KiB);
    const bool connected =
        connect(reader, reinterpret_cast<sockaddr*>(&address), static_cast<socklen_t>(length)) == 0;
    const ssize_t size = connected ? recv(reader, report.data(), report.size(), MSG_WAITALL) : 0;
    close(reader);
    return std::max<ssize_t>(size, 0);
}

TEST_CASE_METHOD(HookedLanes, "neither a trigger nor srd-stat that waits for a held worker holds up others",
                 "[threads][workers][memory][triggers]") {
    const OwnLane unpolled(node);
    const Memory source(node, Kind::overridden, pattern(small));
    Buffer memory(small), out = pattern(small);
    const Region region(node, memory);
    Ending triggered{{FI_TRIGGER_THRESHOLD, {.threshold = {unpolled.received, 1}}}}, first;
    const fi_msg_tagged message{.addr = right.address, .tag = 1, .context = &triggered};
    OK(fi_tsendmsg(left.ep, &message, FI_TRIGGER));
    OK(fi_trecv(unpolled.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, &first));

    std::atomic<bool> held = false, released = false, timed_out = false;
    Ending sent, arrived;
    auto holder = std::async(std::launch::async, [&] {
        before_copy = [&] {
            held = true;
            for (const auto deadline = Clock::now() + patience; !released && !timed_out; usleep(100))
                timed_out = Clock::now() > deadline;
        };
        left.send_to_itself();
        OK(fi_tsend(left.ep, source.data(), small, source.desc, left.address, 1, &sent));
    });
    until([&] { return held.load(); });

    OK(fi_tinject(right.ep, nullptr, 0, unpolled.address, 0));
    for (int turn = 0; turn < 3; ++turn) CHECK(right.write(out, region.at(unpolled.address)) == 0);
    if (over_shm() && single_copy_allowed() && !on_accelerator())
        CHECK(size_of_report() > 0);  // which is slow
    released = true;
    holder.get();
    CHECK_FALSE(timed_out);

    OK(fi_trecv(right.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 1, 0, &arrived));
    CHECK(right.await(arrived) == 0);
    CHECK(left.await(triggered) == 0);
}

TEST_CASE("a late endpoint joins the queues of two busy threads", "[threads][workers][bad input]") {
    Node node(for_lanes);
    for (int round = 0; round < 5; ++round) {
        const OwnLane left(node), right(node);
        Busy first(left), second(right);
        first.goes_on();
        second.goes_on();

        const Handle<fid_ep> bridge = open_between(node, left.cq, right.cq);
        Buffer out = pattern(medium, round), in(medium);
        Ending sent, arrived;
        OK(fi_trecv(bridge, in.data(), medium, nullptr, FI_ADDR_UNSPEC, 0, 0, &arrived));
        OK(fi_tsend(bridge, out.data(), medium, nullptr, node.insert(name_of(bridge)), 0, &sent));
        until([&] { return sent.came() && arrived.came(); });
        CHECK(in == out);
        for (Busy* thread : {&first, &second}) thread->goes_on();
        for (Busy* thread : {&first, &second}) thread->stop();
    }
}

TEST_CASE_METHOD(TwoLanes, "two busy workers' triggers fire into each other, in order",
                 "[threads][workers][triggers][bad input]") {
    constexpr size_t each = 60;
    const OwnLane sink(node);
    std::array<std::array<Ending, each>, 2> sent, arrived;
    std::array<std::array<uint64_t, each>, 2> out{}, in{};
    for (size_t way = 0; way < 2; ++way) {
        const OwnLane &counted = way ? left : right, &sender = way ? right : left;
        for (size_t index = 0; index < each; ++index) {
            OK(fi_trecv(sink.ep, &in[way][index], 8, nullptr, FI_ADDR_UNSPEC, way, 0, &arrived[way][index]));
            out[way][index] = index + 1;
            sent[way][index].trigger = {FI_TRIGGER_THRESHOLD, {.threshold = {counted.received, index + 1}}};
            const iovec part{&out[way][index], 8};
            const fi_msg_tagged message{&part, nullptr, 1, sink.address, way, 0, &sent[way][index]};
            OK(fi_tsendmsg(sender.ep, &message, FI_TRIGGER));
        }
    }
    Busy first(left), second(right);
    for (size_t way = 0; way < 2; ++way) {
        for (const Ending& ending : arrived[way]) CHECK(sink.await(ending) == 0);
        for (const Ending& ending : sent[way]) until([&] { return ending.came(); });
    }
    first.stop();
    second.stop();
    CHECK(in == out);
}

TEST_CASE_METHOD(TwoLanes, "deferred work of two busy workers counts on one completion counter",
                 "[threads][workers][triggers]") {
    constexpr size_t each = 40;
    const OwnLane sink(node);
    fid_cntr* completed = node.open_counter();
    std::array<fi_op_tagged, 2 * each> sends{};
    std::array<fi_deferred_work, 2 * each> work{};
    Busy first(left), second(right);
    first.goes_on();
    second.goes_on();
    for (size_t index = 0; index < work.size(); ++index) {
        const OwnLane& lane = index % 2 ? left : right;
        sends[index] = {lane.ep, {.addr = sink.address}};
        const uint64_t threshold = fi_cntr_read(lane.received) + index / 2;
        work[index] = {{}, threshold, lane.received, completed, FI_OP_TSEND, {.tagged = &sends[index]}};
        OK(fi_control(node.domain.id(), FI_QUEUE_WORK, &work[index]));
    }
    CHECK(fi_cntr_wait(completed, work.size(), patience_ms) == 0);
    first.stop();
    second.stop();
    CHECK(fi_cntr_read(completed) == work.size());
}

TEST_CASE_METHOD(TwoLanes, "several workers move a region's counter, and its triggers fire once",
                 "[threads][workers][counters]") {
    constexpr uint64_t goal = 200;
    fid_cntr *counter = node.open_counter(), *fired = node.open_counter();
    Buffer memory(2 * small);
    const Region region(node, memory);
    OK(fi_mr_bind(region.mr, &counter->fid, FI_REMOTE_WRITE));
    fi_op_cntr add{fired, 1};
    std::vector<fi_deferred_work> work(goal);
    for (size_t index = 0; index < goal; ++index) {
        work[index] = {{}, index + 1, counter, nullptr, FI_OP_CNTR_ADD, {.cntr = &add}};
        OK(fi_control(node.domain.id(), FI_QUEUE_WORK, &work[index]));
    }

    std::array<uint64_t, 2> writes{};
    const auto writer = [&](const OwnLane& lane, size_t index) {
        return [&, index] {
            Buffer out = pattern(small);
            writes[index] += lane.write(out, region.at(lane.address) + index * small) == 0;
        };
    };
    Busy first(left, writer(left, 0)), second(right, writer(right, 1));
    CHECK(fi_cntr_wait(counter, goal, patience_ms) == 0);
    CHECK(fi_cntr_read(fired) == goal);
    for (Busy* thread : {&first, &second}) thread->goes_on();
    for (Busy* thread : {&first, &second}) thread->stop();
    CHECK(fi_cntr_read(counter) == writes[0] + writes[1]);
    CHECK(fi_cntr_read(fired) == goal);
}

TEST_CASE_METHOD(HookedLanes, "reading a counter that no endpoint has drives the domain's endpoints",
                 "[threads][workers][counters][memory]") {
    fid_cntr* counter = node.open_counter();
    const Memory target(node, Kind::overridden, Buffer(small));
    OK(fi_mr_bind(target.mr, &counter->fid, FI_REMOTE_WRITE));
    Node peer({.threading = FI_THREAD_SAFE, .polled = false});
    const Remote to = target.at(peer.insert(name_of(left.ep)));
    node.insert(peer);
    bool served_here = false;
    before_copy = [&] { served_here = true; };
    // The domain's own thread may be first to any one of them.
    const Buffer out = pattern(small);
    for (uint64_t writes = 1; writes < 2000 && !served_here; ++writes) {
        OK(fi_inject_write(peer.ep, out.data(), small, to.peer, to.addr, to.key));
        until([&] { return fi_cntr_read(counter) == writes; });
    }
    CHECK(served_here);
}

TEST_CASE_METHOD(TwoLanes, "a region closes while the threads of other workers use it",
                 "[threads][workers][regions][bad input]") {
    const size_t size = GENERATE(+small, 300 * KiB);
    for (int round = 0; round < 4; ++round) {
        Buffer memory(2 * size + small);
        Region region(node, memory);
        std::array<Ending, 2> never_matched;
        std::array<int, 2> last_errors{};
        const auto writer = [&](const OwnLane& lane, size_t index) {
            OK(fi_trecv(lane.ep, &memory[2 * size], small, fi_mr_desc(region.mr), FI_ADDR_UNSPEC, 1, 0,
                        &never_matched[index]));
            return [&, index] {
                Buffer out = pattern(size);
                last_errors[index] = lane.write(out, region.at(lane.address) + index * size);
            };
        };
        Busy first(left, writer(left, 0)), second(right, writer(right, 1));
        for (Busy* thread : {&first, &second}) thread->goes_on();

        OK(region.mr.close());
        CHECK(memory.slice(size, size) == pattern(size));
        std::fill(memory.begin(), memory.end(), 0xEE);
        for (Busy* thread : {&first, &second}) thread->goes_on();
        for (Busy* thread : {&first, &second}) thread->stop();
        CHECK(memory.untouched());
        CHECK(last_errors == std::array{access_refused.err, access_refused.err});
        for (const Ending& ending : never_matched) CHECK(ending.error == FI_ECANCELED);
    }
}

TEST_CASE_METHOD(TwoLanes, "an address is removed while the threads of other workers send to it",
                 "[threads][workers][addresses][bad input]") {
    const OwnLane sink(node);
    std::array<std::atomic<ssize_t>, 2> results{};
    const auto sender = [&](const OwnLane& lane, size_t index) {
        return [&, index] {
            Ending sent;
            const ssize_t result = fi_tsend(lane.ep, nullptr, 0, nullptr, sink.address, 0, &sent);
            if (result == 0 ? lane.await(sent) != 0 : result != -FI_EINVAL) fail("a send failed");
            results[index] = result;
            lane.send_to_itself();
        };
    };
    Busy first(left, sender(left, 0)), second(right, sender(right, 1));
    const auto both_get = [&](ssize_t result) {
        for (Busy* thread : {&first, &second}) thread->goes_on();
        return results[0] == result && results[1] == result;
    };
    for (int round = 0; round < 8; ++round) {
        CHECK(both_get(0));
        fi_addr_t address = sink.address;
        OK(fi_av_remove(node.av, &address, 1, 0));
        CHECK(both_get(-FI_EINVAL));
        CHECK(node.insert(name_of(sink.ep)) == sink.address);
    }
    first.stop();
    second.stop();
}

TEST_CASE_METHOD(HookedLanes, "several workers register and stage one accelerator's memory at once",
                 "[threads][workers][memory]") {
    const auto stage = [&](const OwnLane& lane, uint64_t seed) {
        return [&, seed] {
            const Memory out(node, Kind::overridden, pattern(medium * 8, seed));
            const Memory in(node, Kind::overridden, Buffer(out.size()));
            Ending sent, arrived;
            OK(fi_trecv(lane.ep, in.data(), in.size(), in.desc, FI_ADDR_UNSPEC, 0, 0, &arrived));
            OK(fi_tsend(lane.ep, out.data(), out.size(), out.desc, lane.address, 0, &sent));
            if (lane.await(sent) != 0 || lane.await(arrived) != 0 || in.contents() != out.contents())
                fail("a message did not arrive intact");
        };
    };
    Busy first(left, stage(left, 1)), second(right, stage(right, 2));
    for (int round = 0; round < 4; ++round) {
        for (Busy* thread : {&first, &second}) thread->goes_on();
    }
    first.stop();
    second.stop();
    CHECK(fi_cntr_read(left.received) >= 8);
}

TEST_CASE("threads take over an endpoint from each other", "[threads][workers]") {
    constexpr uint64_t heirs = 6;
    Node node(for_lanes);
    const OwnLane lane(node);
    for (uint64_t heir = 0; heir < heirs; ++heir) {
        std::async(std::launch::async, [&] { lane.settle_in(), lane.send_to_itself(); }).get();
        lane.settle_in();
        lane.send_to_itself();
    }
    CHECK(fi_cntr_read(lane.received) == 2 * heirs);
}

}  // namespace
