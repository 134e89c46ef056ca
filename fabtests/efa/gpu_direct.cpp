// Endpoints that may not call CUDA, and whose device moves its memory by itself.
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <filesystem>

#include "cuda.hpp"
#include "harness/memory.hpp"
#include "launch.hpp"

namespace {

constexpr int option_cuda_api = 10, option_shared_memory = 11;  // which came after libfabric 1.17

int set_cuda_permitted(fid_ep* ep, bool permitted) {
    return fi_setopt(&ep->fid, FI_OPT_ENDPOINT, option_cuda_api, &permitted, sizeof permitted);
}

bool option_is_on(fid_ep* ep, int option) {
    bool value = false;
    size_t size = sizeof value;
    OK(fi_getopt(&ep->fid, FI_OPT_ENDPOINT, option, &value, &size));
    return value;
}

Handle<fid_ep> unbound_endpoint(Node& node) {
    Handle<fid_ep> ep;
    OK(fi_endpoint(node.domain, node.info.get(), ep.out(), nullptr));
    return ep;
}

void forbid_cuda(Node& node) {
    Handle<fid_ep> ep = unbound_endpoint(node);
    OK(set_cuda_permitted(ep, false));
    OK(fi_ep_bind(ep, node.av.id(), 0));
    OK(fi_ep_bind(ep, node.cq.id(), FI_TRANSMIT | FI_RECV));
    OK(fi_enable(ep));
    std::swap(*node.ep.out(), *ep.out());
}

struct DirectPair : Pair {
    explicit DirectPair(const Options& options = device_rma) : Pair(with_hmem(options)) {
        forbid_cuda(a);
        forbid_cuda(b);
        to_b = a.insert(b);
        to_a = b.insert(a);
    }
};

uint64_t cuda_calls_during(const std::function<void()>& work) {
    CudaSubstituteCounts before{}, after{};
    cuda_substitute_counts(&before);
    work();
    cuda_substitute_counts(&after);
    return after.calls - before.calls;
}

void move_without_cuda(Transfer transfer, Pair& pair, Memory& source, Memory& sink) {
    CHECK(cuda_calls_during([&] {
              start(transfer, pair, source, sink);
              if (transfer != Transfer::read) pair.a.done(&source);
              if (transfer != Transfer::write) pair.b.done(&sink);
          }) == 0);
    CHECK(sink.contents() == source.contents());
}

uint64_t rdma_requests(const Pair& pair) {
    return pair.a.stat("efa_rdma_writes") + pair.b.stat("efa_rdma_reads");
}

}  // namespace

TEST_CASE("CUDA's calls can be forbidden exactly where the device reaches its memory", "[gpu direct]") {
    const auto [options, is_possible] =
        GENERATE(table<Words, bool>({{{"--without", "dma-buf"}, true},
                                     {{"--without", "peer-memory"}, true},
                                     {{"--without", "dma-buf,peer-memory"}, false},
                                     {{"--generation", "none"}, false},
                                     {{"--max-qp", "2"}, false}}));
    if (!in_launch(options)) return;
    const Setting shm("FI_SRD_SHM", "1");
    Node node(with_hmem(device_rma));
    const Handle<fid_ep> ep = unbound_endpoint(node);
    CHECK(set_cuda_permitted(ep, false) == (is_possible ? 0 : -FI_EOPNOTSUPP));
    CHECK(option_is_on(ep, option_cuda_api) == !is_possible);
    CHECK(option_is_on(ep, option_shared_memory) == !is_possible);
    CHECK(set_cuda_permitted(node.ep, false) == (is_possible ? -FI_EOPBADSTATE : -FI_EOPNOTSUPP));
    CHECK(set_cuda_permitted(ep, true) == 0);
    CHECK(option_is_on(ep, option_cuda_api));

    CudaSubstituteCounts left{};
    cuda_substitute_counts(&left);
    CHECK(left.allocations + left.streams == 0);
    CHECK_FALSE(getenv("NCCL_PROTO"));
}

TEST_CASE("CUDA's calls cannot be forbidden where regions are not pinned", "[gpu direct]") {
    if (!in_launch()) return;
    Node node(with_hmem());
    CHECK(set_cuda_permitted(unbound_endpoint(node), false) == -FI_EOPNOTSUPP);
}

