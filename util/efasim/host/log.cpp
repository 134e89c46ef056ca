// Stands in for the provider's log, which would bring libfabric into every process.
#include "base/log.hpp"

#include <cstdio>

#include "config.hpp"

namespace srd::log {

bool enabled(Level /*level*/) { return efasim::Config::current().verbose; }

void write(Level /*level*/, const char* message) { tell_user(concat("efasim: ", message)); }

void tell_user(const std::string& line) { std::fputs((line + '\n').c_str(), stderr); }

}  // namespace srd::log
