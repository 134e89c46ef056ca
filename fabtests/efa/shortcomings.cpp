// Devices and kernels that lack something, or that fail.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cstring>

#include "launch.hpp"

namespace {

// Of a file, or else private ones that nothing else lies in.
struct OwnPages {
    explicit OwnPages(int file = -1)
        : start(mmap(nullptr, large, PROT_READ | PROT_WRITE,
                     file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0)) {
        REQUIRE(start != MAP_FAILED);
    }
    OwnPages(const OwnPages&) = delete;
    ~OwnPages() { munmap(start, large); }

    void* start;
};

// `pages` are pair.b's, and lie in `region`.
void check_each_way_in_and_out(Pair& pair, const OwnPages& pages, const Region& region) {
    void* const descriptor = fi_mr_desc(region.mr);
    CHECK(try_write(pair.a, region.at(pair.to_b), large, 1) == succeeded);
    CHECK(Buffer(pages.start, large) == pattern(large, 1));

    Buffer out = pattern(large, 2), in(large);
    POST(fi_trecv(pair.b.ep, pages.start, large, descriptor, FI_ADDR_UNSPEC, 0, 0, pages.start));
    pair.a.send(out, pair.to_b);
    pair.a.done(&out);
    pair.b.done(pages.start);
    CHECK(Buffer(pages.start, large) == out);

    std::memcpy(pages.start, pattern(large, 3).data(), large);
    pair.a.read(in, region.at(pair.to_b));
    pair.a.done(&in);
    CHECK(in == pattern(large, 3));

    std::memcpy(pages.start, pattern(large, 4).data(), large);
    pair.a.receive(in);
    POST(fi_tsend(pair.b.ep, pages.start, large, descriptor, pair.to_a, 0, pages.start));
    pair.b.done(pages.start);
    pair.a.done(&in);
    CHECK(in == pattern(large, 4));
}

Options with_descriptors() { return {.caps = usual_caps | FI_HMEM, .mr_mode = basic_mr_mode | FI_MR_HMEM}; }

}  // namespace

TEST_CASE("a device without interrupts serves sleepers, and programs that do not poll", "[shortcomings]") {
    if (!in_launch({"--without", "cq-events,source-gid,rnr-retry"})) return;
    Pair pair({.wait = FI_WAIT_FD, .polled = false});
    for (const size_t size : {small, large}) {
        Buffer out = pattern(size), in(size);
        pair.b.receive(in);
        settle(50ms);
        pair.a.send(out, pair.to_b);
        for (const Node* node : {&pair.b, &pair.a}) {
            fi_cq_tagged_entry entry;
            CHECK(fi_cq_sread(node->cq, &entry, 1, nullptr, patience_ms) == 1);
        }
        CHECK(in == out);
    }
}

TEST_CASE("a fork corrupts no transfer, on a kernel that does not copy pinned pages", "[shortcomings]") {
    const bool withheld = GENERATE(false, true);
    // The seed gives each a process of its own, since rdma-core reads its variable once.
    if (!in_launch({"--without", "copy-on-fork", "--seed", withheld ? "2" : "1"})) return;
    if (withheld) setenv("RDMAV_FORK_SAFE", "1", 1);
    Pair pair(with_descriptors());
    const OwnPages pages;
    const Region region(pair.b, pages.start, large);
    CHECK(reap(spawn([] {})) == 0);
    check_each_way_in_and_out(pair, pages, region);
    CHECK((pair.a.stat("efa_rdma_reads") > 0) == withheld);
}

TEST_CASE("a file's pages, which the kernel will not pin, are a region and a buffer all the same",
          "[shortcomings]") {
    struct statfs system {};
    if (statfs("/var/tmp", &system) != 0 || system.f_type == TMPFS_MAGIC)
        SKIP_BECAUSE("/var/tmp is on no disk");
    if (!in_launch()) return;
    std::string path = "/var/tmp/srd-XXXXXX";
    const int file = mkstemp(path.data());
    REQUIRE(ftruncate(file, large) == 0);
    const OwnPages pages(file);
    close(file);
    CHECK_NOTHROW([&] {
        Pair pair(with_descriptors());
        check_each_way_in_and_out(pair, pages, Region(pair.b, pages.start, large));
        CHECK(pair.a.stat("efa_rdma_writes") + pair.b.stat("efa_rdma_reads") == 0);
    }());
    unlink(path.c_str());
}

