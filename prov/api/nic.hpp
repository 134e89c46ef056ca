#pragma once

#include <rdma/fabric.h>

#include "device/nic_details.hpp"

namespace srd::api {

// An fi_info's `nic`, which fi_freeinfo closes and fi_dupinfo duplicates.
fid_nic* make_nic(const NicDetails& details);

}  // namespace srd::api
