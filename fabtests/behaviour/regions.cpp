// Unusual regions, the heap, and memory that goes away.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "harness/harness.hpp"
#include "harness/memory.hpp"

namespace {

// FI_MR_DMABUF and struct fi_mr_dmabuf, which came after libfabric 1.17.
constexpr uint64_t mr_dmabuf = 1ULL << 40;
struct DmaBuffer {
    int fd;
    uint64_t offset;
    size_t len;
    void* base_addr;
};

Remote start_of(Pair& pair, fid_mr* mr, const void* base) {
    const bool virtual_addresses = pair.b.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    return {pair.to_b, virtual_addresses ? reinterpret_cast<uintptr_t>(base) : 0, fi_mr_key(mr)};
}

// Private pages, which can be swapped for new ones at the same address.
class Pages {
public:
    explicit Pages(size_t size) : size_(size) { map(); }
    Pages(const Pages&) = delete;
    ~Pages() { munmap(start_, size_); }

    void* data() const { return start_; }
    void remap() {
        munmap(start_, size_);
        map();
    }

private:
    void map() {
        const int placement = start_ ? MAP_FIXED_NOREPLACE : 0;
        start_ = mmap(start_, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | placement, -1, 0);
        if (start_ == MAP_FAILED) fail("cannot map the pages");
    }

    void* start_ = nullptr;
    size_t size_;
};

bool is_mapped(void* page) { return msync(page, 1, MS_ASYNC) == 0; }

}  // namespace

