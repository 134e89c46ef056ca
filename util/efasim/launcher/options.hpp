#pragma once

#include "report.hpp"

namespace efasim {

struct LaunchOptions {
    Config config;
    ReportOptions report;
    std::optional<std::string> interface;
    std::optional<std::string> host;  // of the launch that we are in already
    std::vector<std::string> command;
};

// Gives nothing once it has answered --help or --version.
std::optional<LaunchOptions> parse_options(int argc, char** argv);

}  // namespace efasim
