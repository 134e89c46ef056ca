// Long messages that are read through their own region's registration, which outlasts them.
#include "harness/memory.hpp"
#include "launch.hpp"

TEST_CASE("a message of over 64 KiB with a descriptor is read by RDMA, with no cache", "[windows]") {
    if (!in_launch()) return;
    const Setting no_cache("FI_SRD_MR_CACHE_COUNT", "0");
    for (const size_t size : {64 * KiB, 64 * KiB + 1, large}) {
        CAPTURE(size);
        HmemPair pair(Kind::host, device_rma);
        Memory source(pair.a, Kind::host, pattern(size)), sink(pair.b, Kind::host, Buffer(size));
        start(Transfer::send, pair, source, sink);
        pair.a.done(&source);
        pair.b.done(&sink);
        CHECK(sink.contents() == pattern(size));
        CHECK(pair.b.stat("efa_rdma_reads") == (size > 64 * KiB));
    }
}

TEST_CASE("a message whose region has closed is not received", "[windows][bad input]") {
    if (!in_launch()) return;
    HmemPair pair(Kind::host, device_rma);
    Memory source(pair.a, GENERATE(Kind::host, Kind::cuda), pattern(large));
    POST(fi_send(pair.a.ep, source.data(), large, source.desc, pair.to_b, &source));
    until([&] { return pair.b.stat("unexpected_messages") == 1; });
    OK(source.mr.close());
    CHECK(pair.a.result(&source).prov_errno == FI_SRD_STATUS_LOCAL_ACCESS);

    Memory successor(pair.a, Kind::host, pattern(large, 2)), sink(pair.b, Kind::host, Buffer(large));
    POST(fi_recv(pair.b.ep, sink.data(), large, sink.desc, FI_ADDR_UNSPEC, &sink));
    CHECK(pair.b.result(&sink).err != 0);
    CHECK(sink.contents().untouched());
}

TEST_CASE("a message whose sender has given it up is not received, although it can be read", "[windows]") {
    if (!in_launch({"--timeout-ms", "200"})) return;
    constexpr size_t size = 65 * KiB;
    const Setting timeout("FI_SRD_TIMEOUT_MS", "400");
    Process receiver(with_hmem(device_rma));
    Node node(with_hmem(device_rma));
    const fi_addr_t peer = receiver.connect(node);
    Memory source(node, Kind::host, pattern(size));
    const uint64_t held = receiver.stat("unexpected_messages");
    POST(fi_send(node.ep, source.data(), size, source.desc, peer, &source));
    until([&] { return receiver.stat("unexpected_messages") > held; });
    receiver.stop();
    REQUIRE(node.result(&source).err != 0);
    source.fill(pattern(size, 2));

    receiver.start([](Child& child) {
        POST(fi_recv(child.node.ep, child.memory.data(), size, fi_mr_desc(child.region.mr), FI_ADDR_UNSPEC,
                     &child));
        return child.node.result(&child).err;
    });
    receiver.resume();
    CHECK(receiver.finish() != 0);
}
