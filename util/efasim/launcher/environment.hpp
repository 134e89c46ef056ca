// The variables that put a command in a launch, and on one of its hosts.
#pragma once

#include <filesystem>

#include "host/config.hpp"

namespace efasim {

// Under this name the launcher stands in for ssh.
inline constexpr std::string_view remote_shell_name = "efasim-rsh";

void enter_launch(const std::filesystem::path& root, const Config& config);

// From within a launch. `host` is a name or a number.
void move_to_host(const std::string& host);

}  // namespace efasim
