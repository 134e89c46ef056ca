// Keeps released registrations for the next time, for as long as their pages stay mapped.
#pragma once

#include <memory>

#include "memory/registrar.hpp"

namespace srd {

class UnmapMonitor;

struct CacheLimits {
    std::size_t count;
    std::size_t bytes;  // in whole pages
};

// A registrar that stands in front of `device`, for as many callers at once as that takes. Null, with the
// reason in the log, if a limit is 0, the device does not pin or the kernel will not report unmaps.
//
// A request with remote rights is given only a registration of the very same bytes, so that a key opens no
// more than was asked. Two such requests do share a key, unless the first has been retired.
std::unique_ptr<Registrar> with_cache(Registrar& device, CacheLimits limits);

// The cache itself, with a monitor of the caller's choice.
std::unique_ptr<Registrar> with_cache(Registrar& device, CacheLimits limits, UnmapMonitor& monitor);

}  // namespace srd
