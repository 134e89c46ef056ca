// Replaces operator new for the whole process, to count the provider's allocations and to make some fail.
#pragma once

#include <cstdint>

namespace random_calls {

// About one allocation in `period` starts a run of `burst` failures, on any thread. A period of 0 stops them.
void fail_allocations(uint64_t seed, unsigned period, unsigned burst);

// The test's own allocations never fail: its thread is spared except while one of these exists.
struct InProvider {
    InProvider();
    InProvider(const InProvider&) = delete;
    ~InProvider();
};
void spare_this_thread();

long live_allocations();
long failed_allocations();

}  // namespace random_calls
