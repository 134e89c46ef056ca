// What makes a device's acknowledgement mean that a packet arrives.
//
// The device acknowledges even for a link that its provider has ended. So each header has the number of a
// round, and echoes the peer's latest. An echo is a pledge to raise whatever our device takes within a term
// of our hearing that round. The peer counts the term from when it began the round, which was earlier.
//
// Eight bits do, since rounds come only a few to a term, and the timeout ends a packet within a few terms or
// some tens of seconds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/clock.hpp"
#include "base/settings.hpp"

namespace srd::efa {

// Ours to the peer.
class Pledge {
public:
    // It has run out by the time that a silent peer is given up.
    static std::chrono::milliseconds term(const Settings& settings) {
        const auto half = std::chrono::duration_cast<std::chrono::milliseconds>(settings.timeout / 2);
        return settings.timeout == 0s ? 1s : std::min(half, 1000ms);
    }

    // For a header that is about to go.
    std::uint8_t echo() {
        echoed_ = true;
        return echo_;
    }
    bool has_news() const { return !echoed_; }
    void hear(std::uint8_t round, Time now, const Settings& settings) {
        if (sealed_ || static_cast<std::int8_t>(round - echo_) <= 0) return;
        echo_ = round;
        echoed_ = false;
        until_ = now + term(settings);
    }

    Time until() const { return until_; }
    // It is not renewed.
    void seal() { sealed_ = true; }
    bool sealed() const { return sealed_; }
    // The peer no longer counts on it.
    void release() { until_ = {}; }

private:
    Time until_{};
    std::uint8_t echo_ = 0;
    bool echoed_ = true;
    bool sealed_ = false;
};

// The peer's to us.
class Trust {
public:
    // Less an eighth, for clocks that differ and completions that are late.
    void agree_on(Duration term) { term_ = term - term / 8; }

    bool wants_round() const { return !open_ && Clock::now() >= began_ + term_ / 4; }
    // For a header that is about to go.
    std::uint8_t round() {
        if (wants_round()) begin_round();
        return round_;
    }
    // For a question. The round that is open may be too old for its echo to be of use.
    void freshen() {
        if (!open_ || std::exchange(may_freshen_, false)) begin_round();
    }
    // Says whether that has ended the round.
    bool hear(std::uint8_t echo) {
        if (!open_ || echo != round_) return false;
        open_ = false;
        may_freshen_ = true;
        until_ = began_ + term_;
        return true;
    }

    // Whether the peer raises what its device had acknowledged by then.
    bool covers(Time time) const { return time <= until_; }
    // No echo changes this.
    void settle(Time until) {
        open_ = false;
        until_ = until;
    }

private:
    void begin_round() {
        ++round_;
        began_ = Clock::now();
        open_ = true;
    }

    Duration term_{};
    Time began_{};
    Time until_{};
    std::uint8_t round_ = 0;
    bool open_ = false;
    bool may_freshen_ = true;
};

}  // namespace srd::efa
