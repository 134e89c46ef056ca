#pragma once

#include <memory>

#include "config.hpp"
#include "device/queue_pair.hpp"

namespace efasim {

// A software SRD queue pair on any free port of the device's address. Anyone may connect to it without its
// qkey, and its own connections to a closed port fail at once.
std::unique_ptr<srd::QueuePair> open_software_srd(const srd::QueuePairContext& context, DeviceId device);

}  // namespace efasim
