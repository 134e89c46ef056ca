// What the device does by RDMA, and what goes in sends.
#include "launch.hpp"

namespace {

struct Generation {
    const char* name;
    bool reads;
    bool device_writes;

    bool writes() const { return device_writes && library_has_write(); }
};
const std::vector<Generation> generations{
    {"none", false, false}, {"read", true, false}, {"write", true, true}};

void write_and_read_back(Pair& pair, size_t size) {
    Buffer out = pattern(size), in(size), memory(size);
    const Region region(pair.b, memory);
    pair.a.write(out, region.at(pair.to_b));
    pair.a.done(&out);
    pair.a.read(in, region.at(pair.to_b));
    pair.a.done(&in);
    CHECK(memory == out);
    CHECK(in == out);
}

}  // namespace

TEST_CASE("RMA is the device's own where it has the operation, and sends otherwise", "[transfers]") {
    const Generation generation = GENERATE(from_range(generations));
    if (!in_launch({"--generation", generation.name, "--reorder", "5%"})) return;
    for (const size_t size : {size_t{1}, size_t{8}, size_t{129}, KiB, KiB + 1, medium, large}) {
        CAPTURE(size);
        Pair pair(device_rma);
        write_and_read_back(pair, size);
        CHECK(pair.a.stat("efa_rdma_reads") == generation.reads);
        // A small write's bytes must land in order.
        CHECK(pair.a.stat("efa_rdma_writes") == (generation.writes() && (size > KiB || size <= 8)));
    }
}

TEST_CASE("upstream's options say what the device does by itself", "[transfers]") {
    const Generation generation = GENERATE(from_range(generations));
    if (!in_launch({"--generation", generation.name})) return;
    const Node direct(device_rma), served_by_us;
    const auto is_true = [&](const Node& node, int option) {
        bool answer = false;
        size_t size = sizeof answer;
        OK(fi_getopt(node.ep.id(), FI_OPT_ENDPOINT, option, &answer, &size));
        return answer;
    };
    CHECK(is_true(direct, emulated_read) == !generation.reads);
    CHECK(is_true(direct, emulated_write) == !generation.writes());
    CHECK(is_true(direct, emulated_atomics));
    CHECK(is_true(served_by_us, emulated_write));
}

TEST_CASE("accesses behind a fence see an earlier send, and then go back to the device", "[transfers]") {
    if (!in_launch()) return;
    Pair pair({.caps = usual_caps | FI_FENCE, .mr_mode = basic_mr_mode, .progress = FI_PROGRESS_MANUAL});
    Buffer memory(2 * KiB), fenced(memory.size()), later(memory.size());
    const Region region(pair.b, memory);
    const Remote remote = region.at(pair.to_b);
    for (uint64_t round = 0; round < 20; ++round) {
        Buffer out = pattern(memory.size(), round);
        deliver(pair.a, pair.to_b, pair.b);
        pair.b.receive(memory);
        pair.b.polled = false;  // its thread takes over only after a while
        pair.a.send(out, pair.to_b);
        pair.a.read(fenced, remote, FI_FENCE);
        pair.a.read(later, remote);
        for (const Buffer* buffer : {&out, &fenced, &later}) pair.a.done(buffer);
        pair.b.polled = true;
        pair.b.done(&memory);
        REQUIRE(fenced == out);
        REQUIRE(later == out);
    }
    const uint64_t reads = pair.a.stat("efa_rdma_reads");
    pair.a.read(fenced, remote, FI_FENCE);
    pair.a.done(&fenced);
    CHECK(pair.a.stat("efa_rdma_reads") == reads + 1);
}

TEST_CASE("RMA that the target must see is not left to its device", "[transfers]") {
    if (!in_launch()) return;
    Pair pair({.caps = usual_caps | FI_RMA_EVENT,
               .mr_mode = basic_mr_mode,
               .counted = FI_REMOTE_READ | FI_REMOTE_WRITE});
    write_and_read_back(pair, medium);
    CHECK(pair.a.stat("efa_rdma_reads") + pair.a.stat("efa_rdma_writes") == 0);
    CHECK(fi_cntr_read(pair.b.counter(FI_REMOTE_WRITE)) == 1);
    until([&] { return fi_cntr_read(pair.b.counter(FI_REMOTE_READ)) == 1; });
}

TEST_CASE("a message of 1 MiB is read by the receiver's device, with any mr_mode, where there is a cache",
          "[transfers]") {
    const Generation generation = GENERATE(from_range(generations));
    if (!in_launch({"--generation", generation.name})) return;
    const auto [mr_mode, size, cache] = GENERATE(table<int, size_t, bool>(
        {{0, MiB, true}, {basic_mr_mode, large, true}, {0, MiB - 1, true}, {0, large, false}}));
    const Setting limit("FI_SRD_MR_CACHE_COUNT", cache ? "16" : "0");
    const bool is_read = generation.reads && size >= MiB && cache && can_cache();
    Pair pair({.mr_mode = mr_mode});
    Buffer out = pattern(size), in(size);
    pair.a.send(out, pair.to_b);
    pair.b.receive(in);
    pair.a.done(&out);
    pair.b.done(&in);
    CHECK(in == out);
    CHECK((pair.b.stat("efa_rdma_reads") > 0) == is_read);
    const size_t packets_to_carry_it = size / pair.a.info->nic->link_attr->mtu;
    CHECK((pair.a.stat("efa_packets_sent") < packets_to_carry_it) == is_read);
}

