// Operations by the region whose descriptor they were given, so that closing one visits no others.
#pragma once

#include "base/index.hpp"
#include "memory/buffers.hpp"

namespace srd {

struct ByRegion;

// A T has a Hook<ByRegion>, and region_key(), which is that of its Buffers.
template <class T>
class RegionUsers {
public:
    void add(T& user) {
        if (user.region_key() == Buffers::no_region) return;
        index_.add(user);
        // Most have ended by then, and those that have not must not all be left to one close.
        if (rarely(++added_ % 256 == 0)) index_.hash_new();
    }
    // Those that use the region, and perhaps some others. `visit` may destroy the one that it is given.
    void for_candidates(const MemoryOwner& region, auto visit) {
        for (const std::uint64_t key : {as_key(&region), Buffers::several_regions}) {
            for (T& user : index_.candidates(key)) {
                if (user.region_key() == key) visit(user);
            }
        }
    }
    void trim() { index_.trim(); }

private:
    struct KeyOf {
        std::uint64_t operator()(const T& user) const { return user.region_key(); }
    };

    Index<T, ByRegion, KeyOf> index_;
    unsigned added_ = 0;
};

}  // namespace srd
