#pragma once

#include <vector>

#include "device/placement.hpp"

namespace srd::udp {

// The one interface that fits best. Throws if none does.
std::vector<Placement> list_placements(const Settings& settings, const PlacementHints& hints);

}  // namespace srd::udp
