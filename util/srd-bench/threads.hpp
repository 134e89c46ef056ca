// The message rate of several threads in one FI_THREAD_SAFE domain.
#pragma once

#include <span>

#include "heartbeat.hpp"
#include "job.hpp"

namespace bench {

// One thread on each of `cpus` passes messages between two endpoints of its own, so the test needs no more
// cores than threads. The figures are for all threads together.
Result measure_threads(const std::string& provider, const Job& job, std::span<const int> cpus,
                       Heartbeat& heartbeat);

}  // namespace bench
