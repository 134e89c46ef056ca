// How long staged datagrams may wait for the program's next poll, before the progress thread sends them.
//
// Setting that thread's timer and then waking it take a tenth of the shortest limit, or more in a virtual
// machine. So the limit grows for as long as polls keep coming first, by about the time that this saves.
#pragma once

#include <algorithm>
#include <utility>

#include "base/clock.hpp"

namespace srd::udp {

class HoldLimit {
public:
    // Something is being held. Gives the time by which it must go.
    Time on_held(Time now) {
        held_at_ = std::min(held_at_, now);
        return held_at_ + limit_;
    }
    void on_poll(Time now) {
        if (held_at_ == never) return;
        const Duration saving = std::min(now - std::exchange(ended_at_, now), shortest) / 8;
        limit_ =
            now - std::exchange(held_at_, never) < shortest ? std::min(limit_ + saving, longest) : shortest;
    }

private:
    static constexpr Duration shortest = 250us, longest = 8ms;

    Time held_at_ = never;
    Time ended_at_{};  // the hold before
    Duration limit_ = shortest;
};

}  // namespace srd::udp
