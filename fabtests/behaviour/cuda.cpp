// CUDA IPC between the endpoints of one host, and traffic while one of CUDA's calls is slow.
#include "cuda.hpp"

#include <future>

#include "harness/harness.hpp"
#include "harness/memory.hpp"

#define SKIP_WITHOUT_IPC() \
    if (!single_copy_allowed()) SKIP_BECAUSE("IPC needs shared memory, and FI_SRD_SINGLE_COPY")

namespace {

// Each lasts for a scope.
struct RefusedCall {
    explicit RefusedCall(const std::string& call) { cuda_substitute_refuse(call.c_str()); }
    RefusedCall(const RefusedCall&) = delete;
    ~RefusedCall() { cuda_substitute_refuse(""); }
};
struct HeldCall {
    static constexpr const char* copy = "the copy itself";

    explicit HeldCall(const std::string& call) {
        call == copy ? cuda_substitute_stall_copy() : cuda_substitute_hold(call.c_str());
    }
    HeldCall(const HeldCall&) = delete;
    ~HeldCall() { cuda_substitute_release(); }
};

// The child's.
std::optional<Memory>& far_memory() {
    static auto& memory = *new std::optional<Memory>;
    return memory;
}

// A node here, and a child that has CUDA memory.
struct GpuNeighbours {
    // The child frees what it had.
    Remote allocate(size_t size, uint64_t seed, Kind kind = Kind::cuda) {
        const uint64_t key = child.run([=](Child& self) {
            return far_memory().emplace(self.node, kind, pattern(size, seed)).at(0).key;
        });
        return {peer, 0, key};
    }
    void post_read(Memory& into, Remote from) {
        POST(fi_read(node.ep, into.data(), into.size(), into.desc, from.peer, from.addr, from.key, &into));
    }
    Buffer read(Remote from, size_t size) {
        Memory into(node, Kind::cuda, Buffer(size));
        post_read(into, from);
        node.done(&into);
        return into.contents();
    }
    uint64_t staged_bytes() {
        return cuda_counts().staged_bytes + child.run([](Child&) { return cuda_counts().staged_bytes; });
    }
    uint64_t ipc_copies() { return node.stat("shm_ipc_copies") + child.stat("shm_ipc_copies"); }

    Process child{with_hmem()};
    Node node{with_hmem()};
    fi_addr_t peer = child.connect(node);
};

// An endpoint that shares only its node's domain and address vector, and talks to itself.
struct GpuLane {
    explicit GpuLane(Node& node, size_t size)
        : source(node, Kind::cuda, pattern(size)), sink(node, Kind::cuda, Buffer(size)) {
        fi_cq_attr attr{.format = FI_CQ_FORMAT_CONTEXT};
        OK(fi_cq_open(node.domain, &attr, cq.out(), nullptr));
        OK(fi_endpoint(node.domain, node.info.get(), ep.out(), nullptr));
        OK(fi_ep_bind(ep, node.av.id(), 0));
        OK(fi_ep_bind(ep, cq.id(), FI_TRANSMIT | FI_RECV));
        OK(fi_enable(ep));
        self = node.insert(name_of(ep));
        OK(fi_recv(ep, nullptr, 0, nullptr, self, nullptr));
        OK(fi_send(ep, nullptr, 0, nullptr, self, nullptr));
        await(2);
    }

    void await(int count) const {
        fi_cq_entry entry{};
        until([&] { return (count -= fi_cq_read(cq, &entry, 1) == 1) == 0; });
    }
    void send() {
        OK(fi_recv(ep, sink.data(), sink.size(), sink.desc, self, nullptr));
        OK(fi_send(ep, source.data(), source.size(), source.desc, self, nullptr));
        await(2);
    }

    Memory source, sink;
    Handle<fid_cq> cq;
    Handle<fid_ep> ep;
    fi_addr_t self;
};

}  // namespace

