// The one place that knows which devices there are.
#pragma once

#include "device/device.hpp"

namespace srd {

// The network's queue pair takes as much of `hint` as its device lets it choose. With `local`, peers on this
// host have a faster way.
QueuePairs open_queue_pairs(const QueuePairContext& context, Device& network, const Address& hint,
                            bool local);

}  // namespace srd
