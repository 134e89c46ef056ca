// How long a closing endpoint waits for peers that live, but do not take what it owes them.
//
// It waits for as long as they take something. After a timeout in which none has, they are asked to lift
// their limits, and after another they are given up. Peers that fall silent meanwhile end by the usual rule.
#pragma once

#include "rdm/liveness.hpp"

namespace srd::rdm {

class Closing {
public:
    enum class Step { wait, say_farewell, give_up };

    void on_advance() { advanced_ = true; }
    bool has_given_up() const { return given_up_; }

    // `owed` is the number of requests that have not ended.
    Step tick(const Settings& settings, std::size_t owed) {
        const bool moved = std::exchange(owed_, owed) > owed;
        // Until the farewell, what links deliver may be nothing but pings.
        const bool advanced = std::exchange(advanced_, false) && said_farewell_;
        stalled_ = moved || advanced ? Duration{} : stalled_ + Liveness::tick_interval(settings);
        if (stalled_ <= (settings.timeout > 0s ? settings.timeout : Settings().timeout)) return Step::wait;
        stalled_ = {};
        given_up_ = said_farewell_ && settings.timeout > 0s;
        return given_up_                             ? Step::give_up
               : std::exchange(said_farewell_, true) ? Step::wait
                                                     : Step::say_farewell;
    }

private:
    std::size_t owed_ = SIZE_MAX;
    Duration stalled_{};
    bool advanced_ = false;
    bool said_farewell_ = false;
    bool given_up_ = false;
};

}  // namespace srd::rdm