TEST_CASE("CUDA IPC carries messages and RMA between processes, each in one copy", "[memory][cuda]") {
    SKIP_WITHOUT_IPC();
    constexpr size_t size = 3 * MiB + 5, offset = 4099;
    GpuNeighbours pair;
    const Remote far = pair.allocate(offset + size, 1) + offset;
    Memory near(pair.node, Kind::cuda, Buffer(size));
    const uint64_t staged = pair.staged_bytes(), opened = cuda_counts().handles_opened;
    const auto far_holds = [&](uint64_t seed) {
        return pair.child.run(
            [=](Child&) { return far_memory()->contents().slice(offset, size) == pattern(size, seed); });
    };

    pair.post_read(near, far);
    pair.node.done(&near);
    CHECK(near.contents() == pattern(offset + size, 1).slice(offset, size));
    CHECK(cuda_counts().handles_opened == opened + 1);

    near.fill(pattern(size, 2));
    POST(fi_write(pair.node.ep, near.data(), size, near.desc, far.peer, far.addr, far.key, &near));
    pair.node.done(&near);
    CHECK(far_holds(2));

    near.fill(pattern(size, 3));
    POST(fi_send(pair.node.ep, near.data(), size, near.desc, far.peer, &near));
    pair.child.run([](Child& self) {
        Memory& into = *far_memory();
        POST(fi_recv(self.node.ep, static_cast<char*>(into.data()) + offset, size, into.desc, self.parent,
                     &into));
        self.node.done(&into);
    });
    pair.node.done(&near);
    CHECK(far_holds(3));

    CHECK(pair.ipc_copies() == 3);
    CHECK(pair.staged_bytes() == staged);
}

TEST_CASE("endpoints of one process copy CUDA memory with no handle opened", "[memory][cuda]") {
    SKIP_WITHOUT_IPC();
    HmemPair pair(Kind::cuda);
    Memory source(pair.a, Kind::cuda, pattern(large)), sink(pair.b, Kind::cuda, Buffer(large));
    const CudaSubstituteCounts before = cuda_counts();
    start(GENERATE(Transfer::send, Transfer::read), pair, source, sink);
    pair.b.done(&sink);
    CHECK(sink.contents() == pattern(large));
    CHECK(pair.b.stat("shm_ipc_copies") == 1);
    CHECK(cuda_counts().staged_bytes == before.staged_bytes);
    CHECK(cuda_counts().handles_opened == before.handles_opened);
}

TEST_CASE("what CUDA IPC refuses is staged, with the same result", "[memory][cuda][bad input]") {
    const std::string refused =
        GENERATE(as<std::string>{}, "", "cuMemGetAddressRange_v2", "cuIpcGetMemHandle",
                 "cuIpcOpenMemHandle_v2", "cuMemcpyDtoDAsync_v2");
    CAPTURE(refused);
    const RefusedCall refusal(refused);
    GpuNeighbours pair;
    const Remote far = pair.allocate(large, 1, refused.empty() ? Kind::managed : Kind::cuda);
    const uint64_t staged = pair.staged_bytes();
    CHECK(pair.read(far, large) == pattern(large));
    CHECK(pair.ipc_copies() == 0);
    CHECK(pair.staged_bytes() > staged);
}

TEST_CASE("a receive that IPC fills only in part gets the rest in packets", "[memory][cuda]") {
    SKIP_WITHOUT_IPC();
    constexpr size_t first = 100 * KiB + 1;
    HmemPair pair(Kind::cuda);
    Memory source(pair.a, Kind::cuda, pattern(large)), on_device(pair.b, Kind::cuda, Buffer(first));
    Buffer on_host(large - first);
    const iovec parts[] = {{on_device.data(), first}, on_host.whole()};
    void* descriptors[] = {on_device.desc, nullptr};
    POST(fi_recvv(pair.b.ep, parts, descriptors, 2, FI_ADDR_UNSPEC, &on_host));
    POST(fi_send(pair.a.ep, source.data(), large, source.desc, pair.to_b, &source));
    pair.b.done(&on_host);
    pair.a.done(&source);
    CHECK(pair.b.stat("shm_ipc_copies") == 1);
    CHECK(on_device.contents() == pattern(large).slice(0, first));
    CHECK(on_host == pattern(large).slice(first, large - first));
}

TEST_CASE("an IPC handle is not taken for its successor's, and does not stay open", "[memory][cuda]") {
    SKIP_WITHOUT_IPC();
    GpuNeighbours pair;
    for (const uint64_t seed : {1, 2, 3})
        CHECK(pair.read(pair.allocate(large, seed), large) == pattern(large, seed));
    CHECK(pair.ipc_copies() == 3);
    SECTION("once it is idle") { pair.node.polled = false; }
    SECTION("once its peer has gone") { pair.child.kill(); }
    until([] { return cuda_counts().open_handles == 0; });
}

