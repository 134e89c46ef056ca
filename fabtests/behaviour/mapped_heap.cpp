// The heap that local peers map. It must act as any region does, whoever does the loads and stores.
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>

#include "harness/harness.hpp"

namespace {

constexpr size_t heap_size = 3 * MiB + 24;  // which tells its mapping from a link's
constexpr const char* own_accesses = "shm_mapped_accesses";

struct MappedHeap {
    explicit MappedHeap(Node& owner, uint64_t access = any_access, uint64_t key = 7) {
        OK(heap_of(owner).open_mapped(owner.domain, heap_size, access, key, 0, &base, mr.out(), nullptr));
        const bool virtual_addresses = owner.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
        start = {FI_ADDR_NOTAVAIL, virtual_addresses ? reinterpret_cast<uintptr_t>(base) : 0, fi_mr_key(mr)};
    }
    Remote at(fi_addr_t peer) const { return {peer, start.addr, start.key}; }
    std::atomic_ref<uint64_t> word() const { return std::atomic_ref(*static_cast<uint64_t*>(base)); }

    void* base = nullptr;
    Handle<fid_mr> mr;
    Remote start{};
};

// Reads until that needs the owner no more, where it can come to that.
void map_heap(Node& node, Remote heap) {
    const uint64_t before = node.stat(own_accesses);
    until([&] {
        if (try_read(node, heap, 8) != succeeded) fail("the heap cannot be read");
        return !over_shm() || node.stat(own_accesses) > before;
    });
}

size_t mapped_heaps() {
    std::ifstream maps("/proc/self/maps");
    size_t count = 0;
    for (std::string line; std::getline(maps, line);) {
        const size_t size =
            std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16);
        count += contains(line, "memfd:srd") && size > heap_size && size < heap_size + MiB;
    }
    return count;
}

struct StrictRule {
    Setting strict{"FI_SRD_STRICT_AH", "1"};
};

struct MappedPair : StrictRule, Pair {
    explicit MappedPair(Options options = {.mr_mode = EACH_MR_MODE}) : Pair(options) { map_heap(a, start); }

    MappedHeap heap{b};
    Remote start = heap.at(to_b);
};

}  // namespace

TEST_CASE_METHOD(MappedPair, "writes, reads and atomics on a mapped heap need no packet", "[memory]") {
    const uint64_t packets = a.stat("shm_packets_sent"), accesses = a.stat(own_accesses);
    for (const size_t size : {size_t{1}, small, medium, heap_size - 3}) {
        Buffer in(size);
        CHECK(try_write(a, start + 3, size, size) == succeeded);
        CHECK(Buffer(static_cast<char*>(heap.base) + 3, size) == pattern(size, size));
        a.read(in, start + 3);
        CHECK(a.done(&in).flags == (FI_RMA | FI_READ));
        CHECK(in == pattern(size, size));
    }
    heap.word() = 41;
    uint64_t fetched = 0;
    a.fetch_add(fetched, start);
    a.done(&fetched);
    CHECK(fetched == 41);
    const uint64_t expected = 42, replacement = 7;
    POST(fi_compare_atomic(a.ep, &replacement, 1, nullptr, &expected, nullptr, &fetched, nullptr, to_b,
                           start.addr, start.key, FI_UINT64, FI_CSWAP, &fetched));
    a.done(&fetched);
    CHECK(fetched == 42);
    CHECK(heap.word() == 7);
    CHECK(a.stat(own_accesses) - accesses == (over_shm() ? 10 : 0));
    CHECK(a.stat("shm_packets_sent") == packets);
}

TEST_CASE_METHOD(MappedPair, "a mapped heap keeps to its key, range and rights", "[memory][bad input]") {
    const MappedHeap read_only(b, FI_REMOTE_READ, 8);
    map_heap(a, read_only.at(to_b));
    CHECK(try_write(a, {to_b, start.addr, start.key + 100}, 8) == access_refused);
    CHECK(try_write(a, start + (heap_size - 7), 8) == access_refused);
    CHECK(try_read(a, start + heap_size, 1) == access_refused);
    CHECK(try_write(a, start + (UINT64_MAX - 3), 8) == access_refused);
    CHECK(try_write(a, read_only.at(to_b), 8) == access_refused);
    uint64_t fetched = 0;
    a.fetch_add(fetched, read_only.at(to_b));
    CHECK(a.result(&fetched) == access_refused);
    a.fetch_add(fetched, start + 4);
    CHECK(a.result(&fetched).err != 0);
    for (const MappedHeap* untouched : {&std::as_const(heap), &read_only}) {
        const Buffer bytes(untouched->base, heap_size);
        CHECK(std::count(bytes.begin(), bytes.end(), 0) == heap_size);
    }
}

