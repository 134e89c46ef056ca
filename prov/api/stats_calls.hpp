// FI_SRD_STATS_OPS.
#pragma once

#include <rdma/fi_ext_srd.h>

namespace srd::api {

extern fi_srd_ops_stats stats_ops;

}  // namespace srd::api
