// One seed's run: a random network, workload and faults, judged by the model.
#pragma once

#include "simulation/model.hpp"

namespace srd::test {

struct TrialResult {
    Model::Tally tally;
    std::uint64_t trace;
};

// Throws an Objection.
TrialResult run_trial(std::uint64_t seed, bool verbose);

}  // namespace srd::test
