#pragma once

#include "api/domain.hpp"

namespace srd::api {

// Throws FI_EOPNOTSUPP, saying what is missing, unless the domain's device moves CUDA memory by itself.
void require_gpu_direct(Domain& domain);

}  // namespace srd::api
