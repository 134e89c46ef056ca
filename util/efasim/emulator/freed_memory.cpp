#include "freed_memory.hpp"

#include <malloc.h>

// NOLINTNEXTLINE(bugprone-reserved-identifier): the sanitizer's name
extern "C" [[gnu::weak]] void* __asan_region_is_poisoned(void* start, std::size_t size);

namespace efasim {
namespace {

// Larger blocks are unmapped when they are freed, which a request notices by itself.
constexpr std::size_t largest_kept_block = 2 * srd::MiB;

// By a hash of the address. A collision keeps a block for nothing.
std::array<std::atomic<std::uint32_t>, 1 << 16> regions_by_start;

std::atomic<std::uint32_t>& regions_at(std::uint64_t address) {
    return regions_by_start[address * 0x9e37'79b9'7f4a'7c15 >> 48];
}

struct KeptBlock {
    std::atomic<void*> start;
    std::atomic<std::size_t> size;
};
std::array<KeptBlock, 16> kept_blocks;
std::atomic<std::size_t> blocks_kept;

}  // namespace

RegionStart::RegionStart(std::uint64_t address) : regions_(regions_at(address)) { ++regions_; }

RegionStart::~RegionStart() { --regions_; }

void* quarantine(void* block) {
    if (!block || regions_at(address_of(block)).load(std::memory_order_relaxed) == 0 ||
        __asan_region_is_poisoned)
        return block;
    const std::size_t size = ::malloc_usable_size(block);
    if (size > largest_kept_block) return block;
    KeptBlock& kept = kept_blocks[blocks_kept++ % kept_blocks.size()];
    kept.size = 0;
    void* const oldest = kept.start.exchange(block);
    kept.size = size;
    return oldest;
}

bool is_freed(Bytes memory) {
    if (memory.empty()) return false;
    if (__asan_region_is_poisoned) return __asan_region_is_poisoned(const_cast<std::byte*>(memory.data()), 1);
    const auto holds = [first = address_of(memory.data())](const KeptBlock& kept) {
        void* const start = kept.start;
        return first - address_of(start) < kept.size && kept.start == start;
    };
    return blocks_kept.load(std::memory_order_relaxed) > 0 && std::ranges::any_of(kept_blocks, holds);
}

}  // namespace efasim
