#pragma once

#include <rdma/fabric.h>

#include "device/efa/discovery.hpp"

namespace srd::api {

// An fi_info's `nic`, which fi_freeinfo closes and fi_dupinfo duplicates.
fid_nic* describe_nic(const efa::DeviceInfo& device);

}  // namespace srd::api
