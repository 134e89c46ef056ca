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

// Shown with FI_LOG_LEVEL=warn.
template <class... Parts>
void warn(const Parts&... parts) {
    if (enabled(Level::warning)) write(Level::warning, concat(parts...).c_str());
}

// Shown with FI_LOG_LEVEL=info.
template <class... Parts>
void info(const Parts&... parts) {
    if (enabled(Level::info)) write(Level::info, concat(parts...).c_str());
}

// One line on standard error, for what the user must see although libfabric's log is off.
void tell_user(const std::string& line);

}  // namespace srd::log
