#include "device/udp/congestion.hpp"

#include <utility>

namespace srd::udp {
namespace {

constexpr std::size_t least_step = 1500;
constexpr std::size_t most_calm_rounds = 1024;
// The hosts' own delays can look like a queue, so a window this small never loses a share for one.
constexpr std::size_t small_window = 128 * KiB;
constexpr Duration tolerated_delay = 200us;
constexpr Duration standing_time = 2ms;
// From this round trip on, a path is long: too few rounds pass for small steps to make up for random loss.
constexpr Duration long_path = 1ms;

}  // namespace

void CongestionWindow::on_delivered(std::size_t delivered, std::size_t marked, std::size_t outstanding) {
    if (marked > 0) back_off_to(window_ - std::min(window_, marked / 2));
    watched_bytes_ += delivered;
    round_bytes_ += delivered;
    if (round_bytes_ >= window_) {
        round_bytes_ = 0;
        calm_rounds_ = std::min(calm_rounds_ + 1, most_calm_rounds);
    }
    // A window that is not being used has proved nothing.
    if (2 * outstanding < window_ || (is_long() ? lately_shortest() : latest_) > longest_tolerated()) return;
    const std::size_t growth = starting_ ? delivered : step() * (delivered - marked) / window_;
    window_ = std::min(window_ + growth, ceiling());
}

void CongestionWindow::on_loss(std::size_t lost, Time sent_at, Time now) {
    if (sent_at < started_at_) return;
    // The losses of one flight take half of the window at most.
    if (sent_at > recovery_began_) {
        recovery_began_ = now;
        recovery_floor_ = window_ / 2;
        if (starting_)
            back_off_to(window_ * 7 / 10);
        else if (queue_has_built())
            back_off_to(std::clamp(small_window, window_ * 7 / 10, window_));
    }
    if (window_ > recovery_floor_)
        window_ = std::max(floor_, window_ - std::min(window_ - recovery_floor_, 2 * lost));
}

void CongestionWindow::on_round_trip(Duration sample, Time now) {
    if (watch_began_ == never) watch_began_ = now;
    latest_ = sample;
    shortest_ = std::min(shortest_, sample);
    if (now - watch_began_ < standing_time || watched_bytes_ < 2 * window_) return;
    if (shortest_ > longest_tolerated()) {
        const long percent = std::clamp<long>(100 * longest_tolerated() / shortest_, 50, 70);
        if (window_ > initial_window)
            back_off_to(std::max(initial_window, window_ * percent / 100));
        else
            round_trip_.raise_least(shortest_);  // the queue is not ours
    }
    watch_began_ = now;
    watched_bytes_ = 0;
    earlier_shortest_ = std::exchange(shortest_, Duration::max());
}

void CongestionWindow::start_afresh(Time now) {
    window_ = initial_window;
    starting_ = true;
    started_at_ = now;
}

bool CongestionWindow::is_long() const { return round_trip_.least() >= long_path; }

// A busy host delays many samples by milliseconds, but only a queue delays them all.
Duration CongestionWindow::lately_shortest() const { return std::min(shortest_, earlier_shortest_); }

bool CongestionWindow::queue_has_built() const {
    const Duration least = round_trip_.least();
    if (is_long()) return lately_shortest() > least + least / 4;
    return round_trip_.smoothed() > least + least / 8 + ack_delay;
}

Duration CongestionWindow::longest_tolerated() const {
    const Duration least = round_trip_.least();
    return least + std::max(tolerated_delay, least / 2);
}

// For each round trip. Behind a queue it never lengthens, or whoever has been lucky would take over.
std::size_t CongestionWindow::step() const {
    if (queue_has_built()) return window_ > small_window ? 4 * least_step : least_step;
    if (is_long()) return std::max(least_step, window_ / 4);
    const std::size_t calm = 1 + calm_rounds_ / 4;
    return std::max(least_step, std::min(least_step * calm * calm, window_ / 16));
}

// The peer's socket need not hold what is on the wire, so long as the peer drains it this often.
std::size_t CongestionWindow::ceiling() const {
    constexpr Duration drain_interval = 500us;
    return std::max(initial_window, receive_window_ * (1 + round_trip_.least() / drain_interval));
}

void CongestionWindow::back_off_to(std::size_t window) {
    window_ = std::max(window, floor_);
    starting_ = false;
    calm_rounds_ = 0;
}

}  // namespace srd::udp
