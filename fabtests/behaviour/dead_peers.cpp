// Peers that end while nothing is being sent to them.
#include "faults.hpp"

TEST_CASE("a directed receive fails once its peer has gone and all that it sent is matched",
          "[dead peers][long]") {
    const bool killed = GENERATE(false, true);
    const Setting timeout("FI_SRD_TIMEOUT_MS", "1000");
    Process peer;
    Node node;
    const fi_addr_t address = peer.connect(node);
    Buffer before(small), sent(small), after(small);
    node.receive(before, 1, address);
    peer.run([](Child& child) {
        child.node.send(child.message = pattern(small), child.parent, 2);
        child.node.done(&child.message);
    });
    if (killed)
        peer.kill();
    else
        peer.run([](Child& child) { OK(child.node.ep.close()); });

    const Completion failure = node.result(&before);
    CHECK(peer_left(failure));
    CHECK((has(failure.flags, FI_TAGGED | FI_RECV) && failure.len == 0 && before.untouched()));
    CHECK(contains(failure.text, node.host()));
    node.receive(sent, 2, address);
    CHECK(node.result(&sent) == succeeded);
    CHECK(sent == pattern(small));
    node.receive(after, 2, address);
    CHECK(peer_left(node.result(&after)));
}

TEST_CASE("a rank that sleeps in a directed receive hears of a peer that it never met",
          "[dead peers][long]") {
    const Setting timeout("FI_SRD_TIMEOUT_MS", "500");
    const bool killed = GENERATE(false, true);
    Process peer;
    Node node({.wait = FI_WAIT_UNSPEC, .polled = false});
    killed ? peer.kill() : peer.stop();
    Buffer in(small);
    node.receive(in, 1, node.insert(peer.name()));
    fi_cq_err_entry entry{};
    CHECK(fi_cq_sread(node.cq, &entry, 1, nullptr, patience_ms) == -FI_EAVAIL);
    REQUIRE(fi_cq_readerr(node.cq, &entry, 0) == 1);
    CHECK(entry.op_context == &in);
    CHECK(entry.prov_errno == (killed ? FI_SRD_STATUS_NO_DESTINATION : FI_SRD_STATUS_UNREACHABLE));
}

TEST_CASE("a directed receive outwaits a peer that only computes", "[dead peers][long]") {
    const Setting timeout("FI_SRD_TIMEOUT_MS", "500");
    Process peer;
    Node node;
    Buffer in(small);
    peer.learn(node);
    node.receive(in, 0, node.insert(peer.name()));
    peer.run([](Child& child) {
        usleep(1'200'000);
        child.node.send(child.message = pattern(small), child.parent);
    });
    CHECK(node.result(&in) == succeeded);
}

TEST_CASE("a directed multi-receive buffer comes back when its peer has gone", "[dead peers][long]") {
    Process peer;
    Node node({.caps = usual_caps | FI_MULTI_RECV});
    Buffer in(KiB);
    const iovec part = in.whole();
    const fi_msg message{&part, nullptr, 1, peer.connect(node), &in, 0};
    OK(fi_recvmsg(node.ep, &message, FI_MULTI_RECV | FI_COMPLETION));
    peer.run([](Child& child) { OK(child.node.ep.close()); });
    const Completion failure = node.result(&in);
    CHECK(peer_left(failure));
    CHECK(has(failure.flags, FI_MULTI_RECV));
}

TEST_CASE("a server forgets the clients that have died, and keeps those that live", "[dead peers][long]") {
    const bool once_inserted = GENERATE(false, true);
    const Setting timeout("FI_SRD_TIMEOUT_MS", "500");
    Process doomed, healthy;
    Node server;
    for (Process* client : {&doomed, &healthy}) {
        client->learn(server);
        client->run([](Child& child) {
            child.node.send(child.message = pattern(small), child.parent);
            child.node.done(&child.message);
        });
        Buffer in(small);
        server.receive(in);
        server.done(&in);
    }
    fi_addr_t address = once_inserted ? server.insert(doomed.name()) : FI_ADDR_NOTAVAIL;
    doomed.kill();
    if (once_inserted) OK(fi_av_remove(server.av, &address, 1, 0));
    server.polled = false;
    void* table = nullptr;
    OK(fi_open_ops(server.ep.id(), FI_SRD_STATS_OPS, 0, &table, nullptr));
    const auto count_peers = [&] {
        return static_cast<fi_srd_ops_stats*>(table)->read_peers(server.ep, nullptr, 0, sizeof(fi_srd_peer));
    };
    until([&] { return count_peers() < 2; });
    settle(100ms);
    CHECK(count_peers() == 1);
}
