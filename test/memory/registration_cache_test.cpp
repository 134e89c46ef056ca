// io_uring's buffer registration stands in for a NIC's, so that a stale registration really gives stale
// bytes.
#include "memory/registration_cache.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <atomic>
#include <functional>
#include <thread>

#include "io_uring_registrar.hpp"
#include "memory/huge_mapping.hpp"
#include "memory/page_map.hpp"
#include "memory/process.hpp"
#include "support/catch.hpp"

namespace srd::test {
namespace {

using bench::IoUringRegistrar;

const std::size_t page = page_size();
constexpr CacheLimits roomy{.count = 16, .bytes = 64 * MiB};

#define SKIP_IF_REFUSED()                                                  \
    try {                                                                  \
        const IoUringRegistrar probe;                                      \
        PageMap::with_frames();                                            \
    } catch (const Error& refusal) {                                       \
        SKIP_BECAUSE(std::string("this host refuses: ") + refusal.what()); \
    }

struct Pages {
    explicit Pages(std::size_t count) : mapping(count * page) {
        std::memset(mapping.as<void>(), 0, count * page);
    }
    MutableBytes at(std::size_t first, std::size_t count = 1) const {
        return {mapping.as<std::byte>() + first * page, count * page};
    }

    Mapping mapping;
};

// Registers until the cache has it, which any page fault meanwhile prevents. Null if it never does.
SharedRegistration cached_by(Registrar& cache, MutableBytes memory, Rights rights = {}) {
    for (int tries = 0; tries < 20; ++tries) {
        SharedRegistration registration = cache.register_memory(memory, rights);
        if (registration.use_count() > 1) return registration;
    }
    return nullptr;
}

bool soon(auto condition) {
    const Time deadline = Clock::now() + 20s;
    while (!condition() && Clock::now() < deadline) std::this_thread::sleep_for(2ms);
    return condition();
}

struct Rig {
    explicit Rig(CacheLimits limits = roomy, std::uint32_t capacity = 64)
        : device(capacity), cache(with_cache(device, limits)) {}

    SharedRegistration get(MutableBytes memory, Rights rights = {}) {
        return (cache ? *cache : device).register_memory(memory, rights);
    }

