// How long staged datagrams may wait for the program's next poll, before the progress thread sends them.
//
// Setting that thread's timer and then waking it take a tenth of the shortest limit, or more in a virtual
// machine. So the limit grows for as long as polls keep coming first, by about the time that this saves.
#pragma once

#include <algorithm>

#include "base/clock.hpp"

namespace srd::udp {

class HoldLimit {
public:
    // Something is being held. Gives the time by which it must go.
    Time on_held(Time now) {
        held_at_ = std::min(held_at_, now);
        prompt_since_ = std::min(prompt_since_, now);
        return held_at_ + std::clamp((held_at_ - prompt_since_) / 8, shortest, longest);
    }
    void on_poll(Time now) {
        if (held_at_ != never && now - held_at_ >= shortest) prompt_since_ = never;
        held_at_ = never;
    }

private:
    static constexpr Duration shortest = 250us, longest = 8ms;

    Time held_at_ = never;
    Time prompt_since_ = never;
};

}  // namespace srd::udp
