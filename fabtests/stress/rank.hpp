// One process of the job. It holds rounds of checked traffic with every other, and outlives them.
#pragma once

#include "board.hpp"

namespace stress {

// Throws on a wrong byte, an unexpected error, an operation that outlasts its bound, or a leak.
void run_rank(const Plan& plan, Board& board, Totals& totals, unsigned rank);

}  // namespace stress
