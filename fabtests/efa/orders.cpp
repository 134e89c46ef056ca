// In what order a write's bytes land, and upstream's options for aligned blocks of 128 bytes.
#include <cstring>

#include "launch.hpp"

namespace {

const Outcome device_cannot{FI_EINVAL, FI_SRD_STATUS_UNSUPPORTED_OP};

int set_order(fid_ep* endpoint, EfaOption option, bool wanted) {
    return fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, option, &wanted, sizeof wanted);
}

Handle<fid_ep> open_unbound(Node& node) {
    Handle<fid_ep> endpoint;
    OK(fi_endpoint(node.domain, node.info.get(), endpoint.out(), nullptr));
    return endpoint;
}

// Its endpoint has asked for ordered blocks.
struct OrderedNode : Node {
    explicit OrderedNode(const Options& options = device_rma) : Node(options) {
        std::swap(*ep.out(), *open_unbound(*this).out());
        OK(set_order(ep, writes_in_order, true));
        OK(fi_ep_bind(ep, av.id(), 0));
        OK(fi_ep_bind(ep, cq.id(), FI_TRANSMIT | FI_RECV));
        OK(fi_enable(ep));
    }
};

// A region whose `start` is a block's.
struct Blocks {
    Blocks(Node& owner, fi_addr_t address) : region(owner, memory), start(region.at(address) + skipped) {}

    // Says whether the device did it.
    bool take_write(Node& from, size_t offset, size_t size) {
        const uint64_t before = from.stat("efa_rdma_writes");
        CHECK(try_write(from, start + offset, size, ++seed) == succeeded);
        CHECK(std::memcmp(memory.data() + skipped + offset, pattern(size, seed).data(), size) == 0);
        return from.stat("efa_rdma_writes") > before;
    }

    Buffer memory = Buffer(4 * KiB);
    size_t skipped = -reinterpret_cast<uintptr_t>(memory.data()) % 128;
    Region region;
    Remote start;
    uint64_t seed = 0;
};

#define NEEDS_RDMA_WRITE \
    if (!library_has_write()) SKIP_BECAUSE("this rdma-core has no RDMA write")

}  // namespace

TEST_CASE("a small write is RDMA within what the target's device lands in order", "[orders]") {
    NEEDS_RDMA_WRITE;
    const bool orders = GENERATE(true, false);
    if (!in_launch(orders ? Words{} : Words{"--without", "ordered-blocks"})) return;
    Pair pair(device_rma);
    Blocks blocks(pair.b, pair.to_b);
    CHECK(blocks.take_write(pair.a, 8, 8));
    CHECK(blocks.take_write(pair.a, 1, 8) == orders);
    CHECK(blocks.take_write(pair.a, 0, 128) == orders);
    CHECK_FALSE(blocks.take_write(pair.a, 1, 128));
    CHECK_FALSE(blocks.take_write(pair.a, 127, 2));
    CHECK_FALSE(blocks.take_write(pair.a, 0, KiB));
}

TEST_CASE("ordered blocks are accepted for the writes of a device that has them, and never for sends",
          "[orders]") {
    const Words launch = GENERATE(Words{"--generation", "none"}, Words{"--generation", "read"},
                                  Words{"--without", "ordered-blocks"}, Words{});
    if (!in_launch(launch)) return;
    Node direct(device_rma), served_by_us;
    const Handle<fid_ep> endpoint = open_unbound(direct);
    const bool has_them = launch.empty() && library_has_write();
    CHECK(set_order(endpoint, writes_in_order, true) == (has_them ? 0 : -FI_EOPNOTSUPP));
    CHECK(set_order(direct.ep, writes_in_order, true) == (has_them ? -FI_EOPBADSTATE : -FI_EOPNOTSUPP));
    CHECK(set_order(open_unbound(served_by_us), writes_in_order, true) == -FI_EOPNOTSUPP);
    CHECK(set_order(endpoint, sends_in_order, true) == -FI_EOPNOTSUPP);
    for (const EfaOption option : {sends_in_order, writes_in_order})
        CHECK(set_order(endpoint, option, false) == 0);
}

TEST_CASE("with ordered blocks a write is the device's, even on one host, or else it fails",
          "[orders][bad input]") {
    NEEDS_RDMA_WRITE;
    if (!in_launch()) return;
    const Setting shm("FI_SRD_SHM", "1");
    OrderedNode node;
    Node target(device_rma), served_by_us;
    Process unordered = other_host(device_rma, {"--without", "ordered-blocks"});
    target.insert(node);
    Blocks blocks(target, node.insert(target));
    for (const size_t size : {size_t{2}, size_t{512}, 2 * KiB}) CHECK(blocks.take_write(node, 127, size));
    CHECK(try_write(node, blocks.start, 0) == succeeded);

    const Buffer before = blocks.memory;
    Buffer out = pattern(512, 99);
    const Remote to = blocks.start;
    POST(fi_writedata(node.ep, out.data(), out.size(), nullptr, 1ULL << 32, to.peer, to.addr, to.key, &out));
    CHECK(node.result(&out) == device_cannot);
    CHECK(blocks.memory == before);
    CHECK(try_write(node, Blocks(served_by_us, node.insert(served_by_us)).start, 512) == device_cannot);
    CHECK(try_write(node, unordered.memory(unordered.connect(node)), 512) == device_cannot);
    CHECK(blocks.take_write(node, 0, 512));
}

TEST_CASE("with ordered blocks a write still follows a fence, and passes a throttle", "[orders]") {
    NEEDS_RDMA_WRITE;
    if (!in_launch()) return;
    const Setting little("FI_SRD_UNEXPECTED_BYTES", "65536");
    const Options options{
        .caps = usual_caps | FI_FENCE, .mr_mode = basic_mr_mode, .progress = FI_PROGRESS_MANUAL};
    OrderedNode node(options);
    Node target(options);
    target.insert(node);
    Buffer memory(512), sent = pattern(512, 1), written = pattern(512, 2);
    const Region region(target, memory);
    const Remote to = region.at(node.insert(target));
    for (int round = 0; round < 10; ++round) {
        deliver(node, to.peer, target);
        target.receive(memory);
        target.polled = false;  // its thread takes over only after a while
        node.send(sent, to.peer);
        node.write(written, to, FI_FENCE);
        for (const Buffer* buffer : {&sent, &written}) node.done(buffer);
        target.polled = true;
        target.done(&memory);
        REQUIRE(memory == written);
    }

    Buffer unexpected(60 * KiB);
    for (int count = 0; count < 2; ++count) node.send(unexpected, to.peer, 7);
    until([&] { return target.stat("peers_throttled") > 0; });
    deliver(target, 0, node);
    POST(fi_writedata(node.ep, sent.data(), sent.size(), nullptr, 5, to.peer, to.addr, to.key, &sent));
    node.done(&sent);
    CHECK(target.done(nullptr).data == 5);
    CHECK(memory == sent);
    CHECK(node.stat("efa_rdma_writes") == 11);
}
