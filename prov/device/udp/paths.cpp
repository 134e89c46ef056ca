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

// Every other try is from the first port, the only one that hears of a peer that has gone or restarted.
void Paths::on_silence() {
    if (silences_ == 0) last_tried_ = current_;
    if (++silences_ % 2 == 1) last_tried_ = static_cast<PathIndex>((last_tried_ + 1) % count_);
    current_ = silences_ % 2 == 1 ? last_tried_ : 0;
}

void Paths::move_on(Time now) {
    burst_bytes_ = 0;
    std::size_t best = current_;
    for (std::size_t step = 1; step <= count_; ++step) {
        const std::size_t next = (current_ + step) % count_;
        if (paths_[next].resting_until < paths_[best].resting_until || paths_[next].resting_until <= now)
            best = next;
        if (paths_[next].resting_until <= now) break;
    }
    current_ = static_cast<PathIndex>(best);
}

void Paths::on_round_trip(PathIndex index, Duration sample, Time now) {
    Path& path = paths_[index];
    silences_ = 0;
    path.vanished = 0;
    // A queue that all paths share, or a busy peer, slows the others as well.
    Duration others = Duration::max();
    for (std::size_t other = 0; other < count_; ++other) {
        const Path& rival = paths_[other];
        if (other != index && rival.newest.transmission > path.newest.transmission)
            others = std::min(others, rival.newest.round_trip);
    }
    if (others != Duration::max() && sample > 2 * others)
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
