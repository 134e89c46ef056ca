// Blocking without spinning, event queues, and automatic progress.
#include <poll.h>
#include <unistd.h>

#include <ctime>
#include <random>
#include <thread>

#include "harness/harness.hpp"

namespace {

enum class Way { cq, counter, cq_descriptor, counter_descriptor };

const Options waitable{.wait = FI_WAIT_FD, .counted = FI_RECV};

int descriptor_of(fid* object) {
    int descriptor = -1;
    OK(fi_control(object, FI_GETWAIT, &descriptor));
    return descriptor;
}

// The loop that fi_poll(3) prescribes. Only a lost wake-up makes poll() time out.
void sleep_on_descriptor(Node& node, fid* object, const std::function<bool()>& ready) {
    pollfd readable{descriptor_of(object), POLLIN};
    const auto deadline = Clock::now() + patience;
    while (!ready()) {
        if (Clock::now() > deadline) fail("gave up waiting");
        const int result = fi_trywait(node.fabric, &object, 1);
        if (result == -FI_EAGAIN) continue;
        OK(result);
        if (poll(&readable, 1, patience_ms) == 0) fail("the descriptor never woke us");
    }
}

// Receives a message while making no call but the blocking one.
void receive_blocking(Node& node, Way way, Buffer& in) {
    fid_cntr* counter = node.counter(FI_RECV);
    const uint64_t wanted = fi_cntr_read(counter) + 1;
    node.receive(in);
    fi_cq_tagged_entry entry{};
    const auto taken = [&] { return fi_cq_read(node.cq, &entry, 1) == 1; };
    const auto start = Clock::now();
    if (way == Way::cq) OK(fi_cq_sread(node.cq, &entry, 1, nullptr, patience_ms));
    if (way == Way::counter) OK(fi_cntr_wait(counter, wanted, patience_ms));
    if (way == Way::cq_descriptor) sleep_on_descriptor(node, node.cq.id(), taken);
    if (way == Way::counter_descriptor) {
        sleep_on_descriptor(node, &counter->fid, [&] { return fi_cntr_read(counter) == wanted; });
    }
    if (Clock::now() - start >= patience) fail("only the timeout woke us");
    if (way == Way::counter || way == Way::counter_descriptor) until(taken);
    if (entry.op_context != &in) fail("woke without the message");
}

std::chrono::nanoseconds cpu_time() {
    timespec time{};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

TEST_CASE("fi_cq_sread gives up at its timeout", "[waiting]") {
    Node node({.wait = GENERATE(FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD)});
    fi_cq_tagged_entry entry;
    CHECK(fi_cq_sread(node.cq, &entry, 1, nullptr, 0) == -FI_EAGAIN);
    const auto start = Clock::now();
    CHECK(fi_cq_sread(node.cq, &entry, 1, nullptr, 30) == -FI_EAGAIN);
    CHECK(Clock::now() - start >= 25ms);
}

TEST_CASE("fi_cq_sreadfrom drives a first contact and a large transfer, and tells of errors", "[waiting]") {
    Process peer;
    Node node({.wait = GENERATE(FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD), .polled = false});
    const fi_addr_t to_peer = node.insert(peer.name());
    peer.learn(node);
    Buffer in(large);
    node.receive(in);
    peer.start([](Child& child) {
        settle();
        child.node.send(child.message = pattern(large), child.parent);
    });
    fi_cq_tagged_entry entry{};
    fi_addr_t source = FI_ADDR_NOTAVAIL;
    REQUIRE(fi_cq_sreadfrom(node.cq, &entry, 1, &source, nullptr, patience_ms) == 1);
    CHECK(source == to_peer);
    CHECK(in == pattern(large));
    peer.finish();

    node.read(in, {to_peer, 0, 12345});
    CHECK(fi_cq_sread(node.cq, &entry, 1, nullptr, patience_ms) == -FI_EAVAIL);
}

TEST_CASE("a sleeper is woken when the peer that it waits on dies", "[waiting]") {
    const Setting timeout("FI_SRD_TIMEOUT_MS", "1000");
    Process peer;
    Node node(waitable);
    const fi_addr_t to_peer = peer.connect(node);
    Buffer out(large);
    node.send(out, to_peer);
    peer.start([](Child&) {
        settle(100ms);
        _exit(0);
    });
    fi_cq_tagged_entry entry;
    const auto start = Clock::now();
    CHECK(fi_cq_sread(node.cq, &entry, 1, nullptr, patience_ms) == -FI_EAVAIL);
    CHECK(Clock::now() - start < patience);
}

TEST_CASE("without a wait object, only a counter can be waited on", "[waiting][bad input]") {
    Node node;
    fid_cntr* counter = node.open_counter();
    fi_cq_tagged_entry entry;
    const ssize_t read = fi_cq_sread(node.cq, &entry, 1, nullptr, 10);
    CHECK((read == -FI_ENOSYS || read == -FI_EINVAL));
    CHECK(fi_cntr_wait(counter, 1, 10) == -FI_ETIMEDOUT);  // Upstream's fabtests wait like this.
    int descriptor = -1;
    CHECK(fi_control(node.cq.id(), FI_GETWAIT, &descriptor) < 0);

    Handle<fid_cq> cq;
    fi_cq_attr attr{.wait_obj = FI_WAIT_MUTEX_COND};
    CHECK(fi_cq_open(node.domain, &attr, cq.out(), nullptr) == -FI_ENOSYS);
}

TEST_CASE("fi_trywait forbids sleeping while an entry is unread", "[waiting]") {
    Node node({.wait = FI_WAIT_FD, .polled = false});
    fid* cq = node.cq.id();
    fi_wait_obj kind = FI_WAIT_NONE;
    OK(fi_control(cq, FI_GETWAITOBJ, &kind));
    CHECK(kind == FI_WAIT_FD);

    Buffer in(small);
    node.receive(in);
    OK(fi_cancel(node.ep.id(), &in));
    CHECK(fi_trywait(node.fabric, &cq, 1) == -FI_EAGAIN);
    fi_cq_err_entry entry{};
    CHECK(fi_cq_readerr(node.cq, &entry, 0) == 1);
    until(
        [&] { return fi_cq_read(node.cq, &entry, 1) == -FI_EAGAIN && fi_trywait(node.fabric, &cq, 1) == 0; });
    pollfd readable{descriptor_of(cq), POLLIN};
    CHECK(poll(&readable, 1, 0) == 0);
}

TEST_CASE("no wake-up is lost, however a message races with going to sleep", "[waiting]") {
    const Way way = GENERATE(Way::cq, Way::counter, Way::cq_descriptor, Way::counter_descriptor);
    const fi_progress progress = GENERATE(FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO);
    CAPTURE(way, progress);
    constexpr int rounds = 250;
    Options options = waitable;
    options.progress = progress;
    Process peer(options);
    Node node(options);
    const fi_addr_t to_peer = peer.connect(node);

    // Each side has nothing else to wake it, and answers after a varying pause.
    const auto play = [way](Node& self, fi_addr_t other, bool serves) {
        std::mt19937 random(serves);
        Buffer in(sizeof(int));
        int intact = 0;
        for (int round = 0; round < rounds; ++round) {
            if (!serves) receive_blocking(self, way, in);
            const auto end = Clock::now() + std::chrono::microseconds(random() % 120);
            while (Clock::now() < end) continue;
            OK(fi_tinject(self.ep, &round, sizeof round, other, 0));
            if (serves) receive_blocking(self, way, in);
            intact += in == Buffer(&round, sizeof round);
        }
        return intact;
    };
    peer.start([=](Child& child) {
        child.node.polled = false;
        return play(child.node, child.parent, false);
    });
    node.polled = false;
    CHECK(play(node, to_peer, true) == rounds);
    CHECK(peer.finish() == rounds);
}

TEST_CASE("a process that is blocked for five seconds uses under 1% of a core", "[idle]") {
    constexpr Duration blocked = 5s;
    const std::pair<Way, fi_progress> cases[] = {{Way::cq, FI_PROGRESS_MANUAL},
                                                 {Way::counter, FI_PROGRESS_MANUAL},
                                                 {Way::cq_descriptor, FI_PROGRESS_MANUAL},
                                                 {Way::cq, FI_PROGRESS_AUTO}};
    std::deque<Process> sleepers;
    for (const auto& [way, progress] : cases) {
        const fi_wait_obj wait = way == Way::cq_descriptor ? FI_WAIT_FD : FI_WAIT_UNSPEC;
        sleepers.emplace_back(Options{.progress = progress, .wait = wait, .counted = FI_RECV});
    }
    Node node;
    std::vector<fi_addr_t> addresses;
    for (size_t i = 0; i < sleepers.size(); ++i) {
        addresses.push_back(sleepers[i].connect(node));
        sleepers[i].start([way = cases[i].first](Child& child) {
            child.node.polled = false;
            Buffer in(0);
            const auto before = cpu_time();
            receive_blocking(child.node, way, in);
            return (cpu_time() - before).count();
        });
    }
    std::this_thread::sleep_for(blocked);
    for (size_t i = 0; i < sleepers.size(); ++i) {
        CAPTURE(cases[i].first, cases[i].second);
        POST(fi_tinject(node.ep, nullptr, 0, addresses[i], 0));
        CHECK(std::chrono::nanoseconds(sleepers[i].finish()) < blocked / 100);
    }
}

TEST_CASE("an event queue gives back what was written to it", "[eq]") {
    Node node;
    Handle<fid_eq> eq;
    fi_eq_attr attr{.size = 8, .flags = FI_WRITE, .wait_obj = FI_WAIT_FD};
    OK(fi_eq_open(node.fabric, &attr, eq.out(), nullptr));
    fid* id = eq.id();
    pollfd readable{descriptor_of(id), POLLIN};
    uint32_t event = 0;
    fi_eq_entry entry{};
    fi_eq_err_entry error{};
    CHECK(fi_eq_read(eq, &event, &entry, sizeof entry, 0) == -FI_EAGAIN);
    CHECK(fi_eq_sread(eq, &event, &entry, sizeof entry, 10, 0) == -FI_EAGAIN);
    CHECK(fi_eq_readerr(eq, &error, 0) == -FI_EAGAIN);
    CHECK(fi_trywait(node.fabric, &id, 1) == 0);

    constexpr ssize_t size = sizeof entry;
    for (const uint64_t data : {1, 2}) {
        const fi_eq_entry written{id, context(data), data};
        CHECK(fi_eq_write(eq, FI_NOTIFY, &written, size, 0) == size);
    }
    CHECK(poll(&readable, 1, patience_ms) == 1);
    CHECK(fi_trywait(node.fabric, &id, 1) == -FI_EAGAIN);
    CHECK(fi_eq_read(eq, &event, &entry, size, FI_PEEK) == size);
    CHECK(entry.data == 1);
    for (const uint64_t data : {1, 2}) {
        CHECK(fi_eq_sread(eq, &event, &entry, size, patience_ms, 0) == size);
        CHECK(event == FI_NOTIFY);
        CHECK(entry.data == data);
    }
    CHECK(fi_eq_read(eq, &event, &entry, size, 0) == -FI_EAGAIN);
}

TEST_CASE("an event queue cannot close while an endpoint is bound to it", "[eq][bad input]") {
    Node node;
    Handle<fid_eq> eq;
    fi_eq_attr attr{.wait_obj = FI_WAIT_UNSPEC};
    OK(fi_eq_open(node.fabric, &attr, eq.out(), nullptr));
    Handle<fid_ep> ep;
    OK(fi_endpoint(node.domain, node.info.get(), ep.out(), nullptr));
    OK(fi_ep_bind(ep, eq.id(), 0));
    CHECK(eq.close() == -FI_EBUSY);
    OK(ep.close());
    CHECK(eq.close() == 0);
}

TEST_CASE("under automatic progress a target that makes no call serves everything", "[progress]") {
    Process peer(
        {.caps = usual_caps | FI_TRIGGER, .progress = FI_PROGRESS_AUTO, .counted = FI_RECV, .polled = false});
    Node node;
    const Remote remote = peer.memory(node.insert(peer.name()));
    peer.learn(node);
    peer.run([](Child& child) {
        // Its last calls: a receive, and a send of the same buffer once that is full.
        static fi_triggered_context trigger{FI_TRIGGER_THRESHOLD,
                                            {.threshold = {child.node.counter(FI_RECV), 1}}};
        child.node.receive(child.message = Buffer(large));
        const iovec iov = child.message.whole();
        const fi_msg_tagged echo{&iov, nullptr, 1, child.parent, 0, 0, &trigger};
        OK(fi_tsendmsg(child.node.ep, &echo, FI_TRIGGER));
    });

    Buffer out = pattern(large), echoed(large), copy(large);
    node.write(out, remote);
    node.done(&out);
    node.read(copy, remote);
    node.done(&copy);
    CHECK(copy == out);

    uint64_t first = 0, second = 0;
    node.fetch_add(first, remote);
    node.done(&first);
    node.fetch_add(second, remote);
    node.done(&second);
    CHECK(second == first + 1);

    node.receive(echoed);
    node.send(out, remote.peer, 0, FI_DELIVERY_COMPLETE);
    node.done(&out);
    node.done(&echoed);
    CHECK(echoed == out);
}

TEST_CASE("automatic progress takes over when a program stops polling", "[progress]") {
    Process peer({.progress = FI_PROGRESS_AUTO});
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    uint64_t first = 0, fetched = 0;
    node.fetch_add(first, remote);
    node.done(&first);
    for (uint64_t round = 1; round <= 10; ++round) {
        peer.run([=](Child& child) { child.node.polled = round % 2 == 0; });
        node.fetch_add(fetched, remote);
        node.done(&fetched);
        CHECK(fetched == first + round);
    }
}
