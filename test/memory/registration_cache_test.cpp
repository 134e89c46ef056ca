// io_uring's buffer registration stands in for a NIC's, so that a stale registration really gives stale
// bytes.
#include "memory/registration_cache.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <atomic>
#include <functional>
#include <thread>

#include "io_uring_registrar.hpp"
#include "memory/huge_mapping.hpp"
#include "memory/process.hpp"
#include "memory/unmap_monitor.hpp"
#include "support/catch.hpp"

namespace srd::test {
namespace {

using bench::IoUringRegistrar;

const std::size_t page = page_size();
constexpr CacheLimits roomy{.count = 16, .bytes = 64 * MiB};

#define SKIP_IF_REFUSED()                                                 \
    try {                                                                 \
        const IoUringRegistrar probe;                                     \
        UnmapMonitor::of_this_process();                                  \
    } catch (const Error& refusal) {                                      \
        SKIP_BECAUSE(std::string("this host refuses ") + refusal.what()); \
    }

struct Pages {
    explicit Pages(std::size_t count) : mapping(count * page) {}
    MutableBytes at(std::size_t first, std::size_t count = 1) const {
        return {mapping.as<std::byte>() + first * page, count * page};
    }

    Mapping mapping;
};

struct Rig {
    explicit Rig(CacheLimits limits = roomy, std::uint32_t capacity = 64)
        : device(capacity), cache(with_cache(device, limits)) {}

    SharedRegistration get(MutableBytes memory, Rights rights = {}) {
        return (cache ? *cache : device).register_memory(memory, rights);
    }

    bool hits(MutableBytes memory, Rights rights = {}) {
        const std::size_t before = device.registrations_made();
        get(memory, rights);
        return device.registrations_made() == before;
    }

    // Writes a new value at the end of `memory`, and has the device read it back.
    bool sends_new_bytes(MutableBytes memory) {
        memory.back() = std::byte{++value};
        return device.read_pinned(*get(memory), &memory.back()) == memory.back();
    }

