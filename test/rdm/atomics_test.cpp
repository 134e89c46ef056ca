// Atomics that the CPU's narrow ones cannot do, against others on the same memory by another way.
#include "rdm/atomics.hpp"

#include <sched.h>
#include <sys/shm.h>

#include <climits>
#include <complex>
#include <functional>
#include <thread>

#include "memory/process.hpp"
#include "memory/regions.hpp"
#include "memory/words.hpp"
#include "support/catch.hpp"

namespace srd::test {
namespace {

// One page, which each user maps at an address of its own.
struct SharedPage {
    SharedPage() { checked(::ftruncate(file.get(), static_cast<off_t>(page_size())), "ftruncate"); }
    Mapping map() const { return Mapping(page_size(), file.get()); }

    Descriptor file{checked(::memfd_create("atomics", MFD_CLOEXEC), "memfd_create")};
};

template <class T>
struct Fetched {
    Status status;
    alignas(32) T old;  // so that it is not returned in registers, of which GCC would speak
};

std::atomic<unsigned> times_put_off = 0;

template <class T>
Fetched<T> apply_one(fi_datatype type, fi_op op, void* element, T operand, T compare = {},
                     Accelerator* holder = nullptr) {
    const MemoryOwner owner{holder, nullptr};
    Buffers target;
    target.add({static_cast<std::byte*>(element), sizeof(T), &owner});
    target.find_accelerator();
    const rdm::Atomic atomic{type, op};
    const T inputs[] = {operand, compare};
    Fetched<T> fetched{};
    // As a packet that is refused comes again.
    do {
        fetched.status = atomic.apply(
            target, std::as_bytes(std::span(inputs).first(atomic.modifies() + atomic.compares())),
            std::as_writable_bytes(std::span(&fetched.old, 1)));
    } while (fetched.status == Status::receiver_not_ready && (++times_put_off, ::usleep(500), true));
    return fetched;
}

// Its memory is at addresses that the CPU cannot touch, unless `reachable`.
struct CopyingAccelerator final : Accelerator {
    explicit CopyingAccelerator(const SharedPage& page, bool reachable = false)
        : bytes(page.map()), addresses(page.map()) {
        if (!reachable) ::mprotect(addresses.as<void>(), page_size(), PROT_NONE);
    }

    bool copy_out(MutableBytes to, const std::byte* from) override {
        std::memcpy(to.data(), bytes.as<std::byte>() + (from - addresses.as<std::byte>()), to.size());
        if (amid) amid();
        return true;
    }
    bool copy_in(std::byte* to, Bytes from) override {
        std::memcpy(bytes.as<std::byte>() + (to - addresses.as<std::byte>()), from.data(), from.size());
        return true;
    }

    Status add_one(std::size_t index = 0) {
        return apply_one<std::uint64_t>(FI_UINT64, FI_SUM, addresses.as<std::uint64_t>() + index, 1, 0, this)
            .status;
    }
    std::uint64_t value() const { return *bytes.as<std::uint64_t>(); }

    Mapping bytes, addresses;
    std::function<void()> amid;
};

class ForkedUser {
public:
    explicit ForkedUser(auto work) : pid_(::fork()) {
        if (pid_ != 0) return;
        ::alarm(60);
        ::_exit([&]() noexcept { return work(); }() ? 0 : 1);
    }
    ForkedUser(const ForkedUser&) = delete;
    ~ForkedUser() { kill(); }

    bool stops() const { return WIFSTOPPED(await(WUNTRACED)); }
    void resume() const { ::kill(pid_, SIGCONT); }
    bool succeeds() { return std::exchange(ended_, true) || await(0) == 0; }
    void kill() {
        if (!ended_ && pid_ > 0) ::kill(pid_, SIGKILL);
        succeeds();
    }

private:
    int await(int options) const {
        int status = -1;
        ::waitpid(pid_, &status, options);
        return status;
    }

