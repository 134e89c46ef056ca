// The table of errors in fi_srd(7), row by row, between real processes.
#include <unistd.h>

#include <thread>

#include "harness/harness.hpp"

namespace {

const Outcome fell_silent{FI_ECONNABORTED, FI_SRD_STATUS_UNRESPONSIVE};
const Outcome never_answered{FI_EHOSTUNREACH, FI_SRD_STATUS_UNREACHABLE};

constexpr Duration short_timeout = 600ms;

Setting timeout_of(Duration timeout) { return {"FI_SRD_TIMEOUT_MS", std::to_string(timeout.count())}; }

bool says_gone(const Completion& entry) {
    UNSCOPED_INFO(entry);
    return entry == Outcome(FI_ENOTCONN, FI_SRD_STATUS_NO_DESTINATION) ||
           entry == Outcome(FI_ECONNABORTED, FI_SRD_STATUS_REMOTE_ABORT);
}

Completion try_atomic(Node& node, Remote word) {
    uint64_t fetched = 42;
    node.fetch_add(fetched, word);
    Completion entry = node.result(&fetched);
    if (entry.err) CHECK(fetched == 42);
    return entry;
}

// One operation of each kind that cannot finish without the peer.
struct Outstanding {
    Outstanding(Node& node, Remote remote) : node(node) {
        node.send(acknowledged, remote.peer, 1, FI_DELIVERY_COMPLETE);
        node.send(rendezvous, remote.peer, 2);
        node.write(written, remote + 64, FI_DELIVERY_COMPLETE);
        node.read(fetched, remote + 64);
        node.fetch_add(word, remote);
    }

    std::vector<Completion> results() {
        return {node.result(&acknowledged), node.result(&rendezvous), node.result(&written),
                node.result(&fetched), node.result(&word)};
    }

    Node& node;
    Buffer acknowledged{small}, rendezvous{large}, written{small}, fetched{small};
    uint64_t word = 0;
};

}  // namespace

TEST_CASE("a wrong key or range changes nothing", "[errors]") {
    const Options options{.mr_mode = EACH_MR_MODE};
    Process peer(options);
    Node node(options);
    const Remote start = peer.memory(peer.connect(node));
    const Remote end = start + Child::memory_size;
    const Remote wrong_key{start.peer, start.addr, start.key ^ 1};

    for (const size_t size : {size_t{8}, medium, large}) {
        // The last wraps around when its length is added.
        for (const Remote bad :
             {wrong_key, end, end + (1 - size), start + -1, {start.peer, -4ULL, start.key}}) {
            CAPTURE(size, bad.addr - start.addr);
            CHECK(try_write(node, bad, size) == access_refused);
            CHECK(try_read(node, bad, size) == access_refused);
        }
    }
    for (const Remote bad : {wrong_key, end, start + -8}) CHECK(try_atomic(node, bad) == access_refused);
    CHECK(peer.untouched());
    CHECK(try_write(node, start, Child::memory_size) == succeeded);
    CHECK(peer.holds(Child::memory_size, 1));
}

TEST_CASE("a region grants only its own rights", "[errors]") {
    const uint64_t right = GENERATE(FI_REMOTE_READ, FI_REMOTE_WRITE, FI_READ | FI_WRITE);
    const Options options{.mr_mode = EACH_MR_MODE};
    Process peer(options);
    Node node(options);
    Remote remote = peer.memory(peer.connect(node));
    remote.key = peer.run([=](Child& child) {
        static const Region limited(child.node, child.memory, right);
        return fi_mr_key(limited.mr);
    });
    CHECK(try_atomic(node, remote) == access_refused);
    for (const size_t size : {small, large}) {
        CHECK(try_read(node, remote, size) == (right == FI_REMOTE_READ ? succeeded : access_refused));
        CHECK(try_write(node, remote, size) == (right == FI_REMOTE_WRITE ? succeeded : access_refused));
    }
    CHECK(peer.untouched() == (right != FI_REMOTE_WRITE));
}

