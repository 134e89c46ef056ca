#pragma once

#include <chrono>
#include <ctime>

namespace srd {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;
using namespace std::chrono_literals;

inline constexpr Time never = Time::max();

inline timespec to_timespec(Duration duration) {
    if (duration < 0ns) return {};
    return {duration / 1s, (duration % 1s) / 1ns};
}

// libfabric's time-outs are in milliseconds, and a negative one is endless.
inline Time deadline_after(int timeout_ms) {
    return timeout_ms < 0 ? never : Clock::now() + std::chrono::milliseconds(timeout_ms);
}

}  // namespace srd
