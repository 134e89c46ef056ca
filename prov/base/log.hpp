#pragma once

#include <string>

#include "base/text.hpp"

struct fi_provider;

namespace srd::log {

enum class Level { warning, info };

// Until this is called, nothing is logged.
void attach(const fi_provider& provider);
bool enabled(Level level);
void write(Level level, const char* message);

// It is called in the midst of handling failures, so it adds none. For that, pass parts that need no
// allocation.
template <class... Parts>
void write_parts(Level level, const Parts&... parts) noexcept try {
    if (enabled(level)) write(level, concat(parts...).c_str());
} catch (const std::exception& error) {
    write(level, error.what());
}

// Shown with FI_LOG_LEVEL=warn.
template <class... Parts>
void warn(const Parts&... parts) {
    write_parts(Level::warning, parts...);
}

// Shown with FI_LOG_LEVEL=info.
template <class... Parts>
void info(const Parts&... parts) {
    write_parts(Level::info, parts...);
}

// One line on standard error, for what the user must see although libfabric's log is off.
void tell_user(const std::string& line);

}  // namespace srd::log
