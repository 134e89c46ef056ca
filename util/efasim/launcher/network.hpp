#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace efasim {

// The IPv4 address of the interface that --iface names. Without one, it is a loopback address that all
// launches of this user in this network namespace have, and no others.
std::uint32_t wire_address(const std::optional<std::string>& interface);

}  // namespace efasim