TEST_CASE_METHOD(MappedPair, "a mapped heap is shut by its close and by removal from the AV", "[memory]") {
    OK(fi_av_remove(b.av, &to_a, 1, 0));
    CHECK(try_write(a, start, 8) == unknown_to_target);
    CHECK(heap.word() == 0);
    b.insert(a);
    map_heap(a, start);

    OK(heap.mr.close());
    CHECK(try_write(a, start, 8) == access_refused);
    const MappedHeap successor(b);
    CHECK(try_write(a, successor.at(to_b), 8) == succeeded);
    CHECK(Buffer(successor.base, 8) == pattern(8));
    map_heap(a, successor.at(to_b));
    CHECK(mapped_heaps() == (over_shm() ? 2 : 1));
}

TEST_CASE("a read that meets a mapped heap's close gives its bytes or an error", "[memory]") {
    Process reader;
    Node owner;
    reader.connect(owner);
    for (uint64_t round = 0; round < 10; ++round) {
        MappedHeap heap(owner, any_access, round);
        std::memset(heap.base, 1, heap_size);
        heap.word() = 0;
        reader.start([start = heap.start](Child& child) {
            const Remote from{child.parent, start.addr, start.key};
            map_heap(child.node, from);
            Buffer in(heap_size);
            for (try_write(child.node, from, 8);;) {
                child.node.read(in, from);
                if (const Completion entry = child.node.result(&in); entry.err)
                    return entry == access_refused;
                if (in[heap_size - 1] != 1) return false;
            }
        });
        until([&] { return heap.word() != 0; });
        settle(1ms);
        reader.stop();  // most likely in mid-copy
        OK(heap.mr.close());
        reader.resume();
        CHECK(reader.finish());
    }
}

TEST_CASE("a mapped heap's owner still hears of what it counts, and of CQ data", "[memory]") {
    const bool by_endpoint = GENERATE(false, true);
    Pair pair({.caps = usual_caps | FI_RMA_EVENT, .counted = by_endpoint ? FI_REMOTE_WRITE : 0});
    const MappedHeap heap(pair.b);
    const Remote start = heap.at(pair.to_b);
    fid_cntr* const counter = by_endpoint ? pair.b.counter(FI_REMOTE_WRITE) : pair.b.open_counter();
    Buffer out = pattern(8);
    if (!by_endpoint) {
        map_heap(pair.a, start);
        POST(fi_inject_writedata(pair.a.ep, out.data(), 8, 99, pair.to_b, start.addr, start.key));
        CHECK(pair.b.done(nullptr).data == 99);
        OK(fi_mr_bind(heap.mr, &counter->fid, FI_REMOTE_WRITE));
    }
    for (int count = 0; count < 20; ++count) {
        REQUIRE(try_write(pair.a, start, 8) == succeeded);
        settle(1ms);
    }
    CHECK(fi_cntr_read(counter) == 20);
}

TEST_CASE("an access to a mapped heap that follows a fence sees an earlier send", "[memory]") {
    MappedPair pair({.caps = usual_caps | FI_FENCE, .progress = FI_PROGRESS_MANUAL});
    Buffer out = pattern(8), fence(8), in(8);
    POST(fi_trecv(pair.b.ep, pair.heap.base, 8, nullptr, FI_ADDR_UNSPEC, 0, 0, &pair.heap));
    pair.a.send(out, pair.to_b);
    pair.a.send(fence, pair.to_b, 1, FI_FENCE);
    pair.a.read(in, pair.start);
    for (const Buffer* buffer : {&out, &fence, &in}) pair.a.done(buffer);
    pair.b.done(&pair.heap);
    CHECK(in == out);
}

TEST_CASE("atomics on a mapped heap keep their order when only some need its owner", "[memory]") {
    MappedPair pair({.order = FI_ORDER_SAS | FI_ORDER_ATOMIC_WAW | FI_ORDER_ATOMIC_RAW});
    const uint64_t five = 5;
    const fi_ioc operand{const_cast<uint64_t*>(&five), 1};
    const fi_rma_ioc target{pair.start.addr, 1, pair.start.key};
    const fi_msg_atomic with_data{&operand, nullptr, 1, pair.to_b, &target, 1, FI_UINT64, FI_ATOMIC_WRITE};
    uint64_t fetched = 0;
    POST(fi_atomicmsg(pair.a.ep, &with_data, FI_REMOTE_CQ_DATA));
    pair.a.fetch_add(fetched, pair.start);
    pair.a.done(&fetched);
    CHECK(fetched == 5);
}

