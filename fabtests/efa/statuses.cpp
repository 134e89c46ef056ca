// A device's completion statuses, from the emulated CQ through libefa to an fi_cq_err_entry.
#include <thread>

#include "harness/accelerator.hpp"
#include "launch.hpp"

namespace {

constexpr size_t size = 64 * KiB;

// These also check that the entry identifies the operation, and that the device gave the verdict: the
// protocol sent no packet.
Completion try_read(Node& node, Remote from) {
    const uint64_t packets = node.stat("efa_packets_sent");
    Buffer in(size);
    node.read(in, from);
    Completion entry = node.result(&in);
    CHECK(entry.flags == (FI_RMA | FI_READ));
    CHECK(node.stat("efa_packets_sent") == packets);
    if (entry.err) {
        CHECK(entry.len == size);
        CHECK(in.untouched());
    }
    return entry;
}

Completion try_write(Node& node, Remote to) {
    const uint64_t packets = node.stat("efa_packets_sent");
    Buffer out = pattern(size);
    node.write(out, to);
    Completion entry = node.result(&out);
    CHECK(entry.flags == (FI_RMA | FI_WRITE));
    CHECK((node.stat("efa_packets_sent") == packets) == library_has_write());
    return entry;
}

std::atomic<bool> stalled, released;

// Holds up the provider that calls it, while that provider's device goes on receiving.
ssize_t stall(fi_hmem_iface, uint64_t, const iovec*, size_t, uint64_t, const void*, size_t length) {
    stalled = true;
    const auto deadline = Clock::now() + patience;
    while (!released && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
    return static_cast<ssize_t>(length);
}

ssize_t never_called(void*, size_t, fi_hmem_iface, uint64_t, const iovec*, size_t, uint64_t) {
    return -FI_EIO;
}

}  // namespace

TEST_CASE("each status becomes its error, and fails that request alone", "[statuses]") {
    const auto [status, err] = GENERATE(table<int, int>({
        {FI_SRD_STATUS_FLUSHED, FI_ECANCELED},
        {FI_SRD_STATUS_INTERNAL_ERROR, FI_EINVAL},
        {FI_SRD_STATUS_UNSUPPORTED_OP, FI_EINVAL},
        {FI_SRD_STATUS_INVALID_AH, FI_EINVAL},
        {FI_SRD_STATUS_LOCAL_ACCESS, FI_EINVAL},
        {FI_SRD_STATUS_LOCAL_LENGTH, FI_EMSGSIZE},
        {FI_SRD_STATUS_REMOTE_ACCESS, FI_EINVAL},
        {FI_SRD_STATUS_REMOTE_ABORT, FI_ECONNABORTED},
        {FI_SRD_STATUS_NO_DESTINATION, FI_ENOTCONN},
        {FI_SRD_STATUS_RECEIVER_NOT_READY, FI_ENORX},
        {FI_SRD_STATUS_REMOTE_LENGTH, FI_EMSGSIZE},
        {FI_SRD_STATUS_BAD_RESPONSE, FI_EREMOTEIO},
        {FI_SRD_STATUS_UNRESPONSIVE, FI_ECONNABORTED},
        {FI_SRD_STATUS_UNKNOWN_PEER, FI_ENOTCONN},
        {FI_SRD_STATUS_UNREACHABLE, FI_EHOSTUNREACH},
        {FI_SRD_STATUS_FEATURE_MISMATCH, FI_EINVAL},
        {99, FI_EOTHER},
    }));
    if (!in_launch({"--force-status", std::to_string(status) + "@2:rdma"})) return;
    Pair pair({.mr_mode = basic_mr_mode, .counted = FI_READ});
    Buffer memory = pattern(size);
    const Region region(pair.b, memory);
    const Remote remote = region.at(pair.to_b);

    CHECK(try_read(pair.a, remote) == succeeded);
    const Completion entry = try_read(pair.a, remote);
    CHECK(entry == Outcome(err, status));
    CHECK(contains(entry.text, "status " + std::to_string(status) + ","));
    CHECK(contains(entry.text, pair.b.host()));
    CHECK(try_read(pair.a, remote) == succeeded);
    CHECK(pair.a.stat("efa_rdma_reads") == 2);
    CHECK(fi_cntr_readerr(pair.a.counter(FI_READ)) == 1);
}

TEST_CASE("the target's device refuses a bad key or address with status 7", "[statuses]") {
    if (!in_launch()) return;
    Process peer = other_host(device_rma);
    Node node(device_rma);
    const Remote start = peer.memory(peer.connect(node));
    const uint64_t key_of_closed_region =
        peer.run([](Child& child) { return Region(child.node, child.memory).at(0).key; });
    for (const Remote bad : {Remote{start.peer, start.addr, key_of_closed_region}, start + -1,
                             start + (Child::memory_size - size + 1)}) {
        CHECK(try_read(node, bad) == access_refused);
        CHECK(try_write(node, bad) == access_refused);
    }
    CHECK(peer.untouched());
    CHECK(try_write(node, start) == succeeded);
    CHECK(node.stat("efa_rdma_writes") == library_has_write());
}

TEST_CASE("a closed region's key does not open its successor, which the device gives the same",
          "[statuses]") {
    if (!in_launch()) return;
    Pair pair(device_rma);
    deliver(pair.a, pair.to_b, pair.b);
    Buffer memory(size);
    const Remote stale = Region(pair.b, memory).at(pair.to_b);
    const Region successor(pair.b, memory);
    const Remote fresh = successor.at(pair.to_b);
    REQUIRE(static_cast<uint32_t>(fresh.key) == static_cast<uint32_t>(stale.key));

    CHECK(try_read(pair.a, stale) == access_refused);
    CHECK(try_write(pair.a, stale) == access_refused);
    uint64_t fetched = 0;
    pair.a.fetch_add(fetched, stale);  // which the protocol serves
    CHECK(pair.a.result(&fetched) == access_refused);
    CHECK(memory.untouched());
    CHECK(try_write(pair.a, fresh) == succeeded);
    CHECK(try_read(pair.a, fresh) == succeeded);
    CHECK(memory == pattern(size));
}

TEST_CASE("a strict host's device refuses RDMA with status 14 until it inserts the initiator", "[statuses]") {
    if (!in_launch()) return;
    std::optional<Setting> strict(std::in_place, "FI_SRD_STRICT_AH", "1");
    Process peer = other_host(device_rma);
    strict.reset();
    Node node(device_rma);
    const Remote remote = peer.memory(node.insert(peer.name()));
    Buffer hello(small);
    node.send(hello, remote.peer, 0, FI_TRANSMIT_COMPLETE);
    node.done(&hello);

    const auto check_both = [&](const Outcome& wanted) {
        CHECK(try_read(node, remote) == wanted);
        CHECK(try_write(node, remote) == wanted);
    };
    check_both(unknown_to_target);
    CHECK(contains(try_read(node, remote).text, "fi_av_insert"));
    CHECK(peer.untouched());

    peer.learn(node);
    check_both(succeeded);
    CHECK(peer.holds(size, 1));
    CHECK(node.stat("efa_rdma_reads") == 1);
    CHECK(node.stat("efa_rdma_writes") == library_has_write());

    peer.run([](Child& child) { OK(fi_av_remove(child.node.av, &child.parent, 1, 0)); });
    check_both(unknown_to_target);
}

TEST_CASE("a rendezvous whose read fails is finished with sends", "[statuses]") {
    if (!can_cache()) SKIP_BECAUSE("without the registration cache, no message is read");
    if (!in_launch({"--force-status", "3@1:rdma"})) return;
    Pair pair;
    for (const uint64_t reads : {0, 1}) {
        Buffer out = pattern(large, reads), in(large);
        pair.b.receive(in);
        pair.a.send(out, pair.to_b);
        pair.a.done(&out);
        pair.b.done(&in);
        CHECK(in == out);
        CHECK(pair.b.stat("efa_rdma_reads") == reads);
    }
}

TEST_CASE("a packet that meets a receiver that is not ready is sent again, in its place", "[statuses]") {
    if (!in_launch({"--force-status", "10@5"})) return;
    Pair pair;
    constexpr size_t count = 20;
    std::deque<Buffer> out;
    for (size_t i = 0; i < count; ++i) pair.a.send(out.emplace_back(pattern(medium, i)), pair.to_b);
    for (Buffer& sent : out) {
        Buffer in(medium);
        pair.b.receive(in);
        pair.b.done(&in);
        pair.a.done(&sent);
        CHECK(in == sent);
    }
    CHECK(pair.a.stat("efa_not_ready") == 1);
    CHECK(pair.a.stat("errors") == 0);
}

TEST_CASE("senders back off while a receiver has run out of buffers, and lose nothing", "[statuses]") {
    if (!in_launch()) return;
    constexpr size_t each = 40;
    Node receiver(with_hmem());
    std::deque<Node> senders(12);
    for (Node& sender : senders) deliver(sender, sender.insert(receiver), receiver);

    fi_hmem_override_ops copies{sizeof copies, never_called, stall};
    OK(fi_set_ops(receiver.domain.id(), FI_SET_OPS_HMEM_OVERRIDE, 0, &copies, nullptr));
    Buffer trap(small);
    const iovec memory = trap.whole();
    const fi_mr_attr attr = region_attributes(memory, FI_HMEM_CUDA, 1);
    Handle<fid_mr> mr;
    OK(fi_mr_regattr(receiver.domain, &attr, 0, mr.out()));
    POST(fi_recv(receiver.ep, trap.data(), small, fi_mr_desc(mr), FI_ADDR_UNSPEC, &trap));
    receiver.polled = false;
    POST(fi_inject(senders[0].ep, trap.data(), small, 0));
    until([] { return stalled.load(); });

    std::deque<Buffer> out;
    for (size_t i = 0; i < senders.size() * each; ++i)
        senders[i / each].send(out.emplace_back(pattern(small, i)), 0, i / each);
    until([&] {
        return std::any_of(senders.begin(), senders.end(),
                           [](Node& node) { return node.stat("efa_not_ready") > 1; });
    });
    released = true;
    receiver.polled = true;
    for (size_t i = 0; i < out.size(); ++i) {
        Buffer in(small);
        receiver.receive(in, i / each);
        receiver.done(&in);
        senders[i / each].done(&out[i]);
        REQUIRE(in == out[i]);
    }
}