    IoUringRegistrar device;
    std::unique_ptr<Registrar> cache;
    std::uint8_t value = 0;
};

class SilentMonitor final : public UnmapMonitor {
    bool watch(AddressRange /*pages*/) override { return true; }
    void unwatch(AddressRange /*pages*/) override {}
    bool catch_up() override { return true; }
    std::optional<AddressRange> next_change(Cursor& /*cursor*/) override { return std::nullopt; }
};

bool is_watched(MutableBytes memory) { return has_vm_flag(memory.data(), "uw"); }

void map_over(MutableBytes memory) {
    const void* mapped = ::mmap(memory.data(), memory.size(), PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    checked(mapped == MAP_FAILED ? -1 : 0, "mmap");
}

void unmap_and_map(MutableBytes memory) {
    checked(::munmap(memory.data(), memory.size()), "munmap");
    map_over(memory);
}

void move(MutableBytes from, MutableBytes to, int flags = 0) {
    const long moved = ::syscall(SYS_mremap, from.data(), from.size(), to.size(),
                                 MREMAP_MAYMOVE | MREMAP_FIXED | flags, to.data());
    checked(moved, "mremap");
}

struct Replacement {
    const char* name;
    void (*apply)(MutableBytes two_pages);
};

const Replacement replacements[] = {
    {"munmap", unmap_and_map},
    {"munmap of a part", [](MutableBytes memory) { unmap_and_map(memory.last(page)); }},
    {"mmap over it", map_over},
    {"MADV_DONTNEED", [](MutableBytes memory) { ::madvise(memory.data(), memory.size(), MADV_DONTNEED); }},
    {"mremap away",
     [](MutableBytes memory) {
         const Pages elsewhere(2);
         move(memory, elsewhere.at(0, 2));
         map_over(memory);
     }},
    {"mremap away, leaving the mapping",
     [](MutableBytes memory) { move(memory, Pages(2).at(0, 2), MREMAP_DONTUNMAP); }},
    {"mremap over it", [](MutableBytes memory) { move(Pages(2).at(0, 2), memory, MREMAP_DONTUNMAP); }},
    {"mremap to shrink it",
     [](MutableBytes memory) {
         checked(::syscall(SYS_mremap, memory.data(), memory.size(), page, 0), "mremap");
         map_over(memory.last(page));
     }},
};

TEST_CASE("replaced pages give the new bytes, unless invalidation is switched off", "[memory]") {
    SKIP_IF_REFUSED();
    const Replacement replacement = GENERATE(from_range(std::begin(replacements), std::end(replacements)));
    const std::string cache = GENERATE("on", "off", "never told");
    CAPTURE(replacement.name, cache);
    SilentMonitor silent;
    Rig rig;
    if (cache == "off") rig.cache = nullptr;
    if (cache == "never told") rig.cache = with_cache(rig.device, roomy, silent);
    const Pages pages(2);

    REQUIRE(rig.sends_new_bytes(pages.at(0, 2)));
    for (int round = 0; round < 3; ++round) {
        CHECK(rig.hits(pages.at(0, 2)) == (cache != "off"));
        replacement.apply(pages.at(0, 2));
        CHECK(rig.sends_new_bytes(pages.at(0, 2)) == (cache != "never told"));
    }
}

TEST_CASE("pages given back with brk give the new bytes", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const auto top = reinterpret_cast<std::uintptr_t>(::sbrk(0));
    const MutableBytes memory{reinterpret_cast<std::byte*>(round_up(top, page)), page};
    REQUIRE(::brk(memory.data() + page) == 0);
    const bool cached = rig.sends_new_bytes(memory) && rig.hits(memory);
    if (::sbrk(0) != memory.data() + page) SKIP_BECAUSE("malloc moved the break meanwhile");
    const bool replaced = ::brk(memory.data()) == 0 && ::brk(memory.data() + page) == 0;
    REQUIRE((cached && replaced));
    CHECK(rig.sends_new_bytes(memory));
}

TEST_CASE("memory with a file behind it is never cached", "[memory]") {
    SKIP_IF_REFUSED();
    const int sharing = GENERATE(MAP_SHARED, MAP_PRIVATE);
    const std::size_t anonymous_pages = GENERATE(0, 4);
    Rig rig;
    const Pages pages(anonymous_pages + 1);
    const MutableBytes all = pages.at(0, anonymous_pages + 1), last = all.last(page);
    const Descriptor file(::memfd_create("test", MFD_CLOEXEC));
    const auto resize = [&](std::size_t size) { checked(::ftruncate(file.get(), size), "ftruncate"); };
    resize(page);
    REQUIRE(::mmap(last.data(), page, PROT_READ | PROT_WRITE, sharing | MAP_FIXED, file.get(), 0) ==
            last.data());

    CHECK(rig.sends_new_bytes(all));
    CHECK(rig.device.registrations_held() == 0);
    CHECK_FALSE(is_watched(all));
    resize(0);  // which the kernel reports to nobody
    resize(page);
    CHECK(rig.sends_new_bytes(all));
    if (sharing == MAP_SHARED) {
        REQUIRE(::madvise(last.data(), page, MADV_REMOVE) == 0);
        CHECK(rig.sends_new_bytes(all));
    }
}

TEST_CASE("a range that spans several private mappings is cached", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(7);
    REQUIRE(::madvise(pages.at(2).data(), page, MADV_DONTDUMP) == 0);
    rig.get(pages.at(0, 7));
    CHECK(rig.hits(pages.at(0, 7)));
}

TEST_CASE("another userfaultfd's memory is registered uncached, and stays its own", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig({.count = 1, .bytes = MiB});
    const Pages pages(1);
    rig.get(pages.at(0));
    map_over(pages.at(0));
    const Descriptor other(static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY)));
    uffdio_api api{.api = UFFD_API};
    uffdio_register claim{{reinterpret_cast<std::uintptr_t>(pages.at(0).data()), page},
                          UFFDIO_REGISTER_MODE_WP};
    REQUIRE(::ioctl(other.get(), UFFDIO_API, &api) == 0);
    REQUIRE(::ioctl(other.get(), UFFDIO_REGISTER, &claim) == 0);

