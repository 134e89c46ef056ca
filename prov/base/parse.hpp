// Values as people type them: any letter case, stray spaces, and units. Each gives nothing for bad text.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/clock.hpp"

namespace srd::parse {

std::string_view trim(std::string_view text);
// Also takes off the quotes that an environment file passes on.
std::string_view unquote(std::string_view text);
std::string lowercase(std::string_view text);

// The trimmed parts before and after the first separator; without one, there is no second part.
std::pair<std::string_view, std::optional<std::string_view>> split(std::string_view text, char separator);

// The items between commas, without the empty ones.
std::vector<std::string_view> list(std::string_view text);

struct HostAndPort {
    std::string host;
    std::optional<std::uint16_t> port;
};
// node7, node7:9000, fd00::1, [fd00::1]:9000
std::optional<HostAndPort> host_and_port(std::string_view text);

std::optional<bool> boolean(std::string_view text);           // 1, yes, on, true
std::optional<std::uint64_t> integer(std::string_view text);  // 42, and 042 too
std::optional<double> real(std::string_view text);            // 0.5, 1e-3
std::optional<std::uint64_t> size(std::string_view text);     // 4096, 64K, 1.5MiB
std::optional<Duration> duration(std::string_view text);      // 200us, 2ms, 1.5s
std::optional<Duration> milliseconds(std::string_view text);  // the same, or 250
std::optional<double> probability(std::string_view text);     // 5%, 0.05, but not 1

}  // namespace srd::parse
