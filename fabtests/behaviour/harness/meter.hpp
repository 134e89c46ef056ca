// Counts what one thread asks of the heap and of the kernel, with no clock and no privilege.
#pragma once

#include <cstdint>
#include <functional>

namespace behaviour {

struct Cost {
    uint64_t allocations = 0;
    uint64_t system_calls = 0;
};

// Null if both can be counted here.
const char* why_costs_are_unknown();

// Runs `round` on a thread of its own until it costs nothing, at most `attempts` times, and gives the least
// of each count. One round may be dear through no fault of its own: when the thread loses its core, the
// provider's takes over, and then they meet in the kernel.
Cost least_cost(const std::function<void()>& round, int attempts);

}  // namespace behaviour
