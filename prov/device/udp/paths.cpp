#include "device/udp/paths.hpp"

namespace srd::udp {
namespace {

constexpr std::size_t burst_size = 32 * KiB;
constexpr unsigned sends_on_first_port = 64;
// Fewer could be the tail of a burst, lost by chance.
constexpr unsigned vanished_for_a_strike = 3;
constexpr Duration shortest_rest = 1ms;
constexpr Duration longest_rest = 1s;

}  // namespace

void Paths::on_sent(std::size_t size, bool streaming, Time now) {
    burst_bytes_ = streaming ? burst_bytes_ + size : 0;
    // The first port is shared with all that arrives, and so is the only one that a socket cannot tune to a
    // peer.
    const bool settling = ++sends_ == sends_on_first_port && current_ == 0;
    if (burst_bytes_ >= burst_size || settling) move_on(now);
}

// A failed trial holds up the stream, so trials are of one burst and far apart.
void Paths::move_on(Time now) {
    burst_bytes_ = 0;
    // Lower is better, and 0 is ready. If none is, the one that has failed least goes on.
    const auto rank = [&](std::size_t index) {
        const Path& path = paths_[index];
        const bool ready = path.resting_until <= now && (path.strikes == 0 || next_trial_at_ <= now);
        return ready ? 0 : 1 + path.strikes;
    };
    std::size_t best = (current_ + 1) % count_;
    for (std::size_t step = 2; step <= count_ && rank(best) > 0; ++step) {
        const std::size_t next = (current_ + step) % count_;
        if (rank(next) < rank(best)) best = next;
    }
    current_ = static_cast<PathIndex>(best);
    if (on_trial(current_)) next_trial_at_ = now + 8 * round_trip_.smoothed();
}

void Paths::on_round_trip(PathIndex index, Duration sample, Time now) {
    Path& path = paths_[index];
    path.vanished = 0;
    // A queue that all paths share, or a busy peer, slows the others as well.
    Duration others = Duration::max();
    for (std::size_t other = 0; other < count_; ++other) {
        const Path& rival = paths_[other];
        if (other != index && rival.newest.transmission > path.newest.transmission)
            others = std::min(others, rival.newest.round_trip);
    }
    if (others != Duration::max() && sample > 2 * std::max(others, round_trip_.smoothed()))
        rest(path, now);
    else if (path.resting_until <= now)
        path.strikes = 0;
}

void Paths::on_vanished(PathIndex index, Time now) {
    Path& path = paths_[index];
    if (path.strikes > 0 || ++path.vanished >= vanished_for_a_strike) rest(path, now);
}

void Paths::rest(Path& path, Time now) {
    if (path.resting_until > now) return;
    const Duration rest = std::max(shortest_rest, 16 * round_trip_.smoothed()) * (1 << path.strikes);
    path.resting_until = now + std::min(rest, longest_rest);
    if (rest < longest_rest) ++path.strikes;
    if (&path == &paths_[current_]) move_on(now);
}

}  // namespace srd::udp
