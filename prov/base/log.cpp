#include "base/log.hpp"

#include <rdma/providers/fi_log.h>

#include <cstdio>

#include "base/cancellation.hpp"

namespace srd::log {
namespace {

const fi_provider* attached = nullptr;

fi_log_level to_fabric(Level level) { return level == Level::warning ? FI_LOG_WARN : FI_LOG_INFO; }

}  // namespace

void attach(const fi_provider& provider) { attached = &provider; }

bool enabled(Level level) { return attached && fi_log_enabled(attached, to_fabric(level), FI_LOG_CORE); }

void write(Level level, const char* message) {
    if (!enabled(level)) return;
    const Uncancellable uncancellable;
    fi_log(attached, to_fabric(level), FI_LOG_CORE, "srd", 0, "%s\n", message);
}

// A single write, so that the lines of several ranks do not interleave.
void tell_user(const std::string& line) {
    const Uncancellable uncancellable;
    std::fputs((printable(line) + '\n').c_str(), stderr);
}

}  // namespace srd::log