TEST_CASE("an endpoint's traffic flows while its own IPC is slow", "[memory][cuda]") {
    SKIP_WITHOUT_IPC();
    const std::string call = GENERATE(as<std::string>{}, "cuIpcOpenMemHandle_v2", HeldCall::copy);
    CAPTURE(call);
    GpuNeighbours pair;
    const Remote far = pair.allocate(large, 1);
    Memory near(pair.node, Kind::cuda, Buffer(large));
    const bool withdrawn = GENERATE(false, true);
    {
        const HeldCall held(call);
        pair.post_read(near, far);
        until(cuda_substitute_is_holding);
        CHECK(Outcome(try_write(pair.node, pair.child.memory(pair.peer), large)) == succeeded);
        CHECK(pair.read(far, small) == pattern(large).slice(0, small));
        if (withdrawn) pair.child.run([](Child&) { far_memory().reset(); });
        settle();
        // The GPU may yet write the buffer, once its copy has begun.
        if (!withdrawn || call == HeldCall::copy) CHECK_FALSE(pair.node.finished(&near));
    }
    CHECK(Outcome(pair.node.result(&near)) == (withdrawn ? access_refused : succeeded));
    if (!withdrawn) CHECK(near.contents() == pattern(large));
}

TEST_CASE("a dead peer's IPC copy ends before its buffer is handed back", "[memory][cuda]") {
    SKIP_WITHOUT_IPC();
    GpuNeighbours pair;
    Memory near(pair.node, Kind::cuda, Buffer(large));
    const Remote far = pair.allocate(large, 1);
    {
        const HeldCall held(HeldCall::copy);
        pair.post_read(near, far);
        until(cuda_substitute_is_holding);
        pair.child.kill();
        settle();
        CHECK_FALSE(pair.node.finished(&near));
    }
    if (pair.node.result(&near).err == 0) CHECK(near.contents() == pattern(large));
}

TEST_CASE("IPC goes on while the closing of a handle waits for the GPU", "[memory][cuda]") {
    SKIP_WITHOUT_IPC();
    GpuNeighbours pair;
    const HeldCall held("cuIpcCloseMemHandle");
    CHECK(pair.read(pair.allocate(large, 1), large) == pattern(large, 1));
    const Remote next = pair.allocate(large, 2);
    CHECK(pair.read(next, large) == pattern(large, 2));
    until(cuda_substitute_is_holding);
    CHECK(pair.read(next, large) == pattern(large, 2));
    CHECK(pair.ipc_copies() == 3);
}

TEST_CASE("one thread's traffic flows while another waits in a CUDA call", "[memory][cuda][threads]") {
    const std::string call =
        GENERATE(as<std::string>{}, "cuMemHostRegister_v2", "cuMemcpyAsync", HeldCall::copy);
    CAPTURE(call);
    Node node(with_hmem({.threading = FI_THREAD_SAFE, .polled = false}));
    // In several packets, which the call that posts it stages.
    GpuLane waiting(node, 64 * KiB), flowing(node, 64 * KiB);
    std::future<void> thread;
    {
        const HeldCall held(call);
        thread = std::async(std::launch::async, [&] { waiting.send(); });
        until(cuda_substitute_is_holding);
        flowing.send();
        CHECK(flowing.sink.contents() == pattern(64 * KiB));
        CHECK(thread.wait_for(0s) == std::future_status::timeout);
    }
    thread.get();
    CHECK(waiting.sink.contents() == pattern(64 * KiB));
}

TEST_CASE("an atomic that waits in a CUDA call holds up no other element", "[memory][cuda][threads]") {
    HmemPair waiting(Kind::cuda, {.polled = false}), flowing(Kind::cuda);
    const Memory slow(waiting.b, Kind::cuda, Buffer(KiB)), quick(flowing.b, Kind::cuda, Buffer(KiB));
    uint64_t slow_word = 0, quick_word = 0;
    {
        const HeldCall held("cuMemcpyAsync");
        waiting.a.fetch_add(slow_word, slow.at(waiting.to_b));
        until(cuda_substitute_is_holding);
        flowing.a.fetch_add(quick_word, quick.at(flowing.to_b) + 512);
        flowing.a.done(&quick_word);
    }
    waiting.a.polled = true;
    waiting.a.done(&slow_word);
    CHECK(slow_word == quick_word);
}