TEST_CASE("a closed region is refused, and the entry identifies the operation", "[errors]") {
    const int mr_mode = EACH_MR_MODE;
    Process peer({.mr_mode = mr_mode});
    Node node({.mr_mode = mr_mode, .counted = FI_WRITE});
    const Remote remote = peer.memory(peer.connect(node));
    CHECK(try_read(node, remote, large) == succeeded);
    peer.run([](Child& child) { OK(child.region.mr.close()); });

    Buffer out = pattern(large);
    POST(fi_writedata(node.ep, out.data(), large, nullptr, 1, remote.peer, remote.addr, remote.key, &out));
    const Completion entry = node.result(&out);
    CHECK(entry == access_refused);
    CHECK(has(entry.flags, FI_RMA | FI_WRITE));
    CHECK(entry.len == large);
    CHECK(fi_cntr_readerr(node.counter(FI_WRITE)) == 1);
    CHECK(fi_cntr_read(node.counter(FI_WRITE)) == 0);
    CHECK(has(try_read(node, remote, large).flags, FI_RMA | FI_READ));
    CHECK(peer.untouched());
    CHECK(peer.run([](Child& child) { return child.node.quiet(); }));
}

TEST_CASE("by default a target serves an initiator that it never inserted", "[errors][ah]") {
    const Options options{.mr_mode = EACH_MR_MODE};
    Process peer(options);
    Node node(options);
    const Remote remote = peer.memory(node.insert(peer.name()));
    SECTION("starting with a write") { CHECK(try_write(node, remote, large) == succeeded); }
    SECTION("starting with a read") { CHECK(try_read(node, remote, large) == succeeded); }
    SECTION("starting with an atomic") { CHECK(try_atomic(node, remote) == succeeded); }

    // An insert adopts the implicit entry, and a removal goes back to one.
    peer.connect(node);
    CHECK(peer.run([](Child& child) { return child.parent; }) == 0);
    CHECK(try_write(node, remote, small, 2) == succeeded);
    peer.run([](Child& child) { OK(fi_av_remove(child.node.av, &child.parent, 1, 0)); });
    CHECK(try_write(node, remote, small, 3) == succeeded);
    CHECK(peer.holds(small, 3));
}

TEST_CASE("a strict target serves only the endpoints that it has inserted", "[errors][ah]") {
    const Setting strict("FI_SRD_STRICT_AH", "1");
    Process peer;
    Node node, neighbour;
    const Remote remote = peer.memory(node.insert(peer.name()));
    const auto check_all = [&](const Outcome& wanted) {
        for (const size_t size : {small, large}) {
            CHECK(try_write(node, remote, size) == wanted);
            CHECK(try_read(node, remote, size) == wanted);
        }
        CHECK(try_atomic(node, remote) == wanted);
    };

    // Neither knowing another endpoint of this process nor getting a message from this one is enough.
    peer.connect(neighbour);
    Buffer hello(small);
    node.send(hello, remote.peer, 0, FI_TRANSMIT_COMPLETE);
    CHECK(node.result(&hello) == succeeded);
    check_all(unknown_to_target);
    CHECK(contains(try_write(node, remote, small).text, "fi_av_insert"));
    CHECK(peer.untouched());

    peer.learn(node);
    check_all(succeeded);
    peer.run([](Child& child) { OK(fi_av_remove(child.node.av, &child.parent, 1, 0)); });
    check_all(unknown_to_target);
}

TEST_CASE("an operation that the device does not support fails alone", "[errors]") {
    Process peer;
    const Setting faults("FI_SRD_FAULTS", "status=3@2");
    Node node;
    const Outcome unsupported{FI_EINVAL, FI_SRD_STATUS_UNSUPPORTED_OP};
    const Remote remote = peer.memory(node.insert(peer.name()));
    CHECK(try_read(node, remote, small) == succeeded);

    SECTION("a write") { CHECK(try_write(node, remote, small) == unsupported); }
    SECTION("an atomic") { CHECK(try_atomic(node, remote) == unsupported); }
    SECTION("a send") {
        Buffer lost(small), out = pattern(small, 2);
        node.send(lost, remote.peer, 7);
        const Completion entry = node.result(&lost);
        CHECK(entry == unsupported);
        CHECK(has(entry.flags, FI_TAGGED | FI_SEND));
        CHECK(entry.tag == 7);
        CHECK(entry.len == small);
        node.send(out, remote.peer, 7);
        CHECK(peer.run([](Child& child) {
            Buffer in(small);
            child.node.receive(in, 7);
            child.node.done(&in);
            return in == pattern(small, 2);
        }));
        node.done(&out);
    }
    CHECK(peer.untouched());
    CHECK(try_write(node, remote, small) == succeeded);
}

