// Traffic between real processes: the device that carries it, exit, fork, and very large transfers.
#include <netinet/in.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <random>

#include "harness/harness.hpp"

namespace {

void send_and_wait(Node& node, fi_addr_t to, size_t size, uint64_t seed, uint64_t flags = 0) {
    Buffer out = pattern(size, seed);
    node.send(out, to, 0, flags);
    node.done(&out);
}

bool receives(Node& node, size_t size, uint64_t seed) {
    Buffer in(size);
    node.receive(in);
    return node.done(&in).len == size && in == pattern(size, seed);
}

// Whether this host lets us copy from the process, as single-copy transfers do.
bool can_attach(pid_t pid) {
    static char byte;
    const iovec iov{&byte, 1};
    return process_vm_readv(pid, &iov, 1, &iov, 1, 0) == 1;
}

// Over 4 GiB of addresses on a few MiB of memory. The two ends are ordinary pages, and one file is mapped
// again and again between them. The tail straddles 4 GiB, so an offset that wraps shows at both ends.
class HugeBuffer {
public:
    static constexpr size_t window = 8 * MiB;
    static constexpr size_t tail = 4096 * MiB - window;
    static constexpr size_t size = tail + 2 * window + 13;

    HugeBuffer() : start_(map(nullptr, size, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1)) {
        const int file = memfd_create("window", MFD_CLOEXEC);
        if (ftruncate(file, window) != 0) fail("cannot make the window's file");
        for (size_t offset = window; offset < tail; offset += window) {
            map(start_ + offset, window, MAP_SHARED | MAP_FIXED | MAP_POPULATE, file);
        }
        close(file);
    }
    HugeBuffer(const HugeBuffer&) = delete;
    ~HugeBuffer() { munmap(start_, size); }

    uint8_t* data() const { return start_; }

    void fill() {
        for (const auto& [offset, length] : parts)
            memcpy(start_ + offset, pattern(length, offset).data(), length);
    }

    bool filled() const {
        return std::all_of(std::begin(parts), std::end(parts), [&](const auto& part) {
            return Buffer(start_ + part.first, part.second) == pattern(part.second, part.first);
        });
    }

private:
    static constexpr std::pair<size_t, size_t> parts[] = {{0, window}, {window, window}, {tail, size - tail}};

    static uint8_t* map(void* where, size_t length, int flags, int file) {
        void* start = mmap(where, length, PROT_READ | PROT_WRITE, flags, file, 0);
        if (start == MAP_FAILED) fail("cannot map the buffer");
        return static_cast<uint8_t*>(start);
    }

    uint8_t* start_;
};

}  // namespace

TEST_CASE("the counters show which device carried the traffic", "[processes]") {
    constexpr size_t count = 300;
    Process peer;
    Node node;
    const fi_addr_t to_peer = peer.connect(node);
    peer.start([](Child& child) {
        for (size_t i = 0; i < count; ++i) {
            if (!receives(child.node, 1000, i)) return false;
        }
        return true;
    });
    for (size_t i = 0; i < count; ++i) send_and_wait(node, to_peer, 1000, i, FI_TRANSMIT_COMPLETE);
    CHECK(peer.finish());

    CHECK(node.stat("messages_sent") == count + 1);
    CHECK(peer.stat("messages_received") == count + 1);
    CHECK(node.stat("errors") == 0);
    if (over_shm()) {
        CHECK(node.stat("shm_packets_sent") >= count);
        CHECK(peer.stat("shm_packets_received") >= count);
        CHECK(node.stat(packets_sent()) == 0);
    } else {
        CHECK(node.stat(packets_sent()) >= count);
        CHECK(peer.stat(packets_received()) >= count);
        CHECK(node.stat("shm_packets_sent") == 0);
    }
    CHECK((node.stat("faults_injected") + peer.stat("faults_injected") > 0) == lossy());
    if (lossy()) {
        CHECK(node.stat("udp_resends") > 0);
        CHECK(peer.stat("udp_duplicates") > 0);
    }
}

TEST_CASE("large messages and RMA cross between processes", "[processes]") {
    constexpr size_t size = 16 * MiB + 13;
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    peer.start([](Child& child) {
        send_and_wait(child.node, child.parent, size, 1);
        return receives(child.node, size, 2);
    });
    CHECK(receives(node, size, 1));
    send_and_wait(node, remote.peer, size, 2);
    CHECK(peer.finish());

    // Enough for the link to try each of its ways to copy.
    for (uint64_t seed = 3; seed < 12; ++seed) {
        Buffer out = pattern(Child::memory_size, seed), in(Child::memory_size);
        node.write(out, remote);
        node.done(&out);
        CHECK(peer.holds(Child::memory_size, seed));
        node.read(in, remote);
        node.done(&in);
        CHECK(in == out);
    }

    const uint64_t single_copies = node.stat("shm_single_copies") + peer.stat("shm_single_copies");
    if (!single_copy_allowed() || on_accelerator()) {
        CHECK(single_copies == 0);
    } else if (can_attach(peer.pid())) {
        CHECK(single_copies > 0);
    }
}

TEST_CASE("a peer without shared memory is reached over the network", "[processes]") {
    std::optional<Setting> no_shm(std::in_place, "FI_SRD_SHM", "0");
    Process peer;
    no_shm.reset();
    Node node;
    peer.connect(node);
    CHECK(node.stat(packets_sent()) > 0);
    CHECK(node.stat("shm_packets_received") == 0);
}

