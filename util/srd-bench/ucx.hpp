// UCX is not a libfabric provider, so it is measured by its own benchmark, ucx_perftest.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "job.hpp"
#include "testbed.hpp"

namespace bench {

class Ucx {
public:
    Ucx(std::string program, const JobPlacement& placement)
        : program_(std::move(program)), cpus_(placement.cpus), timeout_(placement.timeout) {}

    // The environments worth trying for a job: NAME=VALUE, or empty for UCX's defaults. There are none
    // for a job that ucx_perftest cannot do.
    static std::vector<std::string> settings_for(const Job& job);

    // Measures once over shared memory, in fresh processes and a network namespace of their own.
    Result run(const std::string& setting, const Job& job);

private:
    Result run_iterations(const std::string& setting, const Job& job, std::uint64_t iterations) const;

    std::string program_;
    std::array<int, 2> cpus_;
    double timeout_;
    // ucx_perftest takes a count and not a time, so each run is sized by the last one like it.
    std::map<std::tuple<std::string, Test, std::uint64_t>, double> last_mean_us_;
};

}  // namespace bench
