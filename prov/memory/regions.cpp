#include "memory/regions.hpp"

#include <bit>

#include "base/error.hpp"
#include "base/per_process.hpp"
#include "base/random.hpp"

namespace srd {
namespace {

constexpr std::size_t least_cells = 64;

struct RegionTables {
    std::mutex mutex;  // taken before a table's own
    std::vector<RegionTable*> all;
};

}  // namespace

RegionTable::Keyed RegionTable::vacated{};

RegionTable::RegionTable() : process_(::getpid()) {
    cells_ = &tables_.emplace_front(least_cells);
    auto& tables = per_process<RegionTables>();
    const std::lock_guard lock(tables.mutex);
    tables.all.push_back(this);
}

RegionTable::~RegionTable() {
    if (process_ == ::getpid()) {
        auto& tables = per_process<RegionTables>();
        const std::lock_guard lock(tables.mutex);
        std::erase(tables.all, this);
    }
    for (Keyed* keyed : tables_.front()) {
        if (keyed != &vacated) delete keyed;
    }
}

// The cell that has the key and what is in it, or else the empty cell at which the search ends.
std::pair<std::size_t, RegionTable::Keyed*> RegionTable::search(const Cells& cells, std::uint64_t key) {
    const std::size_t mask = cells.size() - 1;
    // Fibonacci hashing, since programs use pointers and small numbers as keys.
    for (std::size_t at = key * 0x9e3779b97f4a7c15 >> std::countl_zero(mask);; at = (at + 1) & mask) {
        Keyed* const keyed = cells[at].load(std::memory_order_acquire);
        if (!keyed || (keyed->key == key && keyed != &vacated)) return {at, keyed};
    }
}

const Region* RegionTable::find(std::uint64_t key) const {
    Keyed* const keyed = search(*cells_.load(std::memory_order_acquire), key).second;
    return keyed ? &keyed->region : nullptr;
}

std::uint64_t RegionTable::add(const Region& region, std::optional<std::uint64_t> key) {
    const std::lock_guard lock(mutex_);
    if (key && find(*key)) refuse(FI_ENOKEY, "key ", *key, " is in use; request another");
    // Without the top bit, a key is never FI_KEY_NOTAVAIL, nor a DeviceKey.
    while (!key || find(*key)) key = unguessable<std::uint64_t>() >> 1;
    if (2 * used_cells_ >= tables_.front().size()) rebuild();
    Cells& cells = tables_.front();
    cells[search(cells, *key).first].store(new Keyed{*key, region}, std::memory_order_release);
    ++regions_;
    ++used_cells_;
    return *key;
}

void RegionTable::rebuild() {
    const Cells& old = tables_.front();
    Cells& cells = tables_.emplace_front(std::max(least_cells, std::bit_ceil(4 * regions_)));
    for (Keyed* keyed : old) {
        if (keyed && keyed != &vacated)
            cells[search(cells, keyed->key).first].store(keyed, std::memory_order_relaxed);
    }
    used_cells_ = regions_;
    cells_.store(&cells, std::memory_order_release);
}

RegionTable::Removed RegionTable::remove(std::uint64_t key) {
    const std::lock_guard lock(mutex_);
    const auto [at, keyed] = search(tables_.front(), key);
    if (!keyed) return {};
    tables_.front()[at].store(&vacated, std::memory_order_release);
    removals_.store(removals() + 1, std::memory_order_release);
    --regions_;
    Removed removed{std::unique_ptr<Keyed>(keyed), {}};
    removed.tables.splice_after(removed.tables.before_begin(), tables_, tables_.begin(), tables_.end());
    return removed;
}

void RegionTable::observe(std::uint64_t key, WriteObserver& observer) {
    const std::lock_guard lock(mutex_);
    search(tables_.front(), key).second->region.observer = &observer;
    any_observed_ = true;
}

bool RegionTable::any_has_host_memory(Bytes memory) {
    auto& tables = per_process<RegionTables>();
    const std::lock_guard lock(tables.mutex);
    return std::any_of(tables.all.begin(), tables.all.end(),
                       [&](RegionTable* table) { return table->has_host_memory(memory); });
}

bool RegionTable::has_host_memory(Bytes memory) {
    const std::lock_guard lock(mutex_);
    const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
    return std::any_of(tables_.front().begin(), tables_.front().end(), [&](const Keyed* keyed) {
        if (!keyed || keyed == &vacated || (keyed->region.owner && keyed->region.owner->accelerator))
            return false;
        const MutableBytes held = keyed->region.memory;
        return fits_within(address - reinterpret_cast<std::uintptr_t>(held.data()), memory.size(),
                           held.size());
    });
}

}  // namespace srd
