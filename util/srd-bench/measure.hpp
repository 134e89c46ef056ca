#pragma once

#include "workload.hpp"

namespace bench {

// Takes a workload through warm-up, timing and checks. Only the leader's result has figures.
Result measure(Workload& workload, const Role& role);

}  // namespace bench