TEST_CASE("FI_HMEM_DISABLE_P2P keeps the device away from CUDA memory", "[gpu direct]") {
    if (!in_launch({})) return;
    const Setting disabled("FI_HMEM_DISABLE_P2P", "1");
    HmemPair pair(Kind::cuda, device_rma);
    CHECK(set_cuda_permitted(unbound_endpoint(pair.a), false) == -FI_EOPNOTSUPP);
    Memory source(pair.a, Kind::cuda, pattern(small)), sink(pair.b, Kind::cuda, Buffer(small));
    const uint64_t before = copies_made(Kind::cuda);
    start(Transfer::write, pair, source, sink);
    pair.a.done(&source);
    CHECK(copies_made(Kind::cuda) >= before + 2);
    CHECK(sink.contents() == pattern(small));
}

TEST_CASE("messages and RMA move CUDA memory with no call of CUDA's", "[gpu direct]") {
    const Words options =
        GENERATE(Words{"--without", "peer-memory"}, Words{"--without", "dma-buf", "--generation", "read"});
    if (!in_launch(options)) return;
    // With FI_RMA_EVENT, the target's provider serves RMA.
    const auto [caps, strict] =
        GENERATE(table<uint64_t, const char*>({{0, "0"}, {0, "1"}, {FI_RMA_EVENT, "0"}}));
    const Setting rule("FI_SRD_STRICT_AH", strict), no_cache("FI_SRD_MR_CACHE_COUNT", "0");
    DirectPair pair({.caps = usual_caps | caps, .mr_mode = basic_mr_mode});
    for (const Transfer transfer : {Transfer::send, Transfer::write, Transfer::read}) {
        for (const size_t size : {size_t{1}, small, 4 * KiB, medium, 100 * KiB}) {
            for (const auto& [from, to] :
                 {std::pair(Kind::cuda, Kind::cuda), std::pair(Kind::host, Kind::cuda),
                  std::pair(Kind::cuda, Kind::host)}) {
                CAPTURE(caps, strict, transfer, size, from, to);
                Memory source(pair.a, from, pattern(size)), sink(pair.b, to, Buffer(size));
                const uint64_t before = rdma_requests(pair);
                move_without_cuda(transfer, pair, source, sink);
                if (size > 64 * KiB || (size == medium && from == Kind::cuda))
                    CHECK(rdma_requests(pair) == before + 1);
            }
        }
    }
}

TEST_CASE("a small write into CUDA memory is the device's own", "[gpu direct]") {
    if (!library_has_write()) SKIP_BECAUSE("this rdma-core has no RDMA write");
    if (!in_launch()) return;
    DirectPair pair;
    for (const Kind from : {Kind::host, Kind::cuda}) {
        Memory source(pair.a, from, pattern(KiB)), sink(pair.b, Kind::cuda, Buffer(KiB));
        move_without_cuda(Transfer::write, pair, source, sink);
    }
    CHECK(pair.a.stat("efa_rdma_writes") == 2);
}

TEST_CASE("the device copies what comes early, or from memory that it does not know", "[gpu direct]") {
    if (!in_launch()) return;
    const Setting no_cache("FI_SRD_MR_CACHE_COUNT", "0");
    DirectPair pair;
    for (const size_t size : {small, medium, large}) {
        Buffer out = pattern(size), back(size);
        Memory gpu(pair.b, Kind::cuda, Buffer(size));
        CHECK(cuda_calls_during([&] {
                  const uint64_t held = pair.b.stat("unexpected_messages");
                  pair.a.send(out, pair.to_b);
                  until([&] { return pair.b.stat("unexpected_messages") > held; });
                  POST(fi_trecv(pair.b.ep, gpu.data(), size, gpu.desc, FI_ADDR_UNSPEC, 0, 0, &gpu));
                  pair.a.done(&out);
                  pair.b.done(&gpu);

                  pair.a.receive(back);
                  POST(fi_tsend(pair.b.ep, gpu.data(), size, gpu.desc, pair.to_a, 0, &gpu));
                  pair.a.done(&back);
                  pair.b.done(&gpu);
              }) == 0);
        CHECK(gpu.contents() == out);
        CHECK(back == out);
    }
}

