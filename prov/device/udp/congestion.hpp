// How much a link may have in flight, and how fast it may put that on the wire.
//
// The window doubles each round trip until the first sign of congestion, and then grows by a step that
// lengthens while all stays calm, or on a long path by a share of itself. Three things shrink it:
//   marks   by half of each marked byte, which holds a switch's queue near its threshold
//   loss    by a share of the window if a queue had built up; otherwise the loss may be random, and only
//           costs in proportion
//   delay   when a queue has stood for a while, since a busy peer causes short ones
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
    void on_delivered(std::size_t delivered, std::size_t marked, std::size_t outstanding);
    void on_loss(std::size_t lost, Time sent_at, Time now);
    void on_round_trip(Duration sample, Time now);
    // What has been sent so far says nothing of congestion.
    void start_afresh(Time now);

    // Spreads a window over half of the round trip, which holds nothing back on a short path.
    Time paced_until() const { return paced_until_; }
    void on_sent(std::size_t size, Time now) {
        paced_until_ = std::max(paced_until_, now - burst_time) +
                       round_trip_.least() * static_cast<long>(size) / static_cast<long>(2 * window_);
    }

private:
    static constexpr std::size_t initial_window = 64 * KiB;
    static constexpr Duration burst_time = 250us;

    bool is_long() const;
    Duration lately_shortest() const;
    bool queue_has_built() const;
    Duration longest_tolerated() const;
    std::size_t step() const;
    std::size_t ceiling() const;
    void back_off_to(std::size_t window);

    RoundTrip& round_trip_;
    std::size_t receive_window_;
    std::size_t floor_;
    std::size_t window_ = initial_window;
    bool starting_ = true;
    std::size_t round_bytes_ = 0;
    std::size_t calm_rounds_ = 0;

    Time started_at_ = Time::min();
    Time recovery_began_ = Time::min();
    std::size_t recovery_floor_ = 0;

    Duration latest_{};  // round trip
    Time watch_began_ = never;
    std::size_t watched_bytes_ = 0;                // delivered since then...
    Duration shortest_ = Duration::max();          // ...and the shortest of their round trips
    Duration earlier_shortest_ = Duration::max();  // in the watch before

    Time paced_until_{};
};

}  // namespace srd::udp
