// What a comparison measures.
#pragma once

#include "compare.hpp"

namespace bench {

// Throws if the plan's filter leaves none.
std::vector<Row> rows_for(const ComparisonPlan& plan, const JobPlacement& placement);
std::vector<Row> limit_rows(bool one_host);

}  // namespace bench
