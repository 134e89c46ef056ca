// Memory that hangs, as on a file system that has, must hold up only the process whose memory it is.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <csignal>
#include <thread>

#include "device/devices.hpp"
#include "device/shm/single_copy.hpp"

namespace srd::test {
namespace {

// Any access to its last page blocks, for as long as that is absent.
class HangingMemory {
public:
    explicit HangingMemory(std::size_t size) : memory_(size) {
        uffdio_api api{.api = UFFD_API};
        uffdio_register watch{.range = last_page(), .mode = UFFDIO_REGISTER_MODE_MISSING};
        if (::ioctl(faults_.get(), UFFDIO_API, &api) || ::ioctl(faults_.get(), UFFDIO_REGISTER, &watch))
            faults_ = {};
    }

    bool works() const { return bool(faults_); }
    Slice slice() const { return Slice::of(memory_.bytes()); }
    void bring_in() const {
        uffdio_zeropage zeros{.range = last_page()};
        ::ioctl(faults_.get(), UFFDIO_ZEROPAGE, &zeros);
    }
    void evict() const { ::madvise(memory_.bytes().last(page_size()).data(), page_size(), MADV_DONTNEED); }

    // Says whether `action` hangs. If so, it goes on once `meanwhile` has run.
    bool holds_up(
        const std::function<void()>& action, const std::function<void()>& meanwhile = [] {}) const {
        EventDescriptor ended;
        const std::jthread thread([&] {
            action();
            ended.raise();
        });
        pollfd events[] = {{faults_.get(), POLLIN, 0}, {ended.get(), POLLIN, 0}};
        while (::poll(events, 2, -1) <= 0) continue;
        if (!events[0].revents) return false;
        meanwhile();
        bring_in();
        return true;
    }

private:
    uffdio_range last_page() const {
        return {reinterpret_cast<std::uintptr_t>(memory_.bytes().last(page_size()).data()), page_size()};
    }

    Mapping memory_;
    Descriptor faults_{static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK))};
};

struct Copier {
    Copier() { std::tie(near, far) = cluster.link(a, b); }

    Status copy(Direction direction, const Slice& local, const Window& remote, std::uint64_t offset = 0) {
        near->rdma_results.clear();
        near->link->start({direction, local, remote, offset, PoolId{1}});
        a.poll();
        return near->rdma_results.at(PoolId{1});
    }
    bool can_copy() {
        const Window window = far->link->expose(ordinary(), Direction::write);
        return window && copy(Direction::write, ordinary(), window) == Status::ok &&
               far->link->withdraw(window, Direction::write);
    }
    Slice ordinary() { return Slice::of(bytes); }

    Cluster cluster{shm_device};
    Node &a = cluster.add(), &b = cluster.add();
    End *near, *far;
    std::vector<std::byte> bytes{256 * KiB, std::byte{7}};
};

#define NEED_COPIES() \
    if (!can_copy()) SKIP_BECAUSE("this host refuses cross-memory attach, or has no pidfds")
#define NEED_HANGING(memory) \
    NEED_COPIES();           \
    if (!(memory).works()) SKIP_BECAUSE("this user may not have userfaultfd")

TEST_CASE_METHOD(Copier, "memory that hangs holds up whoever exposes it, and not the copier", "[shm]") {
    const Direction direction = GENERATE(Direction::read, Direction::write);
    const HangingMemory memory(bytes.size());
    NEED_HANGING(memory);
    Window window;
    CHECK(memory.holds_up([&] { window = far->link->expose(memory.slice(), direction); }));
    Status status{};
    CHECK_FALSE(memory.holds_up([&] { status = copy(direction, ordinary(), window); }));
    CHECK(status == Status::ok);
}

