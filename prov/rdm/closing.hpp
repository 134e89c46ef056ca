// How long a closing endpoint waits for peers that live, but do not take what it owes them.
//
// It waits for as long as they take something. After a timeout in which none has, they are asked to lift
// their limits, and after another they are given up, unless only memory is lacking. Peers that fall silent
// meanwhile end by the usual rule.
#pragma once

#include "base/log.hpp"
#include "rdm/liveness.hpp"

namespace srd::rdm {

class Closing {
public:
    enum class Stage { waiting, saying_farewell, given_up, left };

    Stage stage() const { return stage_; }
    void on_advance() { advanced_ = true; }
    // Injects would go, if there was the memory.
    void on_held() { stalled_ = {}; }
    void on_goodbye() { stage_ = Stage::left; }

    // `open` is the number of requests that have not ended. Once only the links have something left to
    // deliver, their advances count too. Until then those may be nothing but pings.
    void tick(const Settings& settings, std::size_t open, bool left_to_links) {
        const bool moved = std::exchange(open_, open) > open;
        const bool advanced = std::exchange(advanced_, false) && left_to_links;
        stalled_ = moved || advanced ? Duration{} : stalled_ + Liveness::tick_interval(settings);
        if (stalled_ <= (settings.timeout > 0s ? settings.timeout : Settings().timeout)) return;
        stalled_ = {};
        if (stage_ == Stage::waiting) {
            stage_ = Stage::saying_farewell;
        } else if (stage_ == Stage::saying_farewell && settings.timeout > 0s) {
            log::warn("an endpoint closed before a peer had taken all that it sent");
            stage_ = Stage::given_up;
        }
    }

private:
    std::size_t open_ = SIZE_MAX;
    Duration stalled_{};
    Stage stage_ = Stage::waiting;
    bool advanced_ = false;
};

}  // namespace srd::rdm
