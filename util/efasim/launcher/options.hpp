#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/config.hpp"

namespace efasim {

// Exit statuses of our own, as env(1) has them.
inline constexpr int launcher_failed = 125, command_not_runnable = 126, command_not_found = 127;

struct LaunchOptions {
    Config config;
    std::string interface = "127.0.0.1";
    std::vector<std::string> command;
};

// Gives nothing once it has answered --help or --version.
std::optional<LaunchOptions> parse_options(int argc, char** argv);

}  // namespace efasim
