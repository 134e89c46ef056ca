// Keeps released registrations for the next time, for as long as their pages stay where they were.
#pragma once

#include <memory>

#include "base/clock.hpp"
#include "memory/registrar.hpp"

namespace srd {

struct CacheLimits {
    std::size_t count;
    std::size_t bytes;    // in whole pages
    Duration idle = 10s;  // so that an idle process has nothing to keep looking at
};

// A registrar that stands in front of `device`, which must take calls from any thread. Null, with the reason
// in the log, if a limit is 0, the device does not pin or the kernel will not name physical pages.
//
// A request with remote rights is given only a registration of the very same bytes, so that a key opens no
// more than was asked. Two such requests do share a key, unless the first has been retired.
std::unique_ptr<Registrar> with_cache(Registrar& device, CacheLimits limits);

}  // namespace srd
