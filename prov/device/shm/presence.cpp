#include "device/shm/presence.hpp"

#include "memory/page_map.hpp"

namespace srd::shm {
namespace {

constexpr std::size_t smallest_page = 4 * KiB;
// Bounds the page faults of one call.
constexpr std::size_t vouched_bytes = 16 * MiB;

// Pages that were touched in the last half second are not yet evicted.
constexpr Duration moment_length = 125ms;
constexpr std::uint64_t vouched_moments = 4;
constexpr std::uint64_t moment_mask = (1 << (63 - vouching_shift)) - 1;

std::uint64_t this_moment() { return Clock::now().time_since_epoch() / moment_length; }

bool is_vouched_for(const Rdma& rdma) {
    const std::uint64_t age = (this_moment() - (rdma.remote.key >> vouching_shift)) & moment_mask;
    return age < vouched_moments && fits_within(rdma.offset, rdma.local.size, vouched_bytes);
}

}  // namespace

void bring_in(MutableBytes memory, Direction direction) {
    const auto start = reinterpret_cast<std::uintptr_t>(memory.data());
    for (std::size_t at = 0; at < memory.size(); at += smallest_page - (start + at) % smallest_page) {
        volatile std::byte* const byte = &memory[at];
        const std::byte value = *byte;
        if (direction == Direction::write) *byte = value;
    }
}

std::uint64_t vouch_for(MutableBytes memory, Direction direction) {
    const std::uint64_t moment = this_moment();
    bring_in(memory.first(std::min(memory.size(), vouched_bytes)), direction);
    return (moment & moment_mask) << vouching_shift;
}

bool is_present(pid_t owner, const Rdma& rdma) try {
    const Bytes theirs(reinterpret_cast<const std::byte*>(rdma.remote.address + rdma.offset),
                       rdma.local.size);
    return is_vouched_for(rdma) ||
           (fits_within(rdma.remote.address + rdma.offset, theirs.size(), PTRDIFF_MAX) &&
            PageMap(owner).is_ready(theirs, rdma.direction == Direction::write ? Touch::write : Touch::read));
} catch (const std::exception&) {
    return false;
}

}  // namespace srd::shm