TEST_CASE("CUDA memory is sent from where it lies, also behind a header or with FI_INJECT_COMPLETE",
          "[gpu direct]") {
    if (!in_launch()) return;
    DirectPair pair;
    Buffer whole = pattern(2 * small);
    Memory gpu(pair.a, Kind::cuda, whole.slice(small, small));
    const iovec parts[] = {{whole.data(), small}, {gpu.data(), small}};
    void* descriptors[] = {nullptr, gpu.desc};
    for (const uint64_t flags : {uint64_t{0}, uint64_t{FI_INJECT_COMPLETE}, uint64_t{FI_INJECT}}) {
        CAPTURE(flags);
        Buffer in(whole.size());
        pair.b.receive(in);
        const uint64_t before = pair.a.stat("efa_packets_gathered");
        const fi_msg_tagged message{parts, descriptors, 2, pair.to_b, 0, 0, &gpu};
        CHECK(cuda_calls_during([&] {
                  POST(fi_tsendmsg(pair.a.ep, &message, FI_COMPLETION | flags));
                  pair.a.done(&gpu);
              }) == 0);
        gpu.fill(Buffer(small));
        pair.b.done(&in);
        CHECK(in == whole);
        CHECK(pair.a.stat("efa_packets_gathered") - before == (flags != FI_INJECT));
        gpu.fill(whole.slice(small, small));
    }
}

TEST_CASE("CUDA memory that finds its receiver not ready is sent again with no call of CUDA's",
          "[gpu direct]") {
    if (!in_launch({"--fault", "10,op=send,rate=40%"})) return;
    DirectPair pair;
    Memory source(pair.a, Kind::cuda, Buffer(KiB)), sink(pair.b, Kind::cuda, Buffer(KiB));
    deliver(pair.a, pair.to_b, pair.b);
    const uint64_t before = pair.a.stat("efa_not_ready");
    for (uint64_t round = 0; round < 50; ++round) {
        source.fill(pattern(KiB, round));
        move_without_cuda(Transfer::send, pair, source, sink);
    }
    CHECK(pair.a.stat("efa_not_ready") > before);
}

TEST_CASE("atomics work on CUDA memory with no call of CUDA's", "[gpu direct]") {
    if (!in_launch()) return;
    DirectPair pair;
    const auto word = [](uint64_t value) { return Buffer(&value, sizeof value); };
    Memory operand(pair.a, Kind::cuda, word(2)), result(pair.a, Kind::cuda, word(0));
    Memory target(pair.b, Kind::cuda, word(40));
    const Remote to = target.at(pair.to_b);
    CHECK(cuda_calls_during([&] {
              POST(fi_fetch_atomic(pair.a.ep, operand.data(), 1, operand.desc, result.data(), result.desc,
                                   to.peer, to.addr, to.key, FI_UINT64, FI_SUM, &result));
              pair.a.done(&result);
          }) == 0);
    CHECK(result.contents() == word(40));
    CHECK(target.contents() == word(42));
}

TEST_CASE("memory that only CUDA can copy is refused where its calls are forbidden",
          "[gpu direct][bad input]") {
    if (!in_launch()) return;
    DirectPair pair;
    Memory managed(pair.b, Kind::managed, Buffer(medium)), gpu(pair.b, Kind::cuda, Buffer(small));
    CHECK(
        cuda_calls_during([&] {
            CHECK(fi_send(pair.b.ep, managed.data(), 1, managed.desc, pair.to_a, nullptr) == -FI_EOPNOTSUPP);
            CHECK(fi_recv(pair.b.ep, managed.data(), 1, managed.desc, FI_ADDR_UNSPEC, nullptr) ==
                  -FI_EOPNOTSUPP);
            CHECK(fi_send(pair.b.ep, gpu.data(), small + 1, gpu.desc, pair.to_a, nullptr) == -FI_EOPNOTSUPP);
            const Outcome unsupported{FI_EINVAL, FI_SRD_STATUS_UNSUPPORTED_OP};
            for (const size_t size : {small, medium}) {
                CHECK(try_write(pair.a, managed.at(pair.to_b), size) == unsupported);
                CHECK(try_read(pair.a, managed.at(pair.to_b), size) == unsupported);
            }
        }) == 0);
    CHECK(managed.contents().untouched());
    CHECK(works(pair.a, pair.to_b, pair.b));
}

