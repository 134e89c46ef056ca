#include "device/shm/presence.hpp"

#include <fcntl.h>

#include <array>
#include <cstdio>

#include "base/cancellation.hpp"
#include "base/descriptor.hpp"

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

// A write to a present page can still wait, for its file system or for a userfaultfd.
bool is_fit(std::uint64_t page_map_entry, Direction direction) {
    constexpr std::uint64_t present = 1ULL << 63, of_a_file = 1ULL << 61, write_protected = 1ULL << 57;
    const std::uint64_t examined =
        direction == Direction::read ? present : present | of_a_file | write_protected;
    return (page_map_entry & examined) == present;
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

bool is_present(pid_t owner, const Rdma& rdma) {
    if (is_vouched_for(rdma)) return true;
    const Uncancellable uncancellable;
    char path[32];
    std::snprintf(path, sizeof path, "/proc/%d/pagemap", owner);
    const Descriptor page_map(::open(path, O_RDONLY | O_CLOEXEC));
    const std::uint64_t start = rdma.remote.address + rdma.offset;
    const std::uint64_t end = (start + rdma.local.size - 1) / page_size() + 1;
    std::array<std::uint64_t, 256> storage;
    for (std::uint64_t page = start / page_size(); page < end; page += storage.size()) {
        const std::span entries(storage.data(), std::min<std::uint64_t>(storage.size(), end - page));
        const ssize_t size = ::pread(page_map.get(), entries.data(), entries.size_bytes(),
                                     static_cast<off_t>(page * sizeof storage[0]));
        if (size != static_cast<ssize_t>(entries.size_bytes()) ||
            !std::ranges::all_of(entries, [&](std::uint64_t entry) { return is_fit(entry, rdma.direction); }))
            return false;
    }
    return true;
}

}  // namespace srd::shm
