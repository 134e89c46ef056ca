// The model's checks of what only a whole run shows: arrival, order, and memory that was touched late.
#pragma once

#include "simulation/excuses.hpp"

namespace srd::test {

// Throws an Objection.
void check_history(const std::deque<Record>& records, const std::deque<Process>& processes,
                   const Excuses& excuses);

}  // namespace srd::test
