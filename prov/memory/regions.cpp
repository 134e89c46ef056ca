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

bool RegionTable::resolve(const RemoteRange& range, std::uint64_t access, Buffers& buffers) const {
    const auto found = regions_.find(range.key);
    if (found == regions_.end()) return false;
    const Region& region = found->second;
    const std::uint64_t offset = range.address - region.first_address;
    if ((region.access & access) != access || !fits_within(offset, range.length, region.memory.size()))
        return false;
    buffers.add(region.memory.data() + offset, range.length, region.owner);
    buffers.find_accelerator();
    return true;
}

void RegionTable::observe(std::uint64_t key, WriteObserver& observer) {
    regions_.at(key).observer = &observer;
    any_observed_ = true;
}

WriteObserver* RegionTable::observer_of(std::uint64_t key) const {
    if (!any_observed_) return nullptr;
    const auto found = regions_.find(key);
    return found == regions_.end() ? nullptr : found->second.observer;
}

}  // namespace srd