TEST_CASE_METHOD(Copier, "a copier leaves alone absent pages far into a window", "[shm]") {
    const Direction direction = GENERATE(Direction::read, Direction::write);
    const HangingMemory memory(20 * MiB);
    NEED_HANGING(memory);
    const std::size_t offset = memory.slice().size - bytes.size();
    std::memset(memory.slice().start + offset, 1, bytes.size() - page_size());
    Window window;
    CHECK_FALSE(memory.holds_up([&] { window = far->link->expose(memory.slice(), direction); }));
    Status status{};
    CHECK_FALSE(memory.holds_up([&] { status = copy(direction, ordinary(), window, offset); }));
    CHECK(status == Status::remote_access);
    memory.bring_in();
    memory.slice().bytes().back() = std::byte{1};
    CHECK(copy(direction, ordinary(), window, offset) == Status::ok);
}

TEST_CASE_METHOD(Copier, "a copier leaves alone pages that went while their window waited", "[shm]") {
    const HangingMemory memory(bytes.size());
    NEED_HANGING(memory);
    memory.bring_in();
    const Window readable = far->link->expose(memory.slice(), Direction::read),
                 writable = far->link->expose(memory.slice(), Direction::write);
    std::this_thread::sleep_for(600ms);
    for (const Direction direction : {Direction::write, Direction::read}) {
        const Window& window = direction == Direction::read ? readable : writable;
        memory.evict();
        Status status{};
        CHECK_FALSE(memory.holds_up([&] { status = copy(direction, ordinary(), window); }));
        CHECK(status == Status::remote_access);
        CHECK(copy(direction, ordinary().first(page_size()), window) == Status::ok);
    }
}

TEST_CASE_METHOD(Copier, "a window is withdrawn from a writer whose own memory hangs", "[shm]") {
    const HangingMemory source(bytes.size());
    NEED_HANGING(source);
    const std::vector before = bytes;
    const Window window = far->link->expose(ordinary(), Direction::write);
    Status status{};
    CHECK(source.holds_up([&] { status = copy(Direction::write, source.slice(), window); },
                          [&] { CHECK(far->link->withdraw(window, Direction::write)); }));
    CHECK(status == Status::remote_access);
    CHECK((bytes == before));
}

TEST_CASE("a withdrawn slot names no byte for a writer that makes its call late", "[shm]") {
    const auto slots = std::make_unique<shm::WriteSlots>();
    std::array<std::byte, 8> memory{};
    shm::WriteWindows windows;
    REQUIRE(windows.withdraw(*slots, windows.expose(*slots, memory), {}));
    for (const shm::WriteSlot& slot : *slots) CHECK(slot.payload.length + slot.writing_itself.length == 0);
}

// A frozen container or a signal handler catches a writer as it leaves the system call, and /proc does not
// show it as stopped. Now and then it is caught just before the call instead, and must be waited for.
TEST_CASE_METHOD(Copier, "a window is withdrawn from a writer that is held up after its copy", "[shm]") {
    NEED_COPIES();
    static std::atomic<bool> held;
    struct sigaction hold {
    }, before{};
    hold.sa_handler = [](int) {
        for (held = true; held;) ::poll(nullptr, 0, 1);
    };
    ::sigaction(SIGUSR1, &hold, &before);
    std::vector<std::byte> source(2 * MiB), target(2 * MiB);
    unsigned withdrawn = 0;
    for (int round = 0; round < 10; ++round) {
        const Window window = far->link->expose(Slice::of(target), Direction::write);
        std::atomic<unsigned> copies = 0;
        std::jthread writer([&] {
            while (copy(Direction::write, Slice::of(source), window) == Status::ok) ++copies;
            copies = 1;
        });
        while (copies == 0) std::this_thread::sleep_for(100us);
        ::pthread_kill(writer.native_handle(), SIGUSR1);
        while (!held) std::this_thread::sleep_for(100us);
        const bool at_once = far->link->withdraw(window, Direction::write);
        withdrawn += at_once;
        held = false;
        writer.join();
        CHECK((at_once || far->link->withdraw(window, Direction::write)));
    }
    ::sigaction(SIGUSR1, &before, nullptr);
    CHECK(withdrawn >= 6);
}

}  // namespace
}  // namespace srd::test