    CHECK(rig.sends_new_bytes(pages.at(0)));
    CHECK(rig.device.registrations_held() == 0);
    CHECK(is_watched(pages.at(0)));
}

TEST_CASE("a registration serves its parts, but a remote key opens only what was asked", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(4);
    rig.get(pages.at(1));
    rig.get(pages.at(0, 3));
    CHECK(rig.device.registrations_held() == 1);
    CHECK(rig.hits(pages.at(0)));
    CHECK(rig.hits(pages.at(2).subspan(5, 9)));
    CHECK_FALSE(rig.hits(pages.at(2, 2)));
    CHECK_FALSE(rig.hits(pages.at(0), {.local_write = true}));

    const Rights remote{.remote_read = true};
    CHECK_FALSE(rig.hits(pages.at(0, 3), remote));
    CHECK_FALSE(rig.hits(pages.at(0), remote));
    CHECK(rig.hits(pages.at(0, 3), remote));
    CHECK(rig.hits(pages.at(0), remote));
    CHECK_FALSE(rig.hits(pages.at(0), {.remote_read = true, .remote_write = true}));
}

TEST_CASE("a registration that is retired, or outlives the cache, ends with its last user", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(1);
    SharedRegistration held = rig.get(pages.at(0));
    SECTION("retired") { rig.cache->retire(*held); }
    SECTION("outliving") { rig.cache = nullptr; }
    CHECK_FALSE(is_watched(pages.at(0)));
    CHECK(rig.device.registrations_held() == 1);
    held = nullptr;
    CHECK(rig.device.registrations_held() == 0);
}

TEST_CASE("either limit evicts the least recently used of what is not in use", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig(GENERATE(CacheLimits{2, MiB}, CacheLimits{16, 2 * page}));
    const Pages pages(3);
    rig.get(pages.at(0));
    rig.get(pages.at(1));
    rig.get(pages.at(0));
    rig.get(pages.at(2));
    CHECK(rig.device.registrations_held() == 2);
    CHECK_FALSE(is_watched(pages.at(1)));
    CHECK(rig.hits(pages.at(0)));
    CHECK(rig.hits(pages.at(2)));

    const SharedRegistration in_use[] = {rig.get(pages.at(0)), rig.get(pages.at(2))};
    CHECK(rig.sends_new_bytes(pages.at(1)));
    CHECK(rig.device.registrations_held() == std::size(in_use));
    CHECK_FALSE(is_watched(pages.at(1)));
}

TEST_CASE("a range above the byte limit evicts nothing", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig({.count = 16, .bytes = page});
    const Pages pages(3);
    rig.get(pages.at(0));
    rig.get(pages.at(1, 2));
    CHECK(rig.device.registrations_held() == 1);
    CHECK(rig.hits(pages.at(0)));
}

TEST_CASE("a full device is given back what is not in use", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig(roomy, 2);
    const Pages pages(3);
    const SharedRegistration first = rig.get(pages.at(0));
    rig.get(pages.at(1));
    const SharedRegistration second = rig.get(pages.at(2));
    CHECK_THROWS_AS(rig.get(pages.at(1)), Error);
    CHECK_FALSE(is_watched(pages.at(1)));
    CHECK(rig.get(pages.at(0)) == first);
}

TEST_CASE("there is no cache with a limit of 0, or for a device that does not pin", "[memory]") {
    struct Device : Registrar {
        const char* name() const override { return "test"; }
        bool pins() const override { return pinning; }
        SharedRegistration register_memory(MutableBytes /*memory*/, Rights /*rights*/) override { return {}; }
        bool pinning = true;
    } device;
    CHECK(with_cache(device, {0, MiB}) == nullptr);
    CHECK(with_cache(device, {1, 0}) == nullptr);
    device.pinning = false;
    CHECK(with_cache(device, roomy) == nullptr);
}

TEST_CASE("caches that overlap keep each other's watches", "[memory]") {
    SKIP_IF_REFUSED();
    Rig narrow, wide;
    const Pages pages(3);
    REQUIRE(narrow.sends_new_bytes(pages.at(1)));
    wide.get(pages.at(0, 3));
    wide.cache = nullptr;
    CHECK_FALSE(is_watched(pages.at(0)));
    CHECK_FALSE(is_watched(pages.at(2)));
    CHECK(narrow.hits(pages.at(1)));
    map_over(pages.at(1));
    CHECK(narrow.sends_new_bytes(pages.at(1)));
}

TEST_CASE("a cache that has fallen far behind misses no change", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(2);
    REQUIRE(rig.sends_new_bytes(pages.at(0)));
    rig.get(pages.at(1));
    map_over(pages.at(0));
    for (int change = 0; change < 1500; ++change) ::madvise(pages.at(1).data(), page, MADV_DONTNEED);
    CHECK(rig.sends_new_bytes(pages.at(0)));
    CHECK(rig.hits(pages.at(0)));
}

// The new page is in place, and can be sent, before the call that put it there has had its event read.
TEST_CASE("a page that another thread is still remapping gives the new bytes", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(1);
    const MutableBytes memory = pages.at(0);
    int stale = 0;
    for (int round = 0; round < 300; ++round) {
        rig.value = 0;
        stale += !rig.sends_new_bytes(memory);
        const std::jthread remapper([&] {
            ::syscall(SYS_mmap, memory.data(), page, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        });
        while (std::atomic_ref(memory.back()).load() != std::byte{0}) std::this_thread::yield();
        stale += !rig.sends_new_bytes(memory);
    }
    CHECK(stale == 0);
}

TEST_CASE("threads with a cache each remap at once", "[memory][threads]") {
    SKIP_IF_REFUSED();
    std::atomic<int> stale = 0;
    const auto churn = [&] {
        Rig rig;
        const Pages pages(1);
        for (int round = 0; round < 300; ++round) {
            stale += !rig.sends_new_bytes(pages.at(0));
            map_over(pages.at(0));
        }
    };
    { const std::jthread threads[] = {std::jthread(churn), std::jthread(churn), std::jthread(churn)}; }
    CHECK(stale == 0);
}

// It pins nothing, and any thread may call it.
struct Bookkeeper : Registrar {
    const char* name() const override { return "test"; }
    bool pins() const override { return true; }
    SharedRegistration register_memory(MutableBytes memory, Rights /*rights*/) override {
        if (meanwhile) std::exchange(meanwhile, {})();
        ++live;
        return {new Registration{memory}, [this](const Registration* ended) {
                    --live;
                    delete ended;
                }};
    }

    std::function<void()> meanwhile;  // for the next registration
    std::atomic<std::size_t> live = 0;
};

TEST_CASE("threads share a cache, which keeps within its limit", "[memory][threads]") {
    SilentMonitor monitor;
    Bookkeeper device;
    const auto cache = with_cache(device, {.count = 4, .bytes = roomy.bytes}, monitor);
    const Pages pages(8);
    std::atomic<int> wrong = 0;
    const auto churn = [&] {
        for (std::size_t round = 0; round < 3000; ++round) {
            const MutableBytes memory = pages.at(round * round % 7);
            const SharedRegistration registration =
                cache->register_memory(memory, {.local_write = round % 3 == 0});
            wrong += registration->memory.data() != memory.data();
            if (round % 50 == 0) cache->retire(*registration);
        }
    };
    { const std::jthread threads[] = {std::jthread(churn), std::jthread(churn), std::jthread(churn)}; }
    CHECK(wrong == 0);
    CHECK(device.live > 0);
    CHECK(device.live <= 4);
}

TEST_CASE("pages replaced while they are registered are not cached, though another caller hears of it",
          "[memory][threads]") {
    SKIP_IF_REFUSED();
    Bookkeeper device;
    const auto cache = with_cache(device, roomy);
    const Pages pages(1), others(1);
    const bool replaced = GENERATE(false, true);
    device.meanwhile = [&] {
        if (replaced) map_over(pages.at(0));
        std::thread([&] { cache->register_memory(others.at(0), {}); }).join();
    };
    const SharedRegistration first = cache->register_memory(pages.at(0), {});
    CHECK((cache->register_memory(pages.at(0), {}) != first) == replaced);
}

TEST_CASE("a forked child gets no stale page, and leaves its parent's watches alone", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(1);
    REQUIRE(rig.sends_new_bytes(pages.at(0)));

    // The child would share the first rig's ring, so what it releases must not be that ring's.
    Bookkeeper device;
    const Pages others(1);
    auto inherited = with_cache(device, roomy);
    const SharedRegistration parents = inherited->register_memory(others.at(0), {});

    CHECK(in_child([&] {
              const bool off = inherited->register_memory(others.at(0), {}) != parents;
              inherited = nullptr;
              Rig own;
              const bool cached = own.sends_new_bytes(pages.at(0)) && own.hits(pages.at(0));
              map_over(pages.at(0));
              return off && cached && own.sends_new_bytes(pages.at(0));
          }) == Outcome::passed);
    CHECK(is_watched(others.at(0)));
    CHECK(rig.hits(pages.at(0)));
    CHECK(rig.sends_new_bytes(pages.at(0)));
    map_over(pages.at(0));
    CHECK(rig.sends_new_bytes(pages.at(0)));
}

TEST_CASE("without privileges, the cache gives way to RLIMIT_MEMLOCK", "[memory]") {
    SKIP_IF_REFUSED();
    const Outcome outcome = in_child([]() -> std::optional<bool> {
        // The kernel counts by user, so a user of our own starts from nothing.
        const rlimit limit{64 * page, 64 * page};
        if (::setrlimit(RLIMIT_MEMLOCK, &limit) != 0 || ::setuid(60'000 + ::getpid() % 5000) != 0)
            return std::nullopt;
        Rig rig;
        const Pages pages(80);
        rig.get(pages.at(0, 40));
        const bool cached = rig.hits(pages.at(0, 40));
        const SharedRegistration in_use = rig.get(pages.at(40, 40));
        try {
            rig.get(pages.at(0, 40));
            return false;
        } catch (const Error& error) {
            return cached && error.code() == FI_ENOMEM;
        }
    });
    if (outcome == Outcome::skipped) SKIP_BECAUSE("only root can become a user with nothing pinned");
    CHECK(outcome == Outcome::passed);
}

}  // namespace
}  // namespace srd::test
