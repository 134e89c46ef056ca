// How long the objects of a pool have existed, at least, found without timing their creation.
//
// None is younger than the last time at which somebody who had read the clock anyway saw that one had been
// created. In a busy job, an object ages from the first look that found it.
#pragma once

#include <vector>

#include "base/clock.hpp"
#include "base/pool.hpp"

namespace srd::rdm {

class Ages {
public:
    // `begun` changes whenever an object is created.
    void note(std::uint64_t begun, Time now) {
        if (begun != std::exchange(begun_, begun)) last_beginning_ = now;
    }

    Time last_beginning() const { return last_beginning_; }

    // For a look, after note().
    template <class T>
    Time existing_since(T& object) {
        const PoolId id = Pool<T>::id_of(object);
        const auto slot = static_cast<std::uint32_t>(id);
        if (slot >= sightings_.size()) sightings_.resize(slot + 1);
        if (sightings_[slot].id != id) sightings_[slot] = {id, last_beginning_};
        return sightings_[slot].since;
    }

private:
    struct Sighting {
        PoolId id = PoolId::none;
        Time since;
    };

    std::uint64_t begun_ = 0;
    Time last_beginning_;
    std::vector<Sighting> sightings_;
};

}  // namespace srd::rdm
