#include "device/shm/grants.hpp"

#include "base/log.hpp"
#include "device/shm/handshake.hpp"

namespace srd::shm {
namespace {

// After the kernel has had no room for a grant.
constexpr std::uint64_t offers_before_retry = 1024;

}  // namespace

void GrantsGiven::offer(const Descriptor& socket, std::uint64_t key, const Region& region) noexcept try {
    if (!region.heap->is_open()) return;
    auto given = std::ranges::find(given_, region.heap, &Given::heap);
    if (given == given_.end()) {
        std::erase_if(given_, [](const Given& other) { return other.alive.expired(); });
        if (given_.size() == max_grants) return;
        given = given_.insert(given_.end(), {region.heap, region.heap->weak_from_this()});
    }
    if (given->until_resent-- > 0) return;
    const Grant grant{key, region.first_address, region.memory.size(),
                      static_cast<std::uint32_t>(region.access), epoch_};
    given->until_resent = send_grant(socket, grant, region.heap->file()) ? UINT64_MAX : offers_before_retry;
} catch (const std::bad_alloc&) {  // the next offer tries again
}

void GrantsGiven::revoke_all(Signals& own) {
    given_.clear();
    own.grant_epoch = ++epoch_;
}

void GrantsHeld::add(const Grant& grant, const Descriptor& memory, const Signals& peers) noexcept try {
    for (std::size_t index = regions_.size(); index-- > 0;) {
        if (regions_[index].is_granted()) continue;
        regions_.erase(regions_.begin() + static_cast<std::ptrdiff_t>(index));
        mappings_.erase(mappings_.begin() + static_cast<std::ptrdiff_t>(index));
    }
    if (regions_.size() == max_grants) return;
    if (!memory) refuse(FI_EMFILE, "no descriptor is free; raise ulimit -n");
    if (grant.size > PTRDIFF_MAX) refuse(FI_EINVAL, "its size is impossible");
    regions_.reserve(regions_.size() + 1);
    const Mapping& mapping =
        mappings_.emplace_back(map_shared_memory(memory, MappedHeap::file_size(grant.size)));
    ::madvise(mapping.as<void>(), mapping.bytes().size(), MADV_DONTDUMP);
    regions_.push_back({grant.key,
                        &MappedHeap::state_in(mapping),
                        &peers.grant_epoch,
                        grant.epoch,
                        {mapping.bytes().first(grant.size), grant.first_address, grant.access}});
} catch (const std::exception& error) {
    log::warn("a peer's heap will be reached by packets: ", error.what());
}

}  // namespace srd::shm
