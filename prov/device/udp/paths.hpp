// Which source port each burst leaves from. Bursts take the paths in turn. One that loses what the others
// deliver, or is much slower, rests for a time that doubles with each failed trial.
#pragma once

#include <array>

#include "device/udp/network.hpp"
#include "device/udp/round_trip.hpp"

namespace srd::udp {

// The last datagram, in the order of sending, that is known to have arrived.
struct Newest {
    std::uint64_t transmission = 0;
    Duration round_trip{};
};

class Paths {
public:
    Paths(const RoundTrip& round_trip, std::size_t count, PathIndex first)
        : round_trip_(round_trip), count_(count), current_(static_cast<PathIndex>(first % count)) {}

    PathIndex current() const { return current_; }
    // A lone exchange keeps its path, since only a stream needs more.
    void on_sent(std::size_t size, bool streaming, Time now);
    // Nothing is coming back, so the next burst tries another path.
    void on_silence() { current_ = static_cast<PathIndex>((current_ + 1) % count_); }

    Newest& newest(PathIndex path) { return paths_[path].newest; }
    void on_round_trip(PathIndex path, Duration sample, Time now);
    // A datagram is overdue, and nothing later on its path has arrived.
    void on_vanished(PathIndex path, Time now);
    bool on_trial(PathIndex path) const { return paths_[path].strikes > 0; }
    void pardon_all() {
        for (Path& path : paths_) path = {.newest = path.newest};
    }

private:
    struct Path {
        Newest newest;
        Time resting_until{};
        std::uint8_t vanished = 0;  // in a row
        std::uint8_t strikes = 0;
    };

    void move_on(Time now);
    void rest(Path& path, Time now);

    const RoundTrip& round_trip_;
    std::size_t count_;
    PathIndex current_;
    std::size_t burst_bytes_ = 0;
    std::uint64_t sends_ = 0;
    Time next_trial_at_{};
    std::array<Path, max_paths> paths_;
};

}  // namespace srd::udp
