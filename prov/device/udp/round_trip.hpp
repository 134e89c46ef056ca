#pragma once

#include <algorithm>

#include "base/clock.hpp"

namespace srd::udp {

// How long a polling receiver waits for data of its own to carry an ack.
inline constexpr Duration ack_delay = 25us;

class RoundTrip {
public:
    void sample(Duration measured) {
        // Any longer, and it has timed an outage or a stopped peer.
        measured = std::clamp<Duration>(measured, 1ns, 1s);
        if (least_ == 0s) {
            least_ = smoothed_ = measured;
            deviation_ = measured / 2;
        }
        least_ = std::min(least_, measured);
        deviation_ += (std::chrono::abs(smoothed_ - measured) - deviation_) / 4;
        smoothed_ += (measured - smoothed_) / 8;
    }
    // The route has become longer.
    void raise_least(Duration least) { least_ = least; }

    Duration least() const { return least_; }  // 0 until measured
    Duration smoothed() const { return smoothed_; }
    // Silence for this long suggests that the tail of a burst was lost.
    Duration probe_interval() const { return smoothed_ + std::max(4 * deviation_, smoothed_) + ack_delay; }

private:
    Duration smoothed_ = 500us;
    Duration deviation_{};
    Duration least_{};
};

}  // namespace srd::udp
