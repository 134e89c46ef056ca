// The one place that knows which devices there are.
#pragma once

#include <vector>

#include "device/placement.hpp"

namespace srd {

// Those that fit the hints, of the first kind of network device that has any. Throws if nothing fits.
std::vector<Placement> list_placements(const Settings& settings, const PlacementHints& hints);

// The network's queue pair takes as much of `hint` as its device lets it choose. With `local`, peers on this
// host have a faster way.
QueuePairs open_queue_pairs(const QueuePairContext& context, Device& network, const Address& hint,
                            bool local);

}  // namespace srd
