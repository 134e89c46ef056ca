#include "memory/staging.hpp"

#include <numeric>

#include "support/catch.hpp"

namespace srd {
namespace {

// Its memory is the host's, and its first bounce buffer cannot be had.
struct StingyAccelerator final : Accelerator {
    bool copy_out(MutableBytes to, const std::byte* from) override {
        return std::copy_n(from, to.size(), to.data()), true;
    }
    bool copy_in(std::byte* to, Bytes from) override { return std::ranges::copy(from, to), true; }
    void pin(MutableBytes) override {
        if (!std::exchange(has_refused, true)) throw std::bad_alloc();
    }

    bool has_refused = false;
};

TEST_CASE("a payload reaches an accelerator although there is no memory to stage it", "[memory]") {
    StingyAccelerator accelerator;
    const MemoryOwner owner{&accelerator};
    std::array<std::uint8_t, 200> payload{}, landed{};
    std::iota(payload.begin(), payload.end(), 1);
    Buffers buffers;
    buffers.add({reinterpret_cast<std::byte*>(landed.data()), landed.size(), &owner});
    buffers.find_accelerator();
    Staging staging;
    for (const std::size_t offset : {100, 0})
        CHECK(staging.write(buffers, offset, std::as_bytes(std::span(payload)).subspan(offset, 100),
                            payload.size()));
    CHECK(accelerator.has_refused);
    CHECK(landed == payload);
}

TEST_CASE("packets finish what RDMA has begun in accelerator memory", "[memory]") {
    StingyAccelerator accelerator;
    accelerator.has_refused = true;
    const MemoryOwner owner{&accelerator};
    std::array<std::uint8_t, 300> payload{}, landed{};
    std::iota(payload.begin(), payload.end(), 1);
    std::copy_n(payload.begin(), 100, landed.begin());
    Buffers buffers;
    buffers.add({reinterpret_cast<std::byte*>(landed.data()), landed.size(), &owner});
    buffers.find_accelerator();
    Staging staging;
    staging.begin_at(100);
    for (const std::size_t offset : {200, 100})
        CHECK(staging.write(buffers, offset, std::as_bytes(std::span(payload)).subspan(offset, 100),
                            payload.size()));
    CHECK(landed == payload);
}

}  // namespace
}  // namespace srd
