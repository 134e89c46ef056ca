#include "device/shm/ipc_windows.hpp"

#include "memory/accelerator.hpp"
#include "support/catch.hpp"

namespace srd::shm {
namespace {

// Its memory is the host's, in allocations of one size, and a handle's id is its base.
struct HandleCounter final : Accelerator, Ipc {
    static constexpr std::size_t allocation = 64;

    struct Opened final : Import {
        Opened(HandleCounter& owner, Bytes bytes) : owner(owner), bytes(bytes) { ++owner.open; }
        ~Opened() override { --owner.open; }
        std::optional<Bytes> memory() const override { return bytes; }

        HandleCounter& owner;
        Bytes bytes;
    };
    struct Copied final : Copy {
        std::optional<bool> succeeded() override { return true; }
    };

    bool copy_out(MutableBytes, const std::byte*) override { return false; }
    bool copy_in(std::byte*, Bytes) override { return false; }
    Ipc* ipc() override { return this; }
    std::optional<Handle> export_allocation(Bytes memory) override {
        const auto base = reinterpret_cast<std::uintptr_t>(memory.data());
        return Handle{base, base, allocation, {}};
    }
    std::unique_ptr<Import> import(const Handle& handle) override {
        ++opens;
        return std::make_unique<Opened>(*this, Bytes(reinterpret_cast<std::byte*>(handle.base), allocation));
    }
    std::unique_ptr<Copy> start_copy(std::byte* to, Bytes from) override {
        std::ranges::copy(from, to);
        return std::make_unique<Copied>();
    }

    unsigned opens = 0, open = 0;
};

struct IpcRig {
    Window expose(std::size_t index = 0) { return windows.expose(gpu, allocations.at(index)); }
    std::optional<Status> read(const Window& window, std::uint64_t offset = 0) {
        return reader.read({Direction::read, {sink.data(), sink.size(), &owner}, window, offset});
    }

    HandleCounter gpu;
    MemoryOwner owner{&gpu};
    std::array<std::array<std::byte, HandleCounter::allocation>, 40> allocations{};
    std::array<std::byte, HandleCounter::allocation> sink{};
    IpcSlots slots{};
    IpcWindows windows{slots};
    IpcReader reader{slots, false};
};

TEST_CASE_METHOD(IpcRig, "an IPC read stays within an open window's allocation", "[shm]") {
    const Window window = expose();
    CHECK(read(window) == Status::ok);
    CHECK(read(window, 1) == Status::remote_access);
    CHECK(read({window.address - 1, window.key}) == Status::remote_access);
    CHECK(read({window.address, window.key + 1}) == Status::remote_access);
    windows.withdraw(window);
    const Window successor = expose();
    CHECK(read(window) == Status::remote_access);
    CHECK(read(successor) == Status::ok);
}

TEST_CASE_METHOD(IpcRig, "IPC windows and open handles are bounded", "[shm]") {
    for (std::size_t count = 0; count < slots.size(); ++count) REQUIRE(read(expose()) == Status::ok);
    CHECK_FALSE(expose());
    CHECK(gpu.opens == 1);
    windows.withdraw_all();
    for (std::size_t index = 0; index < allocations.size(); ++index)
        REQUIRE(read(expose(index)) == Status::ok);
    CHECK(gpu.open == 32);

    CHECK(reader.close_idle_handles());
    CHECK(read(expose()) == Status::ok);
    CHECK(reader.close_idle_handles());
    CHECK(gpu.open == 1);
    CHECK_FALSE(reader.close_idle_handles());
    CHECK(gpu.open == 0);
}

}  // namespace
}  // namespace srd::shm