TEST_CASE("with little locked memory the queues are shorter, and with too little the error says so",
          "[shortcomings][bad input]") {
    const Setting level("FI_LOG_LEVEL", "warn");
    if (!in_launch({"--max-locked", "1MiB"})) return;
    const CapturedStderr captured;
    Pair pair;
    const OwnPages pages;
    check_each_way_in_and_out(pair, pages, Region(pair.b, pages.start, large));
    CHECK(contains(captured.text(), "queues will be shorter"));
    std::vector<Handle<fid_ep>> more;
    const auto open_more = [&] {
        while (more.size() < 4) more.push_back(pair.a.open_endpoint());
    };
    CHECK_THROWS_WITH(open_more(), Catch::Matchers::EndsWith(fi_strerror(FI_ENOMEM)));
    CHECK(contains(captured.text(), "raise ulimit -l"));
}

TEST_CASE("when a device fails, its operations end and what had completed arrives",
          "[shortcomings][bad input]") {
    if (!in_launch({"--fault", "removal,at=40"})) return;
    Process peer = other_host(device_rma);
    const CapturedStderr captured;
    Node node(device_rma);
    const Remote remote = peer.memory(peer.connect(node));
    Buffer awaited(small), out = pattern(small), in(medium);
    node.receive(awaited, 0, remote.peer);
    const uint64_t before = peer.stat("messages_received");
    uint64_t sent = 0;
    for (bool failed = false; !failed;) {
        REQUIRE(sent < 40);
        node.send(out, remote.peer);
        node.read(in, remote);
        sent += node.result(&out).err == 0;
        failed = node.result(&in).err != 0;
    }
    CHECK(node.result(&awaited).err == FI_ECANCELED);
    CHECK(try_write(node, remote, medium).err == FI_ECANCELED);
    CHECK(contains(captured.text(), "an EFA device has stopped answering"));
    until([&] { return peer.stat("messages_received") - before >= sent; });
}

TEST_CASE("a write with data completes at its target, even if the device names no source", "[shortcomings]") {
    if (!library_has_write()) SKIP_BECAUSE("this rdma-core has no RDMA write");
    if (!in_launch({"--quirks", "late-handles"})) return;
    Pair pair(device_rma);
    Buffer out = pattern(medium), memory(medium);
    const Region region(pair.b, memory);
    const Remote to = region.at(pair.to_b);
    POST(fi_writedata(pair.a.ep, out.data(), medium, nullptr, 7, to.peer, to.addr, to.key, &out));
    CHECK(pair.b.done(nullptr).source == pair.to_a);
    pair.a.done(&out);
    CHECK(pair.a.stat("efa_rdma_writes") == 1);
}

TEST_CASE("a restarted peer that gets its old queue-pair number is a new peer", "[shortcomings]") {
    const Words options =
        GENERATE(Words{"--reorder", "0"}, Words{"--quirks", "late-handles", "--without", "source-gid"});
    if (!in_launch(options)) return;
    Node node(device_rma);
    Buffer memory(medium), awaited(small);
    const Region region(node, memory);
    Process first(device_rma);
    const fi_addr_t old_address = first.connect(node);
    first.kill();

    Process second(device_rma);
    constexpr size_t qpn_at = 2;
    REQUIRE(std::memcmp(&first.name().bytes[qpn_at], &second.name().bytes[qpn_at], sizeof(uint16_t)) == 0);
    const fi_addr_t new_address = node.insert(second.name());
    node.receive(awaited, 0, old_address);
    second.learn(node);
    second.run([to = region.at(0)](Child& child) {
        Buffer out = pattern(medium);
        POST(
            fi_writedata(child.node.ep, out.data(), medium, nullptr, 7, child.parent, to.addr, to.key, &out));
        child.node.done(&out);
        child.node.send(out, child.parent);
        child.node.done(&out);
    });
    CHECK(node.done(nullptr).source == new_address);
    CHECK(node.result(&awaited).err != 0);
    node.receive(memory);
    CHECK(node.done(&memory).source == new_address);
}
