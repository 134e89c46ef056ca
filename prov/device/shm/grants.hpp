// The mapped heaps of one link: those that we have granted to the peer, and those that it has to us.
#pragma once

#include <vector>

#include "device/lane.hpp"
#include "device/shm/layout.hpp"
#include "memory/mapped_heap.hpp"

namespace srd::shm {

// For each link and direction. Further heaps are reached by packets.
inline constexpr std::size_t max_grants = 64;

class GrantsGiven {
public:
    // Sends the peer a grant, unless it has one.
    void offer(const Descriptor& socket, std::uint64_t key, const Region& region) noexcept;
    void revoke_all(Signals& own);

private:
    struct Given {
        const MappedHeap* heap;
        std::weak_ptr<const MappedHeap> alive;  // which also keeps its address from another's use
        std::uint64_t until_resent = 0;
    };

    std::vector<Given> given_;
    std::uint32_t epoch_ = 0;
};

class GrantsHeld {
public:
    // One that is malformed or cannot be mapped is dropped, and packets then do the job.
    void add(const Grant& grant, const Descriptor& memory, const Signals& peers) noexcept;
    std::span<const MappedRegion> regions() const { return regions_; }

private:
    std::vector<MappedRegion> regions_;
    std::vector<Mapping> mappings_;  // in the same order
};

}  // namespace srd::shm
