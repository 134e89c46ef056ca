// The command line.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compare.hpp"
#include "job.hpp"
#include "testbed.hpp"

namespace bench {

struct Options {
    enum class Command { measure, compare, registration, serve };

    Command command = Command::measure;
    JobPlacement placement;
    bool json = false;
    std::optional<bool> progress;  // by default, only on a terminal

    std::string provider = "srd";
    Job job;
    std::vector<std::uint64_t> sizes;

    ComparisonPlan plan;
    std::string plot;
};

// Gives nothing once it has answered --help or --version.
std::optional<Options> parse_options(int argc, char** argv);

}  // namespace bench