    bool keeps(MutableBytes memory, Rights rights = {}) {
        return cache && cached_by(*cache, memory, rights) && hits(memory, rights);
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

void attach_over(MutableBytes memory) {
    const int segment = checked(::shmget(IPC_PRIVATE, memory.size(), 0600), "shmget");
    const void* attached = ::shmat(segment, memory.data(), SHM_REMAP);
    ::shmctl(segment, IPC_RMID, nullptr);
    checked(attached == memory.data() ? 0 : -1, "shmat");
}

// Linux has had guards since 6.13.
void guard_and_clear(MutableBytes memory) {
    constexpr int install = 102, remove = 103;
    if (::madvise(memory.data(), memory.size(), install) != 0) return map_over(memory);
    checked(::madvise(memory.data(), memory.size(), remove), "MADV_GUARD_REMOVE");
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
    {"mremap to swap its pages",
     [](MutableBytes memory) {
         const Pages spare(1);
         move(memory.first(page), spare.at(0), MREMAP_DONTUNMAP);
         move(memory.last(page), memory.first(page), MREMAP_DONTUNMAP);
         move(spare.at(0), memory.last(page), MREMAP_DONTUNMAP);
     }},
    {"shmat over it", attach_over},
    {"shmat over it, then mmap",
     [](MutableBytes memory) {
         attach_over(memory);
         map_over(memory);
     }},
    {"MADV_GUARD_INSTALL", guard_and_clear},
};

TEST_CASE("replaced pages give the new bytes, where the old registration would not", "[memory]") {
    SKIP_IF_REFUSED();
    const Replacement replacement = GENERATE(from_range(std::begin(replacements), std::end(replacements)));
    CAPTURE(replacement.name);
    Rig rig;
    for (int round = 0; round < 3; ++round) {
        const Pages pages(2);
        const MutableBytes memory = pages.at(0, 2);
        REQUIRE(rig.keeps(memory));
        const SharedRegistration old = rig.get(memory);
        replacement.apply(memory);
        CHECK(rig.sends_new_bytes(memory));
        CHECK(rig.device.read_pinned(*old, &memory.back()) != memory.back());
    }
}

TEST_CASE("one replaced page is noticed anywhere in a long range", "[memory]") {
    SKIP_IF_REFUSED();
    const std::size_t replaced = GENERATE(1, 511, 512, 1099);
    Rig rig;
    const Pages pages(1100);
    REQUIRE(rig.keeps(pages.at(0, 1100)));
    CHECK(rig.hits(pages.at(replaced - 1, 2).subspan(page - 1, 2)));
    map_over(pages.at(replaced));
    pages.at(replaced)[0] = std::byte{1};
    CHECK_FALSE(rig.hits(pages.at(0, 1100)));
}

TEST_CASE("a mapping can grow although a part of it is cached", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(8), grown(16);
    // These join into one mapping again only if nothing has marked either.
    const bool in_two_steps = GENERATE(false, true);
    if (in_two_steps) REQUIRE(::mprotect(pages.at(4).data(), 4 * page, PROT_NONE) == 0);
    REQUIRE(rig.keeps(pages.at(1, 2)));
    REQUIRE(::mprotect(pages.at(4).data(), 4 * page, PROT_READ | PROT_WRITE) == 0);
    CHECK_NOTHROW(move(pages.at(0, 8), grown.at(0, 16)));
    map_over(pages.at(0, 8));
}

TEST_CASE("pages that have gone are released with no further call, and the others stay", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages stays(1), pages(2 * std::size(replacements));
    REQUIRE(rig.keeps(stays.at(0)));
    for (std::size_t index = 0; index < std::size(replacements); ++index)
        REQUIRE(rig.keeps(pages.at(2 * index, 2)));
    for (std::size_t index = 0; index < std::size(replacements); ++index)
        replacements[index].apply(pages.at(2 * index, 2));
    CHECK(soon([&] { return rig.device.registrations_held() == 1; }));
    CHECK(rig.hits(stays.at(0)));
}

TEST_CASE("what is not used for long is released, and the cache then fills again", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig({.count = 1, .bytes = MiB, .idle = 1ms});
    const Pages pages(1);
    for (int round = 0; round < 2; ++round) {
        REQUIRE(cached_by(*rig.cache, pages.at(0)));
        CHECK(soon([&] { return rig.device.registrations_held() == 0; }));
    }
}

TEST_CASE("pages given back with brk give the new bytes", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const auto top = reinterpret_cast<std::uintptr_t>(::sbrk(0));
    const MutableBytes memory{reinterpret_cast<std::byte*>(round_up(top, page)), page};
    REQUIRE(::brk(memory.data() + page) == 0);
    const bool cached = rig.sends_new_bytes(memory) && rig.keeps(memory);
    if (::sbrk(0) != memory.data() + page) SKIP_BECAUSE("malloc moved the break meanwhile");
    const bool replaced = ::brk(memory.data()) == 0 && ::brk(memory.data() + page) == 0;
    REQUIRE((cached && replaced));
    CHECK(rig.sends_new_bytes(memory));
}

TEST_CASE("memory with a file behind it gives the new bytes, and is not cached if it is shared", "[memory]") {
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
    CHECK(rig.keeps(all) == (sharing == MAP_PRIVATE));
    resize(0);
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
    CHECK(rig.keeps(pages.at(0, 7)));
}

TEST_CASE("a registration serves its parts, but a remote key opens only what was asked", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(4);
    REQUIRE(rig.keeps(pages.at(1)));
    REQUIRE(rig.keeps(pages.at(0, 3)));
    CHECK(rig.device.registrations_held() == 1);
    CHECK(rig.hits(pages.at(0)));
    CHECK(rig.hits(pages.at(2).subspan(5, 9)));
    CHECK_FALSE(rig.hits(pages.at(2, 2)));
    CHECK_FALSE(rig.hits(pages.at(0), {.local_write = true}));

    const Rights remote{.remote_read = true};
    CHECK_FALSE(rig.hits(pages.at(0, 3), remote));
    REQUIRE(rig.keeps(pages.at(0, 3), remote));
    CHECK_FALSE(rig.hits(pages.at(0), remote));
    REQUIRE(rig.keeps(pages.at(0), remote));
    CHECK(rig.hits(pages.at(0, 3), remote));
    CHECK(rig.hits(pages.at(0), remote));
    CHECK_FALSE(rig.hits(pages.at(0), {.remote_read = true, .remote_write = true}));
}

TEST_CASE("a registration that is retired, or outlives the cache, ends with its last user", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(1);
    SharedRegistration held = cached_by(*rig.cache, pages.at(0));
    REQUIRE(held);
    SECTION("retired") { rig.cache->retire(*held); }
    SECTION("outliving") { rig.cache = nullptr; }
    CHECK(rig.device.registrations_held() == 1);
    held = nullptr;
    CHECK(rig.device.registrations_held() == 0);
}

TEST_CASE("either limit evicts the least recently used of what is not in use", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig(GENERATE(CacheLimits{2, MiB}, CacheLimits{16, 2 * page}));
    const Pages pages(3);
    for (const std::size_t index : {0, 1, 0, 2}) REQUIRE(rig.keeps(pages.at(index)));
    CHECK(rig.device.registrations_held() == 2);
    CHECK(rig.hits(pages.at(0)));
    CHECK(rig.hits(pages.at(2)));

    const SharedRegistration in_use[] = {rig.get(pages.at(0)), rig.get(pages.at(2))};
    CHECK(rig.sends_new_bytes(pages.at(1)));
    CHECK(rig.device.registrations_held() == std::size(in_use));
}

TEST_CASE("a range above the byte limit evicts nothing", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig({.count = 16, .bytes = page});
    const Pages pages(3);
    REQUIRE(rig.keeps(pages.at(0)));
    rig.get(pages.at(1, 2));
    CHECK(rig.device.registrations_held() == 1);
    CHECK(rig.hits(pages.at(0)));
}

TEST_CASE("a full device is given back what is not in use", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig(roomy, 2);
    const Pages pages(3);
    const SharedRegistration first = cached_by(*rig.cache, pages.at(0));
    REQUIRE(rig.keeps(pages.at(1)));
    const SharedRegistration second = rig.get(pages.at(2));
    CHECK_THROWS_AS(rig.get(pages.at(1)), Error);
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

TEST_CASE("a page that another thread is still remapping gives the new bytes", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(1);
    const MutableBytes memory = pages.at(0);
    int stale = 0;
    for (int round = 0; round < 300; ++round) {
        rig.value = 0;
        stale += !rig.sends_new_bytes(memory) || !rig.keeps(memory);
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
        if (live++ >= capacity) {
            --live;
            if (on_refusal) on_refusal();
            refuse(FI_ENOMEM, "it is full");
        }
        return {new Registration{memory}, [this](const Registration* ended) {
                    if (on_release) on_release();
                    --live;
                    delete ended;
                }};
    }

    std::size_t capacity = SIZE_MAX;
    std::function<void()> on_refusal, on_release;
    std::atomic<std::size_t> live = 0;
};

TEST_CASE("threads share a cache, which keeps within its limit", "[memory][threads]") {
    SKIP_IF_REFUSED();
    Bookkeeper device;
    const Pages pages(8);
    const auto cache = with_cache(device, {.count = 4, .bytes = roomy.bytes});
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
    CHECK(cached_by(*cache, pages.at(7)));
    CHECK(device.live <= 4);
}

TEST_CASE("two threads that find the device full both get what the cache held", "[memory][threads]") {
    SKIP_IF_REFUSED();
    Bookkeeper device;
    const Pages pages(4);
    std::atomic<int> refusals = 0, served = 0;
    const auto cache = with_cache(device, roomy);
    REQUIRE((cached_by(*cache, pages.at(0)) && cached_by(*cache, pages.at(1))));
    device.capacity = 2;
    device.on_refusal = [&] {
        ++refusals;
        soon([&] { return refusals >= 2; });
    };
    // One is still releasing when the other finds nothing left to release.
    device.on_release = [] { std::this_thread::sleep_for(10ms); };
    SharedRegistration held[2];
    const auto ask = [&](std::size_t index) {
        try {
            held[index] = cache->register_memory(pages.at(2 + index), {});
            ++served;
        } catch (const Error&) {
        }
    };
    { const std::jthread threads[] = {std::jthread(ask, 0), std::jthread(ask, 1)}; }
    CHECK(served == 2);
}

// Does what another thread might, just before a page is pinned and just after.
struct Forwarding : Registrar {
    const char* name() const override { return "test"; }
    bool pins() const override { return true; }
    SharedRegistration register_memory(MutableBytes memory, Rights rights) override {
        if (before) before();
        SharedRegistration registration = ring->register_memory(memory, rights);
        if (after) after();
        return registration;
    }

    std::optional<IoUringRegistrar> ring{std::in_place};
    std::function<void()> before, after;
};

TEST_CASE("a page that is replaced while it is pinned is not cached, even if it comes back", "[memory]") {
    SKIP_IF_REFUSED();
    Forwarding racing;
    const auto cache = with_cache(racing, roomy);
    const Pages pages(1), aside(1);
    const MutableBytes memory = pages.at(0);
    SECTION("discarded") {
        racing.after = [&] {
            ::madvise(memory.data(), page, MADV_DONTNEED);
            memory[0] = std::byte{1};
        };
    }
    SECTION("and back") {
        racing.before = [&] { move(memory, aside.at(0), MREMAP_DONTUNMAP); };
        racing.after = [&] { move(aside.at(0), memory, MREMAP_DONTUNMAP); };
    }
    CHECK_FALSE(cached_by(*cache, memory));
    racing.before = racing.after = nullptr;
    memory[0] = std::byte{2};
    CHECK(racing.ring->read_pinned(*cache->register_memory(memory, {}), memory.data()) == memory[0]);
}

bool has_a_working_cache(MutableBytes memory) {
    Rig own;
    const bool cached = own.sends_new_bytes(memory) && own.keeps(memory);
    map_over(memory);
    return cached && own.sends_new_bytes(memory);
}

TEST_CASE("a forked child gets no stale page, and leaves its parent's cache alone", "[memory]") {
    SKIP_IF_REFUSED();
    Rig rig;
    const Pages pages(1), others(1);
    REQUIRE(rig.keeps(pages.at(0)));

    // The child would share the first rig's ring, so what it releases must not be that ring's.
    Bookkeeper device;
    auto inherited = with_cache(device, roomy);
    const SharedRegistration parents = cached_by(*inherited, others.at(0));
    REQUIRE(parents);

    CHECK(in_child([&] {
              const bool off = inherited->register_memory(others.at(0), {}) != parents;
              inherited = nullptr;
              return off && has_a_working_cache(pages.at(0));
          }) == Outcome::passed);
    CHECK(rig.sends_new_bytes(pages.at(0)));
    CHECK(rig.keeps(pages.at(0)));
    map_over(pages.at(0));
    CHECK(rig.sends_new_bytes(pages.at(0)));
}

TEST_CASE("a cache that a fork handler opens works", "[memory]") {
    SKIP_IF_REFUSED();
    CHECK(in_child([] {
              static bool worked = false;
              ::pthread_atfork(nullptr, nullptr, [] { worked = has_a_working_cache(Pages(1).at(0)); });
              return in_child([] { return worked; }) == Outcome::passed;
          }) == Outcome::passed);
}

TEST_CASE("the cache gives way to RLIMIT_MEMLOCK, and there is none without privileges", "[memory]") {
    SKIP_IF_REFUSED();
    const Outcome outcome = in_child([]() -> std::optional<bool> {
        // The kernel counts by user, so a user of our own starts from nothing.
        const rlimit limit{64 * page, 64 * page};
        Forwarding device;
        const auto cache = with_cache(device, roomy);
        if (::setrlimit(RLIMIT_MEMLOCK, &limit) != 0 || ::setuid(60'000 + ::getpid() % 5000) != 0 ||
            ::prctl(PR_SET_DUMPABLE, 1) != 0)
            return std::nullopt;
        device.ring.emplace();  // a ring charges whoever made it
        if (with_cache(device, roomy)) return false;
        const Pages pages(80);
        const bool cached = cached_by(*cache, pages.at(0, 40)) != nullptr;
        const SharedRegistration in_use = cache->register_memory(pages.at(40, 40), {});
        try {
            cache->register_memory(pages.at(0, 40), {});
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