TEST_CASE("a dma-buf region is the given part of its buffer", "[memory]") {
    constexpr size_t offset = 64 * KiB, total = offset + 2 * medium;
    Pair pair({.mr_mode = EACH_MR_MODE});
    const int file = memfd_create("dma-buf", MFD_CLOEXEC);
    REQUIRE(ftruncate(file, total) == 0);
    auto* base = static_cast<char*>(mmap(nullptr, total, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    REQUIRE(base != MAP_FAILED);
    DmaBuffer buffer{file, offset, medium, base};
    const fi_mr_attr attr = region_attributes(reinterpret_cast<const iovec&>(buffer), FI_HMEM_SYSTEM, 1);
    Handle<fid_mr> mr, refused;
    OK(fi_mr_regattr(pair.b.domain, &attr, mr_dmabuf, mr.out()));
    close(file);

    const Remote start = start_of(pair, mr, base + offset);
    CHECK(try_write(pair.a, start, medium) == succeeded);
    CHECK(try_write(pair.a, start + 1, medium, 2) == access_refused);
    CHECK(Buffer(base + offset, medium) == pattern(medium));
    OK(mr.close());
    buffer.fd = -1;
    CHECK(fi_mr_regattr(pair.b.domain, &attr, mr_dmabuf, refused.out()) == -FI_EINVAL);
    munmap(base, total);
}

TEST_CASE("an empty region takes an empty write and no other", "[memory]") {
    Pair pair({.mr_mode = EACH_MR_MODE});
    Buffer memory(small);
    const void* base = nullptr;
    Handle<fid_mr> mr;
    SECTION("at an address") {
        base = memory.data();
        OK(fi_mr_reg(pair.b.domain, base, 0, any_access, 0, 1, 0, mr.out(), nullptr));
    }
    SECTION("at null") { OK(fi_mr_reg(pair.b.domain, nullptr, 0, any_access, 0, 1, 0, mr.out(), nullptr)); }
    SECTION("of no parts") {
        OK(fi_mr_regv(pair.b.domain, nullptr, 0, any_access, 0, 1, 0, mr.out(), nullptr));
    }
    CHECK(try_write(pair.a, start_of(pair, mr, base), 0) == succeeded);
    CHECK(try_write(pair.a, start_of(pair, mr, base), 1) == access_refused);
    CHECK(memory.untouched());
}

TEST_CASE("100,000 regions can be open at once", "[memory][long]") {
    constexpr size_t count = 100'000, size = 8;
    Pair pair({.mr_mode = EACH_MR_MODE});
    Buffer memory = pattern(count * size);
    std::deque<Region> regions;
    for (size_t i = 0; i < count; ++i) regions.emplace_back(pair.b, &memory[i * size], size);
    for (size_t i = 0; i < count; i += count / 9) {
        Buffer in(size);
        pair.a.read(in, regions[i].at(pair.to_b));
        pair.a.done(&in);
        CHECK(in == memory.slice(i * size, size));
        CHECK(try_write(pair.a, regions[i].at(pair.to_b) + 1, size) == access_refused);
    }
}

TEST_CASE("a range that wraps, or too many ranges, cannot be registered", "[memory][bad input]") {
    Node node({.mr_mode = EACH_MR_MODE});
    Buffer memory(small);
    Handle<fid_mr> mr;
    CHECK(fi_mr_reg(node.domain, memory.data(), SIZE_MAX, any_access, 0, 1, 0, mr.out(), nullptr) ==
          -FI_EINVAL);
    const auto parts = memory.split(node.info->domain_attr->mr_iov_limit + 1);
    CHECK(fi_mr_regv(node.domain, parts.data(), parts.size(), any_access, 0, 1, 0, mr.out(), nullptr) ==
          -FI_EINVAL);
    CHECK(fi_mr_regv(node.domain, parts.data(), 1, any_access, 0, 1, 0, mr.out(), nullptr) == 0);
}

TEST_CASE("the heap is aligned, zeroed, private and registered, until it closes", "[memory]") {
    constexpr size_t size = 3 * MiB + 1;
    Pair pair({.mr_mode = EACH_MR_MODE});
    void* base = nullptr;
    Handle<fid_mr> mr;
    OK(heap_of(pair.b).open(pair.b.domain, size, any_access, 7, 0, &base, mr.out(), context(1)));
    CHECK(mr.id()->context == context(1));
    CHECK(reinterpret_cast<uintptr_t>(base) % (2 * MiB) == 0);
    CHECK(reap(spawn([&] { memset(base, 1, size); })) == 0);
    const Buffer at_first(base, size);
    CHECK(std::count(at_first.begin(), at_first.end(), 0) == size);

    const Remote start = start_of(pair, mr, base);
    CHECK(try_write(pair.a, start, size) == succeeded);
    CHECK(Buffer(base, size) == pattern(size));
    CHECK(try_write(pair.a, start + size, 1) == access_refused);

    CHECK(is_mapped(base));
    OK(mr.close());
    CHECK_FALSE(is_mapped(base));
    CHECK(try_write(pair.a, start, medium) == access_refused);
}

TEST_CASE("a heap that is too large, or whose key is in use, is refused", "[memory][bad input]") {
    Node node;
    const auto open = [&](size_t size, Handle<fid_mr>& mr) {
        void* base = nullptr;
        return heap_of(node).open(node.domain, size, any_access, 7, 0, &base, mr.out(), nullptr);
    };
    Handle<fid_mr> holder, rival;
    CHECK(open(SIZE_MAX, holder) == -FI_ENOMEM);
    CHECK(open(MiB, holder) == 0);
    CHECK(open(MiB, rival) == -FI_ENOKEY);
}

TEST_CASE("a buffer that is remapped between transfers gives its new bytes", "[memory]") {
    std::optional<Setting> no_cache;
    if (GENERATE(false, true)) no_cache.emplace("FI_SRD_MR_CACHE_BYTES", "0");
    Pair pair;
    Pages out(large), in(large);
    for (uint64_t round = 0; round < 4; ++round) {
        const Buffer wanted = pattern(large, round);
        out.remap();
        in.remap();
        memcpy(out.data(), wanted.data(), large);
        POST(fi_recv(pair.b.ep, in.data(), large, nullptr, FI_ADDR_UNSPEC, &in));
        POST(fi_send(pair.a.ep, out.data(), large, nullptr, pair.to_b, &out));
        pair.a.done(&out);
        pair.b.done(&in);
        CHECK(Buffer(in.data(), large) == wanted);
    }
}

TEST_CASE("closing a region ends its transfer, whole or with an error", "[memory][bad input]") {
    const Kind kind = GENERATE(Kind::host, Kind::overridden);
    const Transfer transfer = GENERATE(Transfer::send, Transfer::write, Transfer::read);
    const bool closes_source = GENERATE(true, false);
    const size_t size = GENERATE(+medium, +large);
    HmemPair pair(kind, {.mr_mode = EACH_MR_MODE});
    const Buffer wanted = pattern(size), other = pattern(size, 2);

    // The first round closes before the two have met.
    for (const int polls : {0, 0, 1, 2, 5}) {
        CAPTURE(kind, transfer, closes_source, size, pair.a.options.mr_mode, polls);
        Memory source(pair.a, kind, wanted), sink(pair.b, kind, Buffer(size));
        Memory& closed = closes_source ? source : sink;
        start(transfer, pair, source, sink);
        for (int poll = 0; poll < polls; ++poll) Node::poll_all();
        OK(closed.mr.close());
        const Buffer at_close = sink.contents();
        closed.fill(other);  // A later read would deliver this, and a later write would spoil it.

        std::optional<Completion> sent, received;
        if (transfer == Transfer::send && closes_source) {
            sent = pair.a.result(&source);
            if (sent->err == FI_ECANCELED) OK(fi_cancel(pair.b.ep.id(), &sink));  // It never left.
        }
        if (transfer != Transfer::write) received = pair.b.result(&sink);
        if (transfer == Transfer::send && !closes_source && received->err == FI_ECANCELED) {
            // The message had not met the receive, so it goes to the next.
            Buffer spare(size);
            POST(fi_recv(pair.b.ep, spare.data(), size, nullptr, FI_ADDR_UNSPEC, &spare));
            pair.b.done(&spare);
            pair.a.done(&source);
            CHECK(spare == wanted);
        } else if (transfer != Transfer::read && !sent) {
            sent = pair.a.result(&source);
        }
        CHECK(works(pair.a, pair.to_b, pair.b));

        const bool whole = (closes_source ? sink.contents() : at_close) == wanted;
        if (received) CHECK((whole || received->err != 0));
        // A sender has finished with a message that is not large as soon as it has left.
        if (sent && (transfer == Transfer::write || size == large)) CHECK((whole || sent->err != 0));
        CHECK(closed.contents() == other);
    }
}