TEST_CASE("when a peer has gone, only its operations fail", "[errors]") {
    const Options options{.mr_mode = EACH_MR_MODE};
    Process doomed(options), healthy(options);
    Node node(options);
    const Remote gone = doomed.memory(doomed.connect(node));
    const Remote alive = healthy.memory(healthy.connect(node));
    Buffer posted(small), from_healthy(small), from_anybody(small);
    node.receive(posted, 9, gone.peer);
    node.receive(from_healthy, 9, alive.peer);
    node.receive(from_anybody, 9);

    SECTION("it closed its endpoint") {
        doomed.run([](Child& child) { OK(child.node.ep.close()); });
    }
    SECTION("it exited") {
        doomed.start([](Child&) { exit(0); });
        CHECK(doomed.wait() == 0);
    }
    SECTION("it was killed") { doomed.kill(); }

    for (const Completion& entry : Outstanding(node, gone).results()) CHECK(says_gone(entry));
    CHECK(try_write(node, alive, large) == succeeded);
    CHECK(says_gone(try_write(node, gone, small)));
    CHECK(says_gone(node.result(&posted)));
    for (Buffer* waiting : {&from_healthy, &from_anybody}) {
        CHECK_FALSE(node.finished(waiting));
        OK(fi_cancel(node.ep.id(), waiting));
        CHECK(node.result(waiting).err == FI_ECANCELED);
    }
}

TEST_CASE("a peer that was gone before first contact is reported as gone", "[errors]") {
    Process peer;
    Node node;
    peer.kill();
    CHECK(says_gone(try_write(node, peer.memory(node.insert(peer.name())), small)));
}

TEST_CASE("operations that are waiting on a peer fail when it is killed", "[errors]") {
    const Setting timeout = timeout_of(3s);
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    peer.stop();
    Outstanding outstanding(node, remote);
    settle();
    peer.kill();
    const auto results = outstanding.results();
    // The write and the read may have needed nothing of a local peer.
    for (const Completion& entry : results) {
        if (!(over_shm() && has(entry.flags, FI_RMA) && entry.err == 0)) CHECK(says_gone(entry));
    }
}

TEST_CASE("a rendezvous fails when its other side is killed", "[errors]") {
    // Nothing is in flight here, so over UDP it takes a keep-alive to notice.
    const Setting timeout = timeout_of(2s);
    Process peer;
    Node node;
    const fi_addr_t to_peer = peer.connect(node);
    Buffer buffer(large);

    SECTION("the receiver") {
        const uint64_t before = peer.stat("unexpected_messages");
        node.send(buffer, to_peer);
        until([&] { return peer.stat("unexpected_messages") > before; });
        settle();
        peer.kill();
    }
    SECTION("the sender") {
        const uint64_t before = node.stat("unexpected_messages");
        peer.run([](Child& child) { child.node.send(child.message = pattern(large), child.parent); });
        until([&] { return node.stat("unexpected_messages") > before; });
        peer.kill();
        node.receive(buffer);
    }
    CHECK(says_gone(node.result(&buffer)));
}

TEST_CASE("a death is noticed even if a forked child keeps the descriptors", "[errors]") {
    const Setting timeout = timeout_of(short_timeout);
    int lifeline[2];
    REQUIRE(pipe(lifeline) == 0);
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    peer.run([reading = lifeline[0], writing = lifeline[1]](Child&) {
        if (fork() != 0) return;
        close(writing);
        char byte = 0;
        _exit(read(reading, &byte, 1) != 0);  // Returns once the test lets go of the pipe.
    });
    peer.kill();
    const Completion entry = try_atomic(node, remote);
    // The orphan holds the UDP port open, so there the death looks like silence. efasim's device does
    // not follow a fork.
    CHECK((over_shm() || over_efa() ? says_gone(entry) : entry == fell_silent));
    close(lifeline[0]);
    close(lifeline[1]);
}

