// What a region's descriptor saves, and what happens where it cannot.
#include <sys/mman.h>

#include <cstring>

#include "harness/accelerator.hpp"
#include "launch.hpp"

namespace {

// Anonymous pages, and a region of them with local access alone.
struct LocalPages {
    LocalPages(Node& node, const Buffer& contents, int protection = PROT_READ | PROT_WRITE)
        : size(contents.size()) {
        map(contents, 0);
        REQUIRE(mprotect(start, size, protection) == 0);
        static uint64_t keys = 0x10ca1000;
        OK(fi_mr_reg(node.domain, start, size, FI_SEND | FI_WRITE, 0, ++keys, 0, mr.out(), nullptr));
    }
    LocalPages(const LocalPages&) = delete;
    ~LocalPages() { munmap(start, size); }

    void map(const Buffer& contents, int flags) {
        start = mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
        REQUIRE(start != MAP_FAILED);
        std::memcpy(start, contents.data(), size);
    }

    void* start = nullptr;
    size_t size;
    Handle<fid_mr> mr;
};

// Says whether the device read the payload from where it lay.
bool send_is_gathered(Pair& pair, LocalPages& pages, const Buffer& expected) {
    const uint64_t before = pair.a.stat("efa_packets_gathered");
    Buffer in(pages.size);
    pair.b.receive(in);
    POST(fi_tsend(pair.a.ep, pages.start, pages.size, fi_mr_desc(pages.mr), pair.to_b, 0, &pages));
    pair.a.done(&pages);
    pair.b.done(&in);
    CHECK(in == expected);
    return pair.a.stat("efa_packets_gathered") > before;
}

}  // namespace

TEST_CASE("a registered payload is gathered, unless it is small", "[descriptors]") {
    if (!in_launch({"--generation", "none", "--reorder", "5%"})) return;
    for (const size_t size : {size_t{16}, size_t{17}, KiB, 4 * KiB, medium, large}) {
        CAPTURE(size);
        Pair pair(with_hmem(device_rma));
        LocalPages pages(pair.a, pattern(size));
        CHECK(send_is_gathered(pair, pages, pattern(size)) == (size > 16));
    }
}

TEST_CASE("a region is gathered from under the strict rule too", "[descriptors]") {
    if (!in_launch()) return;
    const Setting strict("FI_SRD_STRICT_AH", GENERATE("0", "1"));
    Pair pair(with_hmem(device_rma));
    Buffer out = pattern(medium), in(medium);
    const Region source(pair.a, out), sink(pair.b, in);
    pair.b.receive(in);
    POST(fi_tsend(pair.a.ep, out.data(), medium, fi_mr_desc(source.mr), pair.to_b, 0, &out));
    pair.a.done(&out);
    pair.b.done(&in);
    CHECK(in == out);
    CHECK(pair.a.stat("efa_packets_gathered") > 0);

    std::reverse(out.begin(), out.end());
    const Remote from = source.at(pair.to_a);
    POST(fi_read(pair.b.ep, in.data(), medium, fi_mr_desc(sink.mr), from.peer, from.addr, from.key, &in));
    pair.b.done(&in);
    CHECK(in == out);
    CHECK(pair.b.stat("efa_rdma_reads") == 1);
}

TEST_CASE("pages may change under a region, without FI_MR_ALLOCATED or with a refresh", "[descriptors]") {
    if (!in_launch()) return;
    const int mr_mode = EACH_MR_MODE;
    Pair pair(with_hmem({.mr_mode = mr_mode}));
    LocalPages pages(pair.a, pattern(medium));
    pages.map(pattern(medium, 2), MAP_FIXED);
    const iovec all{pages.start, pages.size};
    if (mr_mode != 0) OK(fi_mr_refresh(pages.mr, &all, 1, 0));
    CHECK(send_is_gathered(pair, pages, pattern(medium, 2)) == (mr_mode != 0));
}

TEST_CASE("a local region that the device refuses still opens, and is copied", "[descriptors][bad input]") {
    if (!in_launch({"--max-mr", "8"})) return;
    Pair pair(with_hmem(device_rma));
    const Buffer contents = pattern(medium);
    LocalPages read_only(pair.a, contents, PROT_READ);
    CHECK_FALSE(send_is_gathered(pair, read_only, contents));

    std::deque<LocalPages> regions;
    while (regions.size() < 10) regions.emplace_back(pair.a, contents);
    CHECK(send_is_gathered(pair, regions.front(), contents));
    CHECK_FALSE(send_is_gathered(pair, regions.back(), contents));
    regions.pop_front();
    CHECK(send_is_gathered(pair, regions.emplace_back(pair.a, contents), contents));
}

TEST_CASE("a gathered payload can be unmapped as soon as its send completes", "[descriptors]") {
    if (!in_launch({"--reorder", "20%", "--loss", "2%"})) return;
    Pair pair(with_hmem(device_rma));
    std::deque<Buffer> received;
    for (uint64_t seed = 0; seed < 20; ++seed) {
        LocalPages pages(pair.a, pattern(medium, seed));
        pair.b.receive(received.emplace_back(medium));
        const iovec part{pages.start, pages.size};
        void* descriptor = fi_mr_desc(pages.mr);
        const fi_msg_tagged message{&part, &descriptor, 1, pair.to_b, 0, 0, &pages};
        POST(fi_tsendmsg(pair.a.ep, &message, FI_COMPLETION | (seed % 2 ? FI_INJECT_COMPLETE : 0)));
        pair.a.done(&pages);
    }
    for (uint64_t seed = 0; seed < received.size(); ++seed) {
        pair.b.done(&received[seed]);
        CHECK(received[seed] == pattern(medium, seed));
    }
    CHECK(pair.a.stat("efa_packets_gathered") > 0);
}
