// Values as people type them: any letter case, stray spaces, and units. Each gives nothing for bad text.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/clock.hpp"

namespace srd::parse {

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);

// The trimmed parts before and after the first separator; without one, there is no second part.
std::pair<std::string_view, std::optional<std::string_view>> split(std::string_view text, char separator);

std::optional<bool> boolean(std::string_view text);           // 1, yes, on, true
std::optional<std::uint64_t> integer(std::string_view text);  // 42
std::optional<std::uint64_t> size(std::string_view text);     // 4096, 64K, 1MiB
std::optional<Duration> duration(std::string_view text);      // 200us, 2ms, 1s
std::optional<double> probability(std::string_view text);     // 5%, 0.05

}  // namespace srd::parse