TEST_CASE("a region of CUDA memory that peers may only write is still sent from, and not read by them",
          "[gpu direct]") {
    if (!in_launch()) return;
    DirectPair pair;
    Memory source(pair.a, Kind::cuda, pattern(medium)), sink(pair.b, Kind::cuda, Buffer(medium));
    const iovec range{source.data(), source.size()};
    fi_mr_attr attributes = region_attributes(range, FI_HMEM_CUDA, 0);
    attributes.access = FI_SEND | FI_REMOTE_WRITE;
    OK(source.mr.close());
    OK(fi_mr_regattr(pair.a.domain, &attributes, 0, source.mr.out()));
    source.desc = fi_mr_desc(source.mr);
    move_without_cuda(Transfer::send, pair, source, sink);
    CHECK(pair.b.stat("efa_rdma_reads") == 1);
    const Remote region{pair.to_a, reinterpret_cast<uintptr_t>(source.data()), fi_mr_key(source.mr)};
    CHECK(try_read(pair.b, region, medium) == access_refused);
}

TEST_CASE("CUDA makes the copy that a failed device cannot, unless it is forbidden",
          "[gpu direct][bad input]") {
    if (!in_launch({"--fault", "removal,op=read"})) return;
    HmemPair pair(Kind::cuda, device_rma);
    Buffer out = pattern(small);
    Memory gpu(pair.b, Kind::cuda, Buffer(small));
    for (int count = 0; count < 2; ++count) pair.a.send(out, pair.to_b);
    until([&] { return pair.b.stat("unexpected_messages") == 2; });
    const auto receive = [&] {
        POST(fi_trecv(pair.b.ep, gpu.data(), small, gpu.desc, FI_ADDR_UNSPEC, 0, 0, &gpu));
        return pair.b.result(&gpu).prov_errno;
    };
    // The device would later refuse an endpoint, and the process's first probe.
    const Handle<fid_ep> other = unbound_endpoint(pair.b);
    OK(set_cuda_permitted(unbound_endpoint(pair.a), false));
    const uint64_t before = copies_made(Kind::cuda);
    CHECK(receive() == FI_SRD_STATUS_OK);
    CHECK(copies_made(Kind::cuda) == before + 1);
    CHECK(gpu.contents() == out);

    OK(set_cuda_permitted(other, false));
    CHECK(cuda_calls_during([&] { CHECK(receive() == FI_SRD_STATUS_LOCAL_ACCESS); }) == 0);
}

TEST_CASE("with GPUDirect, NCCL is kept to its simple protocol unless the user has chosen", "[gpu direct]") {
    if (!in_launch()) return;
    // Any library does, under the plugin's name.
    void* const stand_in = dlopen("libutil.so.1", RTLD_NOW);
    link_map* details = nullptr;
    REQUIRE((stand_in && dlinfo(stand_in, RTLD_DI_LINKMAP, &details) == 0));
    const auto copy = std::filesystem::temp_directory_path() / ("libnccl-net.so." + std::to_string(getpid()));
    std::filesystem::copy_file(details->l_name, copy);
    const void* const plugin = dlopen(copy.c_str(), RTLD_NOW);
    std::filesystem::remove(copy);
    REQUIRE(plugin);

    Node node(with_hmem(device_rma));
    const auto protocols_once_forbidden = [&] {
        OK(set_cuda_permitted(unbound_endpoint(node), false));
        const char* const value = getenv("NCCL_PROTO");
        return std::string(value ? value : "unset");
    };
    {
        const Setting chosen("NCCL_PROTO", "LL");
        CHECK(protocols_once_forbidden() == "LL");
    }
    CHECK(protocols_once_forbidden() == "simple");
    CHECK(getenv("FI_PROVIDER_PATH"));
}
