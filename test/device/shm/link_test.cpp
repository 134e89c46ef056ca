// What only shared memory has to see to: how a link ends, what it gives back, and what a poll looks at.
#include <filesystem>
#include <fstream>

#include "device/devices.hpp"
#include "device/shm/forged_connector.hpp"

namespace srd::test {
namespace {

// A link whose other side is the test itself.
struct ForgedLink {
    ForgedLink(Cluster& cluster, Node& to) : peer(unique_address(), to) {
        const std::size_t before = to.ends.size();
        peer.confirm();
        REQUIRE(cluster.run_until([&] { return to.ends.size() > before && to.ends.back().advances > 0; }));
        end = &to.ends.back();
    }

    // As a writer that has missed the request for the bell.
    void write_silently() { writer.commit(writer.reserve(8, 8).size()); }
    bool is_asked_to(std::uint32_t ring) const { return segment.signals[shm::acceptor].flags & ring; }

    ForgedConnector peer;
    shm::SharedSegment& segment = peer.segment();
    RingWriter writer{segment.rings[shm::connector], segment.controls[shm::connector]};
    End* end;
};

std::size_t resident_bytes(MutableBytes memory) {
    std::vector<unsigned char> pages(memory.size() / page_size() + 1);
    checked(::mincore(memory.data(), memory.size(), pages.data()), "mincore");
    return std::ranges::count(pages, 1) * page_size();
}

TEST_CASE("a queue pair does not sleep through a bell that rang before it said so", "[shm]") {
    Cluster cluster(shm_device);
    Node &a = cluster.add(), &b = cluster.add();
    End& near = *cluster.link(a, b).first;
    REQUIRE(near.send_up_to(1));
    CHECK(b.queue_pair->arm() <= Clock::now());
}

TEST_CASE("a link that is no longer polled is looked at once more, even in sleep", "[shm]") {
    Cluster cluster(shm_device);
    Node& node = cluster.add();
    // A packet that is there with the confirmation needs no bell.
    std::deque<ForgedConnector> peers;
    std::vector<RingWriter> writers;
    for (int count = 0; count < 2; ++count) {
        shm::SharedSegment& segment = peers.emplace_back(unique_address(), node).segment();
        RingWriter& writer = writers.emplace_back(segment.rings[0], segment.controls[0]);
        writer.commit(writer.reserve(8, 8).size());
        peers.back().confirm();
        while (node.poll()) continue;
    }
    const auto asked = [&] { return peers[0].segment().signals[1].flags & shm::Signals::ring_for_packets; };
    REQUIRE_FALSE(asked());
    for (int polls = 0; !asked() && polls < 1'000'000; ++polls)
        node.queue_pair->poll(QueuePair::Depth::quick);
    const Time wake_at = node.queue_pair->arm();
    writers[0].commit(writers[0].reserve(8, 8).size());
    CHECK(wake_at != never);
    CHECK(cluster.run_until([&] { return node.ends[0].received.size() == 2; }));
}

TEST_CASE("a seal finds a packet whose writer was stopped before it rang", "[shm]") {
    Cluster cluster(shm_device);
    Node& node = cluster.add();
    ForgedLink link(cluster, node);
    link.write_silently();
    for (const Time deadline = Clock::now() + 20s; !link.end->link->seal(); node.poll())
        REQUIRE(Clock::now() < deadline);
    CHECK(link.end->received.size() == 1);
}

TEST_CASE("a writer that ignores a seal cannot keep it from ending", "[shm]") {
    Cluster cluster(shm_device);
    Node& node = cluster.add();
    ForgedLink link(cluster, node);
    const Time deadline = Clock::now() + 20s;
    do {
        node.poll();
        while (!link.writer.reserve(4 * KiB, 4 * KiB).empty()) link.writer.commit(4 * KiB);
    } while (!link.end->link->seal() && Clock::now() < deadline);
    CHECK(Clock::now() < deadline);
}

TEST_CASE("a link that ends while its peer is inside a write fails afterwards, and holds nobody up",
          "[shm]") {
    Cluster cluster(shm_device);
    Node &a = cluster.add(), &b = cluster.add();
    const auto [other, others_far] = cluster.link(a, b);
    ForgedLink link(cluster, b);
    std::array<std::byte, 64> memory{};
    const Window window = link.end->link->expose(Slice::of(memory), Direction::write);
    if (!window) SKIP_BECAUSE("this kernel has no pidfds");
    shm::WriteSlot& slot = link.segment.write_slots[shm::acceptor][0];
    slot.writing = 1;
    const bool closing = GENERATE(false, true);
    if (closing) {
        link.end->link->close();
    } else {
        record::word_at(link.segment.rings[0], 0) = record::Word{record::stamp(0)} << 32 | MiB;
        link.peer.hang_up();
    }
    CHECK(cluster.carry(*other, *others_far, 100));
    cluster.settle();
    CHECK(slot.key == 0);
    CHECK_FALSE(link.end->failure);
    CHECK(b.queue_pair->drained() == !closing);
    slot.writing = 0;
    CHECK(cluster.run_until([&] { return closing ? b.queue_pair->drained() : bool(link.end->failure); }));
}

TEST_CASE("polls stop looking at many readers that do not read, which then ring", "[shm]") {
    Cluster cluster(shm_device);
    Node& writer = cluster.add();
    std::deque<ForgedLink> stalled;
    while (stalled.size() < 20) stalled.emplace_back(cluster, writer);
    Node& reader = cluster.add();
    End& near = *cluster.link(writer, reader).first;
    for (End& end : writer.ends) REQUIRE_FALSE(end.send_up_to(100'000));
    for (int polls = 0; polls < 1000; ++polls) writer.poll();
    CHECK(stalled.back().is_asked_to(shm::Signals::ring_for_room));

    while (Cluster::serve(writer) != never) continue;
    stalled.back().end->advances = near.advances = 0;
    stalled.back().segment.controls[shm::acceptor].consumed = cache_line;
    writer.poll();
    CHECK(stalled.back().end->advances == 0);
    CHECK(cluster.run_until([&] { return near.advances > 0; }));
}

TEST_CASE("a ring gives back what bulk data took, and still works", "[shm]") {
    Cluster cluster(shm_device);
    Node& node = cluster.add();
    ForgedLink link(cluster, node);
    const MutableBytes segment(reinterpret_cast<std::byte*>(&link.segment), sizeof link.segment);
    RingReader reader(link.segment.rings[shm::acceptor], link.segment.controls[shm::acceptor]);
    const auto stream = [&] {
        for (int count = 0; count < 42; ++count) {
            const MutableBytes room = link.end->link->reserve(1, 15 * KiB);
            REQUIRE(room.size() == 15 * KiB);
            std::memset(room.data(), count, room.size());
            link.end->link->commit(room.size());
            Bytes packet;
            while (reader.next(packet) == RingReader::Found::skip) continue;
            REQUIRE(packet.size() == room.size());
            REQUIRE(packet.back() == std::byte(count));
            reader.release();
        }
    };
    stream();
    REQUIRE(resident_bytes(segment) > 200 * KiB);
    CHECK(cluster.run_until([&] { return Cluster::serve(node) == never; }, 5s));
    CHECK(resident_bytes(segment) <= narrow_ring_capacity + 4 * page_size());
    stream();
}

TEST_CASE("only a queue pair's first rings of bulk data take much memory", "[shm]") {
    Cluster cluster(shm_device);
    Node& node = cluster.add();
    std::deque<ForgedLink> links;
    for (std::size_t index = 0; index < 17; ++index) {
        Link& link = *links.emplace_back(cluster, node).end->link;
        std::size_t held = 0;
        for (; !link.reserve(4 * KiB, 4 * KiB).empty(); held += 4 * KiB) link.commit(4 * KiB);
        const std::size_t capacity = index < 2 ? MiB : index < 16 ? 256 * KiB : 32 * KiB;
        CHECK((held > capacity / 2 && held <= capacity));
    }
}

TEST_CASE("a grant that is malformed is dropped, and its link goes on", "[shm]") {
    Cluster cluster(shm_device);
    Node& node = cluster.add();
    ForgedLink link(cluster, node);
    const MappedHeap heap(MiB);
    const auto is_taken = [&](shm::Grant grant, const Descriptor& memory) {
        REQUIRE(shm::send_grant(link.peer.socket(), grant, memory));
        cluster.settle();
        return link.end->link->lane().find(grant.key) != nullptr;
    };
    const Descriptor unsealed(::memfd_create("unsealed", MFD_CLOEXEC));
    REQUIRE(::ftruncate(unsealed.get(), static_cast<off_t>(MappedHeap::file_size(MiB))) == 0);
    REQUIRE(::pwrite(unsealed.get(), "\1", 1, MiB) == 1);
    CHECK_FALSE(is_taken({.key = 1, .size = MiB}, unsealed));
    CHECK_FALSE(is_taken({.key = 2, .size = 2 * MiB}, heap.file()));
    CHECK_FALSE(is_taken({.key = 3, .size = UINT64_MAX}, heap.file()));
    CHECK_FALSE(is_taken({.key = 4, .size = MiB, .epoch = 9}, heap.file()));
    CHECK(is_taken({.key = 5, .size = MiB}, heap.file()));
    for (std::uint64_t key = 6; key < 6 + shm::max_grants; ++key)
        REQUIRE(shm::send_grant(link.peer.socket(), {.key = key, .size = MiB}, heap.file()));
    CHECK_FALSE(is_taken({.key = 1000, .size = MiB}, heap.file()));
    CHECK_FALSE(link.end->failure);
}

TEST_CASE("the table of windows gives back what a flood took", "[shm]") {
    shm::WindowTable table;
    const MutableBytes keys(reinterpret_cast<std::byte*>(table.address()), 256 * KiB);
    std::array<std::byte, 1> memory{};
    for (int flood = 0; flood < 2; ++flood) {
        std::vector<Window> windows(keys.size() / sizeof(Window::key));
        for (Window& window : windows) window = table.expose(memory);
        REQUIRE(resident_bytes(keys) == keys.size());
        for (const Window& window : windows) table.withdraw(window);
        CHECK(resident_bytes(keys) == 0);
    }
}

TEST_CASE("peers that come and go leave no descriptor or mapping behind", "[shm]") {
    const auto held = [] {
        const auto count = [](const char* folder) {
            std::error_code error;
            return std::distance(std::filesystem::directory_iterator(folder, error), {});
        };
        std::ifstream maps("/proc/self/maps");
        std::size_t shared = 0;
        for (std::string line; std::getline(maps, line);) shared += line.find("memfd:srd") != line.npos;
        return std::pair(count("/proc/self/fd"), shared);
    };
    Cluster cluster(shm_device);
    Node& server = cluster.add();
    const auto before = held();
    {
        std::deque<ForgedLink> confirmed;
        std::deque<ForgedConnector> unconfirmed;
        for (int count = 0; count < 5; ++count) {
            unconfirmed.emplace_back(unique_address(), server);
            confirmed.emplace_back(cluster, server);
        }
        confirmed.front().end->link->close();
        REQUIRE(held() > before);
    }
    CHECK(cluster.run_until([&] { return held() == before; }));
}

TEST_CASE("under memcheck, no other process writes our memory", "[shm]") {
    const char* const preload = std::getenv("LD_PRELOAD");
    const std::string before = preload ? preload : "";
    Cluster cluster(shm_device);
    Node& a = cluster.add();
    ::setenv("LD_PRELOAD", "/lib/vgpreload_core-amd64-linux.so:/lib/vgpreload_memcheck-amd64-linux.so", 1);
    Node& b = cluster.add();
    preload ? ::setenv("LD_PRELOAD", before.c_str(), 1) : ::unsetenv("LD_PRELOAD");
    Link& link = *cluster.link(a, b).second->link;
    std::array<std::byte, 64> memory{};
    CHECK_FALSE(link.expose(Slice::of(memory), Direction::write));
    CHECK(link.expose(Slice::of(memory), Direction::read));
}

}  // namespace
}  // namespace srd::test
