// Finds the largest datagram that gets through, where a path drops larger ones and says nothing.
//
// A round of size probes has one of each likely size, and the peer echoes those that arrive. When the
// smallest keeps coming back and the size in use does not, the link narrows. Later rounds widen it again.
#pragma once

#include <algorithm>
#include <array>

#include "device/udp/wire.hpp"

namespace srd::udp {

class SizeSearch {
public:
    // Descending, so that the echo of the smallest ends the round.
    static std::array<std::size_t, 3> probe_sizes(std::size_t limit) {
        constexpr std::size_t ethernet = 1452;  // under IPv6
        return {limit, std::min(ethernet, limit), min_datagram_size};
    }

    // Whether a round may start, because datagrams keep getting lost...
    bool begin_for_loss(Time now, Duration round_trip) { return begin(now, round_trip); }
    // ...or to see whether a narrowed path has widened, which is tried ever more rarely.
    bool begin_for_width(Time now, Duration round_trip) {
        return begin(now, std::max(round_trip, std::clamp<Duration>(began_ - narrowed_, 1ms, 10s)));
    }

    // The size to use from now on, or nothing if that takes another round.
    std::optional<std::size_t> on_echo(std::size_t echoed, std::size_t in_use) {
        largest_ = std::max(largest_, echoed);
        if (echoed > min_datagram_size) return std::max(echoed, in_use);
        if (largest_ < in_use && ++rounds_ < rounds_to_narrow) return std::nullopt;
        rounds_ = 0;
        return std::exchange(largest_, 0);
    }
    void on_narrowed(Time now) { narrowed_ = began_ = now; }

private:
    static constexpr unsigned rounds_to_narrow = 5;

    bool begin(Time now, Duration pause) {
        if (now - began_ < pause) return false;
        began_ = now;
        return true;
    }

    Time began_{};
    Time narrowed_{};
    unsigned rounds_ = 0;      // in which only smaller sizes came back...
    std::size_t largest_ = 0;  // ...up to this
};

}  // namespace srd::udp
