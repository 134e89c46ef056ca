// Regions whose memory does not bear what their access bits grant.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "harness/harness.hpp"

namespace {

// A good stretch, one that is spoilt, and another good one.
class Stretches {
public:
    enum Flaw { read_only, no_access, unmapped, beyond_its_file };
    static constexpr size_t each = 128 * KiB;

    explicit Stretches(Flaw flaw) {
        if (flaw == read_only) mprotect(middle(), each, PROT_READ);
        if (flaw == no_access) mprotect(middle(), each, PROT_NONE);
        if (flaw == unmapped) munmap(middle(), each);
        if (flaw != beyond_its_file) return;
        const int empty = memfd_create("empty", MFD_CLOEXEC);
        if (mmap(middle(), each, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, empty, 0) == MAP_FAILED)
            fail("cannot map a file");
        close(empty);
    }
    Stretches(const Stretches&) = delete;
    ~Stretches() { munmap(start, 3 * each); }

    uint8_t* middle() const { return start + each; }

    uint8_t* const start = static_cast<uint8_t*>(
        mmap(nullptr, 3 * each, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

}  // namespace

TEST_CASE("a peer's access to memory that does not allow it fails, and harms nothing",
          "[protected][bad input]") {
    if (on_accelerator()) SKIP_BECAUSE("it is about host memory");
    // In another process, where nothing else maps memory and so fills the hole.
    Process target;
    Node node;
    const fi_addr_t peer = target.connect(node);
    try_write(node, target.memory(peer), large);
    try_read(node, target.memory(peer), large);
    for (const auto flaw :
         {Stretches::read_only, Stretches::no_access, Stretches::beyond_its_file, Stretches::unmapped}) {
        CAPTURE(flaw);
        const uint64_t key = target.run([=](Child& child) {
            static std::deque<Stretches> memory;
            static std::deque<Region> regions;
            return regions.emplace_back(child.node, memory.emplace_back(flaw).start, 3 * Stretches::each)
                .at(0)
                .key;
        });
        const Remote good{peer, 0, key}, bad = good + Stretches::each;
        const Outcome of_reads = flaw == Stretches::read_only ? succeeded : access_refused;

        // The second time, the region has been used enough to be looked at as a whole.
        for (int round = 0; round < 2; ++round) {
            for (const size_t size : {small, medium, Stretches::each}) {
                CAPTURE(round, size);
                CHECK(try_write(node, bad, size) == access_refused);
                CHECK(try_write(node, good + (Stretches::each - size + 1), size) == access_refused);
                CHECK(try_read(node, bad, size) == of_reads);
            }
            uint64_t fetched = 0;
            node.fetch_add(fetched, bad);
            CHECK(node.result(&fetched) == access_refused);
            for (const fi_datatype type : {FI_UINT64, FI_LONG_DOUBLE, FI_DOUBLE_COMPLEX}) {
                Buffer wide(16);
                POST(fi_fetch_atomic(node.ep, nullptr, 1, nullptr, wide.data(), nullptr, peer, bad.addr, key,
                                     type, FI_ATOMIC_READ, &wide));
                CHECK(node.result(&wide) == of_reads);
            }

            Buffer out(8);
            const int writes = round == 0 ? 64 : 1;
            for (int turn = 0; turn < writes; ++turn) node.write(out, bad + Stretches::each);
            for (int turn = 0; turn < writes; ++turn) node.done(&out);
        }
        Buffer first(Stretches::each);
        node.read(first, good);
        node.done(&first);
        CHECK(std::count(first.begin(), first.end(), 0) == std::ssize(first));
    }
}

TEST_CASE("read-only memory that is promised to be allocated is refused, or else its writes are",
          "[protected][bad input]") {
    if (on_accelerator()) SKIP_BECAUSE("it is about host memory");
    Pair pair({.mr_mode = basic_mr_mode});
    const Stretches memory(Stretches::read_only);
    Handle<fid_mr> mr;
    const int result =
        fi_mr_reg(pair.b.domain, memory.middle(), small, FI_REMOTE_WRITE, 0, 0, 0, mr.out(), nullptr);
    const Remote to{pair.to_b,
                    pair.b.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? uintptr_t(memory.middle()) : 0};
    CHECK((result == -FI_EFAULT ||
           try_write(pair.a, {to.peer, to.addr, fi_mr_key(mr)}, small) == access_refused));
}

TEST_CASE("a region may cover the whole address space", "[protected]") {
    if (on_accelerator()) SKIP_BECAUSE("it is about host memory");
    Pair pair;
    const Region everything(pair.b, nullptr, UINT64_MAX);
    Buffer memory(small);
    CHECK(try_write(pair.a, everything.at(pair.to_b) + uintptr_t(memory.data()), small) == succeeded);
    CHECK(memory == pattern(small));
    CHECK(try_write(pair.a, everything.at(pair.to_b), small) == access_refused);
    CHECK(try_read(pair.a, everything.at(pair.to_b) + (UINT64_MAX - small), small) == access_refused);
}
