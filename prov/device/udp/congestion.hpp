// What a sender has learnt about its path.
#pragma once

#include <algorithm>

#include "base/bytes.hpp"
#include "base/clock.hpp"

namespace srd::udp {

// How long a polling receiver waits for data of its own to carry an ack.
inline constexpr Duration ack_delay = 25us;

class RoundTrip {
public:
    void sample(Duration measured) {
        if (least_ == Duration::max()) {
            smoothed_ = measured;
            deviation_ = measured / 2;
        }
        least_ = std::min(least_, measured);
        deviation_ += (std::chrono::abs(smoothed_ - measured) - deviation_) / 4;
        smoothed_ += (measured - smoothed_) / 8;
    }

    Duration least() const { return least_; }
    Duration smoothed() const { return smoothed_; }
    // Silence for this long suggests that the tail of a burst was lost.
    Duration probe_interval() const { return smoothed_ + std::max(4 * deviation_, smoothed_) + ack_delay; }

private:
    Duration smoothed_ = 500us;
    Duration deviation_ = 0us;
    Duration least_ = Duration::max();
};

// Doubles each round trip until the first loss, then grows additively and shrinks multiplicatively.
class CongestionWindow {
public:
    std::size_t bytes() const { return std::min(window_, ceiling_); }
    void set_ceiling(std::size_t receive_window) { ceiling_ = std::max(receive_window, floor); }

    void on_delivered(std::size_t delivered, std::size_t in_flight) {
        // A window that is not being used has proved nothing.
        if (2 * in_flight < window_ || window_ >= ceiling_) return;
        window_ += window_ < threshold_ ? delivered : std::max<std::size_t>(1, growth * delivered / window_);
    }

    // Losses from one flight count once.
    void on_loss(Time sent_at, Time now) {
        if (sent_at <= shrunk_at_) return;
        shrunk_at_ = now;
        window_ = threshold_ = std::max(floor, bytes() * 7 / 10);
    }

private:
    static constexpr std::size_t floor = 32 * KiB;
    static constexpr std::size_t growth = 8 * KiB;  // each round trip

    std::size_t window_ = 128 * KiB;
    std::size_t threshold_ = SIZE_MAX;
    std::size_t ceiling_ = floor;
    Time shrunk_at_ = Time::min();
};

}  // namespace srd::udp