TEST_CASE("a dead peer cannot clog the transmit queue", "[errors]") {
    Process peer;
    Node node;
    const fi_addr_t to_peer = peer.connect(node);
    peer.kill();
    const size_t count = 2 * node.info->tx_attr->size + 1;
    Buffer out(8);
    for (size_t i = 0; i < count; ++i) node.send(out, to_peer, 0, FI_DELIVERY_COMPLETE);
    size_t failed = 0;
    for (size_t i = 0; i < count; ++i) failed += node.next().err != 0;
    CHECK(failed == count);
}

TEST_CASE("a peer that falls silent times out, and a later send tries afresh", "[errors]") {
    const Setting timeout = timeout_of(short_timeout);
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    peer.stop();
    const auto start = Clock::now();
    for (const Completion& entry : Outstanding(node, remote).results()) {
        if (!(over_shm() && has(entry.flags, FI_RMA) && entry.err == 0)) CHECK(entry == fell_silent);
    }
    CHECK(Clock::now() - start >= short_timeout / 2);

    peer.resume();
    Buffer out = pattern(small);
    node.send(out, remote.peer, 9, FI_TRANSMIT_COMPLETE);
    CHECK(node.result(&out) == succeeded);
    CHECK(peer.run([](Child& child) {
        Buffer in(small);
        child.node.receive(in, 9);
        child.node.done(&in);
        return in == pattern(small);
    }));
}

TEST_CASE("a peer that never answers is unreachable, until it does", "[errors]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const Setting timeout = timeout_of(short_timeout);
    Node node;
    std::optional<SilentPort> port(std::in_place);
    const std::string service = port->service();
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    REQUIRE(fi_av_insertsvc(node.av, "127.0.0.1", service.c_str(), &address, 0, nullptr) == 1);
    const auto start = Clock::now();
    for (const Completion& entry : Outstanding(node, {address, 0, 0}).results()) {
        CHECK(entry == never_answered);
        CHECK(contains(entry.text, service));
    }
    CHECK(Clock::now() - start >= short_timeout / 2);

    port.reset();
    Node late({.host = "127.0.0.1", .service = service.c_str()});
    CHECK(works(node, address, late));
}

TEST_CASE("a peer that is busy for several timeouts is not dead", "[errors]") {
    const Setting timeout = timeout_of(short_timeout);
    Process known, stranger;
    Node node;
    const Remote remotes[] = {known.memory(known.connect(node)),
                              stranger.memory(node.insert(stranger.name()))};
    for (Process* peer : {&known, &stranger}) {
        peer->start([](Child& child) {
            std::this_thread::sleep_for(3 * short_timeout);
            Buffer first(small), second(large);
            child.node.receive(first, 1);
            child.node.receive(second, 2);
            child.node.done(&first);
            child.node.done(&second);
        });
    }
    settle();
    Outstanding with_known(node, remotes[0]), with_stranger(node, remotes[1]);
    for (const Completion& entry : with_known.results()) CHECK(entry == succeeded);
    for (const Completion& entry : with_stranger.results()) CHECK(entry == succeeded);
    known.finish();
    stranger.finish();
}

TEST_CASE("with a timeout of zero a stopped peer is waited for", "[errors]") {
    const Setting timeout = timeout_of(0ms);
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    peer.stop();
    uint64_t fetched = 0;
    node.fetch_add(fetched, remote);
    settle(300ms);
    CHECK_FALSE(node.finished(&fetched));
    peer.resume();
    CHECK(node.result(&fetched) == succeeded);
}

TEST_CASE("after a truncation the sender completes and later messages flow", "[errors]") {
    Process peer;
    Node node({.counted = FI_RECV});
    peer.connect(node);
    for (const size_t size : {small, large}) {
        Buffer cramped(10), roomy(size);
        node.receive(cramped);
        node.receive(roomy);
        peer.run([=](Child& child) {
            for (const uint64_t seed : {1, 2}) {
                Buffer out = pattern(size, seed);
                child.node.send(out, child.parent);
                child.node.done(&out);
            }
        });
        const Completion entry = node.result(&cramped);
        CHECK(entry == Outcome(FI_ETRUNC, 0));
        CHECK(entry.olen == size - 10);
        node.done(&roomy);
        CHECK(roomy == pattern(size, 2));
    }
    CHECK(fi_cntr_readerr(node.counter(FI_RECV)) == 2);
}
