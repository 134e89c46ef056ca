// How much a link may have in flight, and how fast it may put that on the wire.
//
// The window doubles each round trip until the first sign of congestion, and then grows by a step that
// lengthens while all stays calm. Three things shrink it:
//   marks   by half of each marked byte, which holds a switch's queue near its threshold
//   loss    by a share of the window if a queue had built up; otherwise the loss may be random, and only
//           costs in proportion
//   delay   when a queue has stood for a long while, since a busy peer causes short ones
#pragma once

#include "base/bytes.hpp"
#include "device/udp/round_trip.hpp"

namespace srd::udp {

class CongestionWindow {
public:
    CongestionWindow(RoundTrip& round_trip, std::size_t receive_window, std::size_t datagram_size)
        : round_trip_(round_trip), receive_window_(receive_window), floor_(datagram_size) {}

    std::size_t bytes() const { return window_; }

    // `outstanding` is from before the ack.
    void on_delivered(std::size_t delivered, std::size_t marked, std::size_t outstanding) {
        if (marked > 0) shrink_to(window_ - std::min(window_, marked / 2));
        round_bytes_ += delivered;
        if (round_bytes_ >= window_) {
            round_bytes_ = 0;
            ++calm_rounds_;
        }
        // A window that is not being used has proved nothing.
        if (2 * outstanding < window_) return;
        const std::size_t step = least_step * std::min<std::size_t>(1 + calm_rounds_ / 4, 16);
        const std::size_t growth = starting_ ? delivered : step * (delivered - marked) / window_;
        window_ = std::min(window_ + growth, ceiling());
    }

    void on_loss(std::size_t lost, Time sent_at, Time now) {
        // The losses of one flight take half of the window at most.
        if (sent_at > recovery_began_) {
            recovery_began_ = now;
            recovery_floor_ = window_ / 2;
            const Duration least = round_trip_.least();
            if (starting_ || round_trip_.smoothed() > least + least / 4 + jitter) shrink_to(window_ * 7 / 10);
        }
        if (window_ > recovery_floor_) shrink_to(window_ - std::min(window_ - recovery_floor_, 2 * lost));
    }

    void on_round_trip(Duration sample, Time now) {
        if (watch_began_ == never) watch_began_ = now;
        shortest_ = std::min(shortest_, sample);
        if (now - watch_began_ < std::max(standing_time, 2 * round_trip_.smoothed())) return;
        const Duration least = round_trip_.least();
        if (shortest_ > least + std::max(tolerated_delay, least / 2)) {
            if (window_ > initial_window)
                shrink_to(std::max(initial_window, window_ * 7 / 10));
            else
                round_trip_.raise_least(shortest_);  // the queue is not ours
        }
        watch_began_ = now;
        shortest_ = Duration::max();
    }

    // Spreads a window over half of the round trip, which holds nothing back on a short path.
    Time paced_until() const { return paced_until_; }
    void on_sent(std::size_t size, Time now) {
        paced_until_ = std::max(paced_until_, now - burst_time) +
                       round_trip_.least() * static_cast<long>(size) / static_cast<long>(2 * window_);
    }

private:
    static constexpr std::size_t initial_window = 64 * KiB;
    static constexpr std::size_t least_step = 1500;
    static constexpr Duration jitter = 200us;  // of hosts, and not a queue
    static constexpr Duration tolerated_delay = 1ms;
    static constexpr Duration standing_time = 20ms;
    static constexpr Duration burst_time = 250us;

    // The peer's socket need not hold what is on the wire, so long as the peer drains it this often.
    std::size_t ceiling() const {
        constexpr Duration drain_interval = 500us;
        return std::max(initial_window, receive_window_ * (1 + round_trip_.least() / drain_interval));
    }

    void shrink_to(std::size_t window) {
        window_ = std::max(window, floor_);
        starting_ = false;
        calm_rounds_ = 0;
    }

    RoundTrip& round_trip_;
    std::size_t receive_window_;
    std::size_t floor_;
    std::size_t window_ = initial_window;
    bool starting_ = true;
    std::size_t round_bytes_ = 0;
    std::size_t calm_rounds_ = 0;

    Time recovery_began_ = Time::min();
    std::size_t recovery_floor_ = 0;

    Time watch_began_ = never;
    Duration shortest_ = Duration::max();  // round trip since then

    Time paced_until_{};
};

}  // namespace srd::udp
