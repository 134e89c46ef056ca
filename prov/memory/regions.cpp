#include "memory/regions.hpp"

#include "base/error.hpp"
#include "base/random.hpp"

namespace srd {

std::uint64_t RegionTable::add(const Region& region, std::optional<std::uint64_t> key) {
    if (key && regions_.contains(*key)) refuse(FI_ENOKEY, "key ", *key, " is in use; request another");
    // Without the top bit, a key is never FI_KEY_NOTAVAIL.
    while (!key || regions_.contains(*key)) key = unguessable<std::uint64_t>() >> 1;
    regions_.emplace(*key, region);
    return *key;
}

void RegionTable::remove(std::uint64_t key) {
    ++removals_;
    regions_.erase(key);
}

const Region* RegionTable::find(std::uint64_t key) const {
    const auto found = regions_.find(key);
    return found == regions_.end() ? nullptr : &found->second;
}

void RegionTable::observe(std::uint64_t key, WriteObserver& observer) {
    regions_.at(key).observer = &observer;
    any_observed_ = true;
}

}  // namespace srd