    pid_t pid_;
    bool ended_ = false;
};

// Each runs in a process of its own, until both have had their share of rounds. Gives how many each made.
std::array<long, 2> race(const SharedPage& page, auto first, auto second) {
    constexpr long share = 3000;
    const SharedPage tally;
    const Mapping tallies = tally.map();
    auto* const rounds = tallies.as<std::atomic<long>>();
    const auto run = [&](int self, auto step) {
        const Mapping padding((self + 1) * page_size()), own = page.map();
        for (; rounds[0] < share || rounds[1] < share; ++rounds[self]) {
            if (!step(own.as<std::byte>())) {
                rounds[self] = share;
                return false;
            }
        }
        return true;
    };
    ForkedUser one([&] { return run(0, first); }), other([&] { return run(1, second); });
    CHECK(one.succeeds());
    CHECK(other.succeeds());
    return {rounds[0], rounds[1]};
}

template <class Part>
void race_complex_sums(fi_datatype type, std::size_t offset) {
    using Complex = std::complex<Part>;
    CAPTURE(type, offset);
    const SharedPage page;
    const auto add = [&](std::byte* memory) {
        const auto [status, old] = apply_one(type, FI_SUM, memory + offset, Complex(1, 1));
        return status == Status::ok && old.real() == old.imag();
    };
    const auto [first, second] = race(page, add, add);
    // A float counts no further than 2^24.
    const auto total = static_cast<Part>(std::min(first + second, sizeof(Part) == 4 ? 1L << 24 : LONG_MAX));
    const Mapping view = page.map();
    CHECK(*reinterpret_cast<Complex*>(view.as<std::byte>() + offset) == Complex(total, total));
}

TEST_CASE("two processes that map one page lose none of each other's wide sums", "[atomics]") {
    for (const std::size_t offset : {4, 12}) race_complex_sums<float>(FI_FLOAT_COMPLEX, offset);
    for (const std::size_t offset : {0, 56}) race_complex_sums<double>(FI_DOUBLE_COMPLEX, offset);
    race_complex_sums<long double>(FI_LONG_DOUBLE_COMPLEX, 48);
}

TEST_CASE("a wide atomic and narrow ones on a part of it lose none of each other's updates", "[atomics]") {
    const SharedPage page;
    const Mapping view = page.map();
    SECTION("an integer") {
        const auto [wide, narrow] = race(
            page,
            [](void* memory) {
                return apply_one<Uint128>(FI_UINT128, FI_SUM, memory, 1).status == Status::ok;
            },
            [](void* memory) {
                return apply_one<std::uint64_t>(FI_UINT64, FI_SUM, memory, 1).status == Status::ok;
            });
        CHECK(*view.as<long>() == wide + narrow);
    }
    SECTION("a complex number") {
        using Complex = std::complex<double>;
        const std::size_t index = GENERATE(0, 1), part = GENERATE(0, 1);
        const bool by_comparing = GENERATE(false, true);
        CAPTURE(index, part, by_comparing);
        const auto add_to_both = [&](std::byte* memory) {
            void* const element = memory + index * sizeof(double);
            if (!by_comparing)
                return apply_one(FI_DOUBLE_COMPLEX, FI_SUM, element, Complex(1, 1)).status == Status::ok;
            for (Complex guess;;) {
                const auto [status, old] =
                    apply_one(FI_DOUBLE_COMPLEX, FI_CSWAP, element, guess + Complex(1, 1), guess);
                if (status != Status::ok || std::exchange(guess, old) == old) return status == Status::ok;
            }
        };
        const auto [wide, narrow] = race(page, add_to_both, [&](std::byte* memory) {
            for (const Time end = Clock::now() + 2us; by_comparing && Clock::now() < end;) {
                // or no guess might ever be right
            }
            return apply_one(FI_DOUBLE, FI_SUM, memory + (index + part) * sizeof(double), 1.0).status ==
                   Status::ok;
        });
        CHECK(view.as<double>()[index + part] == static_cast<double>(wide + narrow));
        CHECK(view.as<double>()[index + 1 - part] == static_cast<double>(wide));
    }
}

TEST_CASE("a wide element can be read from memory that cannot be written", "[atomics]") {
    const Mapping memory(page_size());
    memory.as<double>()[1] = 3;
    memory.as<double>()[2] = 4;
    REQUIRE(::mprotect(memory.as<void>(), page_size(), PROT_READ) == 0);
    const auto read = [&](std::size_t index) {
        return apply_one<std::complex<double>>(FI_DOUBLE_COMPLEX, FI_ATOMIC_READ, memory.as<double>() + index,
                                               {})
            .old;
    };
    CHECK(read(0) == std::complex<double>(0, 3));
    CHECK(read(1) == std::complex<double>(3, 4));
}

TEST_CASE("an accelerator's view of host memory loses no atomic of the host's view", "[atomics]") {
    const SharedPage page;
    CopyingAccelerator accelerator(page, true);
    RegionTable other_domain;
    other_domain.add({accelerator.addresses.bytes()}, 1);
    std::uint64_t by_host = 0;
    accelerator.amid = [&] {
        by_host += apply_one<std::uint64_t>(FI_UINT64, FI_SUM, accelerator.addresses.as<void>(), 1).status ==
                   Status::ok;
    };
    REQUIRE(accelerator.add_one() == Status::ok);
    CHECK(accelerator.value() == 1 + by_host);
}

// So that a stopped holder keeps no other test waiting, and nothing else shows in the kernel's list.
bool in_own_ipc_namespace() {
    return ::unshare(CLONE_NEWIPC) == 0 || ::unshare(CLONE_NEWUSER | CLONE_NEWIPC) == 0;
}

int segments_in_use() {
    shm_info usage{};
    ::shmctl(0, SHM_INFO, reinterpret_cast<shmid_ds*>(&usage));
    return usage.used_ids;
}

TEST_CASE("a process that stops or dies amid an accelerator's atomic loses no update and hangs nobody",
          "[atomics]") {
    const Outcome outcome = in_child([]() -> std::optional<bool> {
        if (!in_own_ipc_namespace()) return std::nullopt;
        const SharedPage page;
        CopyingAccelerator accelerator(page);
        const auto stop_amid = [&] {
            accelerator.amid = [] { ::raise(SIGSTOP); };
            return accelerator.add_one() == Status::ok;
        };
        const Mapping own(page_size());
        const auto add_privately = [&] {
            return apply_one<std::complex<double>>(FI_DOUBLE_COMPLEX, FI_SUM, own.as<double>() + 1, 1).status;
        };

        ForkedUser stopped(stop_amid);
        bool passed = stopped.stops();
        times_put_off = 0;
        // Only the first waits, or these would outlast the test's time.
        for (int tries = 0; tries < 100; ++tries) passed &= accelerator.add_one() == Status::atomic_blocked;
        passed &=
            accelerator.value() == 0 && accelerator.add_one(8) == Status::ok && add_privately() == Status::ok;
        passed &= times_put_off >= 200;  // and so never waited under a worker's lock
        stopped.resume();
        passed &= stopped.succeeds() && accelerator.add_one() == Status::ok && accelerator.value() == 2;

        ForkedUser killed(stop_amid);
        passed &= killed.stops();
        killed.kill();
        return passed && accelerator.add_one() == Status::ok && accelerator.value() == 3;
    });
    if (outcome == Outcome::skipped) SKIP_BECAUSE("IPC namespaces are refused here");
    CHECK(outcome == Outcome::passed);
}

TEST_CASE("processes that start together agree on one lock, and leave nothing behind", "[atomics]") {
    const Outcome outcome = in_child([]() -> std::optional<bool> {
        if (!in_own_ipc_namespace()) return std::nullopt;
        constexpr std::uint64_t processes = 6, rounds = 20;
        const SharedPage page;
        CopyingAccelerator accelerator(page);
        accelerator.amid = [] { std::this_thread::sleep_for(50us); };
        const auto add = [&] {
            ::raise(SIGSTOP);
            for (std::uint64_t round = 0; round < rounds; ++round) {
                if (accelerator.add_one() != Status::ok) return false;
            }
            return true;
        };
        std::array<std::optional<ForkedUser>, processes> users;
        bool passed = true;
        for (auto& user : users) passed &= user.emplace(add).stops();
        for (auto& user : users) user->resume();
        for (auto& user : users) passed &= user->succeeds();
        return passed && accelerator.value() == processes * rounds && segments_in_use() == 0;
    });
    if (outcome == Outcome::skipped) SKIP_BECAUSE("IPC namespaces are refused here");
    CHECK(outcome == Outcome::passed);
}

}  // namespace
}  // namespace srd::test