TEST_CASE("a message goes inline with 20 bytes and any tag, and with more if that is short", "[transfers]") {
    if (!in_launch()) return;
    Pair pair;
    deliver(pair.a, pair.to_b, pair.b);
    const auto [tag, most] = GENERATE(table<uint64_t, size_t>({{~0ULL, 20}, {1, 24}, {0, 28}}));
    for (const size_t size : {most, most + 1}) {
        const uint64_t before = pair.a.stat("efa_packets_inlined");
        Buffer out = pattern(size), in(size);
        for (int count = 0; count < 30; ++count) pair.a.send(out, pair.to_b, tag);
        for (int count = 0; count < 30; ++count) {
            pair.b.receive(in, tag);
            pair.b.done(&in);
            pair.a.done(&out);
        }
        CHECK(in == out);
        CHECK((pair.a.stat("efa_packets_inlined") - before >= 25) == (size == most));
    }
}

TEST_CASE("the class of low latency is a service level, where rdma-core has those", "[transfers]") {
    if (!in_launch({"--verbose"})) return;
    Pair pair;
    const CapturedStderr captured;
    const Info hints = hints_for();
    hints->tx_attr->tclass = FI_TC_LOW_LATENCY;
    CHECK(query(hints)->tx_attr->tclass == FI_TC_LOW_LATENCY);
    pair.a.open_endpoint();
    CHECK_FALSE(contains(captured.text(), "service level"));
    pair.a.info->tx_attr->tclass = FI_TC_LOW_LATENCY;
    std::swap(*pair.a.ep.out(), *pair.a.open_endpoint().out());
    CHECK(contains(captured.text(), "has service level 8") == (library_release() >= 55));
    CHECK(works(pair.a, pair.to_b, pair.b));
}

TEST_CASE("hosts of different generations use only what both have", "[transfers]") {
    const Generation generation = GENERATE(from_range(generations));
    if (!in_launch({"--generation", generation.name})) return;
    Process peer = other_host(device_rma);
    Node node(device_rma);
    const Remote remote = peer.memory(peer.connect(node));
    Buffer memory(large);
    const Region region(node, memory);
    peer.run([to = region.at(0)](Child& child) {
        Buffer out = pattern(large);
        child.node.write(out, {child.parent, to.addr, to.key});
        child.node.done(&out);
    });
    CHECK(memory == pattern(large));
    CHECK(peer.stat("efa_rdma_writes") == generation.writes());
    node.write(memory, remote);
    node.done(&memory);
    CHECK(peer.holds(large, 1));
}

TEST_CASE("CQ data of 32 bits is a write's immediate, unless the target is strict", "[transfers]") {
    if (!library_has_write()) SKIP_BECAUSE("this rdma-core has no RDMA write");
    if (!in_launch()) return;
    const uint64_t data = GENERATE(as<uint64_t>(), 0, 0x89ABCDEF, 0x189ABCDEF);
    const bool strict = GENERATE(false, true);
    CAPTURE(data, strict);
    const Setting setting("FI_SRD_STRICT_AH", strict ? "1" : "0");
    Pair pair(device_rma);
    Buffer out = pattern(medium), memory(medium);
    const Region region(pair.b, memory);
    const Remote to = region.at(pair.to_b);
    POST(fi_writedata(pair.a.ep, out.data(), medium, nullptr, data, to.peer, to.addr, to.key, &out));
    const Completion entry = pair.b.done(nullptr);
    CHECK(memory == out);
    CHECK(entry.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA));
    CHECK(entry.data == data);
    CHECK(entry.len == medium);
    CHECK(entry.source == pair.to_a);
    pair.a.done(&out);
    CHECK(pair.a.stat("efa_rdma_writes") == (data <= UINT32_MAX && !strict));
}

TEST_CASE("a datagram is one packet, with no greeting before it", "[transfers]") {
    if (!in_launch()) return;
    Pair pair({.caps = FI_MSG | FI_SOURCE, .type = FI_EP_DGRAM, .order = 0});
    Buffer out = pattern(GENERATE_REF(size_t{1}, pair.a.info->ep_attr->max_msg_size)), in(out.size());
    POST(fi_recv(pair.b.ep, in.data(), in.size(), nullptr, FI_ADDR_UNSPEC, &in));
    POST(fi_send(pair.a.ep, out.data(), out.size(), nullptr, pair.to_b, &out));
    pair.a.done(&out);
    CHECK(pair.b.done(&in).source == pair.to_a);
    CHECK(in == out);
    CHECK(pair.a.stat("efa_packets_sent") == 1);
    CHECK(pair.b.stat("efa_packets_received") == 1);
    CHECK(pair.b.stat("efa_packets_sent") == 0);
}

TEST_CASE("processes share memory within a launch, and never between two", "[transfers]") {
    if (!in_launch()) return;
    const Setting shm("FI_SRD_SHM", "1");
    Process near, far = other_host();
    Node node;
    near.connect(node);
    far.connect(node);
    CHECK(near.stat("shm_packets_received") > 0);
    CHECK(near.stat("efa_packets_received") == 0);
    CHECK(far.stat("shm_packets_received") == 0);
    CHECK(far.stat("efa_packets_received") > 0);
}