TEST_CASE("several senders into one receiver each keep their order", "[processes]") {
    constexpr size_t count = 200;
    constexpr auto size_of = [](size_t i) { return i % 100 == 50 ? large : i * 37; };
    std::deque<Process> senders(4);
    Node node;
    for (Process& sender : senders) sender.connect(node);
    for (Process& sender : senders) {
        sender.start([=](Child& child) {
            for (size_t i = 0; i < count; ++i) send_and_wait(child.node, child.parent, size_of(i), i);
        });
    }
    std::vector<size_t> seen(senders.size());
    Buffer in(large);
    for (size_t i = 0; i < count * senders.size(); ++i) {
        node.receive(in);
        const Completion entry = node.done(&in);
        const size_t number = seen.at(entry.source)++;
        REQUIRE(in.slice(0, entry.len) == pattern(size_of(number), number));
    }
    for (Process& sender : senders) sender.finish();
}

TEST_CASE("a process that exits just after its sends completed has not lost them", "[processes]") {
    constexpr size_t count = 20;
    const bool closes_first = GENERATE(false, true);
    const bool receiver_polls = GENERATE(false, true);
    CAPTURE(closes_first, receiver_polls);
    Process peer;
    Node node;
    peer.connect(node);
    node.polled = receiver_polls;
    peer.start([=](Child& child) {
        for (size_t i = 0; i < count; ++i) send_and_wait(child.node, child.parent, small, i);
        if (closes_first) OK(child.node.ep.close());
        exit(0);
    });
    CHECK(peer.wait() == 0);
    node.polled = true;
    for (size_t i = 0; i < count; ++i) CHECK(receives(node, small, i));
}

TEST_CASE("a first message survives its sender's exit", "[processes]") {
    Process peer;
    Node node;
    peer.learn(node);
    peer.start([](Child& child) {
        send_and_wait(child.node, child.parent, medium, 1);
        exit(0);
    });
    CHECK(peer.wait() == 0);
    CHECK(receives(node, medium, 1));
}

TEST_CASE("a transmit-complete message no longer depends on its sender", "[processes][levels]") {
    Process peer;
    Node node;
    peer.connect(node);
    peer.run([](Child& child) {
        for (size_t i = 0; i < 10; ++i)
            send_and_wait(child.node, child.parent, medium, i, FI_TRANSMIT_COMPLETE);
    });
    peer.kill();
    for (size_t i = 0; i < 10; ++i) CHECK(receives(node, medium, i));
}

TEST_CASE("a restarted process is a new peer at the same host and service", "[processes]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const std::string service = free_service();
    const Options named{.host = "127.0.0.1", .service = service.c_str()};
    Node node;
    std::vector<Name> names;
    for (int life = 0; life < 2; ++life) {
        Process peer(named);
        names.push_back(peer.name());
        Buffer out = pattern(small, life);
        node.write(out, peer.memory(peer.connect(node)));
        node.done(&out);
        CHECK(peer.holds(small, life));
    }
    CHECK(names[0] != names[1]);
}

TEST_CASE("fork and system do no harm to transfers under way", "[processes]") {
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    Buffer out = pattern(large, 1), memory(large);
    const Region region(node, memory);
    node.send(out, remote.peer);

    SECTION("system") { CHECK(system("exit 0") == 0); }
    SECTION("a child that exits through libfabric's destructor") {
        CHECK(reap(spawn([] { exit(0); })) == 0);
    }
    SECTION("a child that opens an endpoint of its own") { Process().connect(node); }

    CHECK(peer.run([](Child& child) { return receives(child.node, large, 1); }));
    CHECK(node.result(&out) == succeeded);
    peer.run([to = region.at(0)](Child& child) {
        Buffer reply = pattern(large, 2);
        child.node.write(reply, {child.parent, to.addr, to.key});
        child.node.done(&reply);
    });
    CHECK(memory == pattern(large, 2));
}

TEST_CASE("stray datagrams are counted and otherwise ignored", "[processes][bad input]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const std::string service = free_service();
    Node a, b({.host = "127.0.0.1", .service = service.c_str()});
    const fi_addr_t to_b = a.insert(b);
    deliver(a, to_b, b);

    const sockaddr_in to{AF_INET, htons(static_cast<uint16_t>(std::stoi(service))), {htonl(INADDR_LOOPBACK)}};
    const int stray = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    std::mt19937 random(1);
    for (int i = 0; i < 50; ++i) {
        const Buffer noise = pattern(random() % 1400, i);
        sendto(stray, noise.data(), noise.size(), 0, reinterpret_cast<const sockaddr*>(&to), sizeof to);
    }
    close(stray);
    until([&] { return b.stat("udp_bad_datagrams") > 0; });
    CHECK(b.quiet());
    CHECK(works(a, to_b, b));
}

TEST_CASE("a message can be longer than 4 GiB", "[huge]") {
    constexpr Duration limit = 5min;
    Process peer;
    Node node;
    peer.connect(node);
    const HugeBuffer in;
    POST(fi_recv(node.ep, in.data(), HugeBuffer::size, nullptr, FI_ADDR_UNSPEC, context(1)));
    peer.start([=](Child& child) {
        HugeBuffer out;
        out.fill();
        POST(fi_send(child.node.ep, out.data(), HugeBuffer::size, nullptr, child.parent, context(2)));
        until([&] { return child.node.finished(context(2)); }, limit);
        child.node.done(context(2));
    });
    peer.finish(limit);
    CHECK(node.done(context(1)).len == HugeBuffer::size);
    CHECK(in.filled());
}