TEST_CASE("a peer that is killed while it stores into a mapped heap leaves the others running", "[memory]") {
    Process doomed, survivor;
    Node owner;
    const MappedHeap heap(owner);
    const Remote start = heap.start;
    for (Process* peer : {&doomed, &survivor}) {
        peer->connect(owner);
        peer->run([start](Child& child) { map_heap(child.node, {child.parent, start.addr, start.key}); });
    }
    doomed.start([start](Child& child) {
        for (const auto deadline = Clock::now() + patience; Clock::now() < deadline;)
            try_write(child.node, Remote{child.parent, start.addr, start.key} + 8, MiB);
    });
    until([&] { return std::atomic_ref(static_cast<uint64_t*>(heap.base)[1]) != 0; });
    doomed.kill();

    constexpr uint64_t each = 300;
    survivor.start([start](Child& child) {
        for (uint64_t count = 0, fetched = 0; count < each; ++count) {
            child.node.fetch_add(fetched, {child.parent, start.addr, start.key});
            child.node.done(&fetched);
        }
    });
    for (uint64_t count = 0; count < each; ++count) ++heap.word();
    survivor.finish();
    CHECK(heap.word() == 2 * each);
}

TEST_CASE("once a mapped heap's owner has died, accesses to it fail", "[memory]") {
    const Setting timeout("FI_SRD_TIMEOUT_MS", "1000");
    Process owner;
    Node node;
    const fi_addr_t peer = owner.connect(node);
    const Remote start{peer, 0, owner.run([](Child& child) {
                           static const MappedHeap heap(child.node);
                           return heap.start.key;
                       })};
    map_heap(node, start);
    owner.kill();
    until([&] { return try_write(node, start, 8).err != 0; });
    CHECK(try_write(node, start, 8).err != 0);
}

TEST_CASE("another job, another user and a stranger get no mapping of a heap", "[memory][bad input]") {
    const std::string who = GENERATE("job", "user", "stranger");
    if (who == "user" && (geteuid() != 0 || over_efa())) SKIP_BECAUSE("only root can act as another user");
    Process other(
        [&] {
            if (who == "job") setenv("FI_SRD_AUTH_KEY", "another", 1);
            query(hints_for());  // That user may not be able to read the provider.
            if (who == "user" && setuid(65534) != 0) fail("setuid");
        },
        {});
    const StrictRule rule;
    Node owner;
    const MappedHeap heap(owner);
    if (who != "stranger") owner.insert(other.name());
    other.learn(owner);
    const uint64_t served = other.run([start = heap.start](Child& child) {
        const auto write = [&] { return try_write(child.node, {child.parent, start.addr, start.key}, 8); };
        const bool first = write() == succeeded;
        settle();
        return first || write() == succeeded;
    });
    CHECK(served == (who == "user"));  // over the network, as on any region
    CHECK(other.run([](Child&) { return mapped_heaps(); }) == 0);
    CHECK(other.stat(own_accesses) == 0);
}

TEST_CASE("a mapped heap that is empty or too large is refused", "[memory][bad input]") {
    Process process;
    const auto open = [&](size_t size, rlim_t largest_file) {
        return static_cast<int>(process.run([=](Child& child) {
            const rlimit limit{largest_file, RLIM_INFINITY};
            setrlimit(RLIMIT_FSIZE, &limit);
            void* base = nullptr;
            Handle<fid_mr> mr;
            return heap_of(child.node)
                .open_mapped(child.node.domain, size, any_access, 7, 0, &base, mr.out(), nullptr);
        }));
    };
    CHECK(open(0, RLIM_INFINITY) == -FI_EINVAL);
    CHECK(open(SIZE_MAX, RLIM_INFINITY) == -FI_ENOMEM);
    CHECK(open(size_t{1} << 46, RLIM_INFINITY) == -FI_ENOMEM);
    CHECK(open(1024 * MiB, 512 * MiB) == -FI_ENOMEM);
    CHECK(open(1, RLIM_INFINITY) == 0);
}
