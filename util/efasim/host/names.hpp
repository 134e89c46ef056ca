// The hosts of a launch that has several are host0, host1 and so on. Nothing here allocates.
#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string_view>

namespace efasim {

inline constexpr std::string_view host_prefix = "host";
// Neither is set for a launch of one host. The second is not set on host0 either, because MPICH gives each
// rank the variables that mpiexec had.
inline constexpr const char *hosts_variable = "EFASIM_HOSTS", *host_variable = "EFASIM_ON";

// From its name or its number.
inline std::optional<unsigned> host_number(std::string_view text) {
    if (text.starts_with(host_prefix)) text.remove_prefix(host_prefix.size());
    unsigned number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    return error == std::errc{} && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

inline unsigned number_in(const char* variable) {
    const char* const text = std::getenv(variable);
    return text ? host_number(text).value_or(0) : 0;
}

}  // namespace efasim
