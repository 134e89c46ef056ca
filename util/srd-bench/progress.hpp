// How far a long run has come, on standard error.
#pragma once

#include <unistd.h>

#include <cmath>
#include <iostream>
#include <optional>

#include "job.hpp"

namespace bench {

// A terminal has one line rewritten. Anything else gets a line for each step, and only when asked.
class Progress {
public:
    Progress(std::optional<bool> wanted, std::size_t steps)
        : shown_(wanted.value_or(terminal_)), steps_(steps) {}
    Progress(const Progress&) = delete;
    Progress& operator=(const Progress&) = delete;
    ~Progress() { erase(); }

    void begin_step(const std::string& name) {
        if (!shown_) return;
        std::string line = '[' + std::to_string(done_ + 1) + '/' + std::to_string(steps_) + "] " + name;
        if (done_ != 0) {
            const Seconds left = (Clock::now() - start_) / done_ * (steps_ - done_);
            line += ", about " + std::to_string(std::lround(std::ceil(left.count()))) + " s left";
        }
        ++done_;
        erase();
        std::cerr << (terminal_ ? line : line + '\n');
    }

    // Makes way for other output.
    void erase() const {
        if (shown_ && terminal_) std::cerr << "\r\033[K";
    }

private:
    bool terminal_ = isatty(STDERR_FILENO) != 0;
    bool shown_;
    std::size_t steps_;
    std::size_t done_ = 0;
    Clock::time_point start_ = Clock::now();
};

}  // namespace bench
