// Whether the program answers a peer at once, so that an ack which the peer wants promptly can go with the
// answer. An ack of its own would hold the answer up for as long as a send takes, and then be read first.
#pragma once

#include <utility>

#include "device/udp/round_trip.hpp"

namespace srd::udp {

class ReplyHabit {
public:
    // The peer wants an ack, perhaps only because much has come and more follows. Says whether that should
    // wait for an answer, for up to ack_delay.
    bool on_asked(Time now, bool more_follows = false) {
        if (std::exchange(more_follows_, more_follows)) asked_at_ = never;
        if (asked_at_ != never && now - asked_at_ > 2 * ack_delay) on_missed(now);
        asked_at_ = std::min(asked_at_, now);
        return has_formed();
    }
    void on_data_sent(Time now) {
        if (asked_at_ == never) return;
        if (now - asked_at_ > 2 * ack_delay) return on_missed(now);
        asked_at_ = never;
        ++answers_;
    }
    void on_ack_sent(Time now) {
        if (has_formed() && asked_at_ != never) on_missed(now);
    }

private:
    static constexpr std::uint64_t least_needed = 4, promising_run = 16, most_needed = 4096;
    static constexpr Duration saving = 4us;  // by each answer

    bool has_formed() const { return answers_ >= answers_needed_; }
    // The peer has waited in vain, and for long if the program went to compute. Unless the run made up for
    // that, the next must be longer before it is trusted.
    void on_missed(Time now) {
        const auto cost = static_cast<std::uint64_t>((now - asked_at_) / saving);
        if (has_formed())
            answers_needed_ = answers_ - answers_needed_ >= cost
                                  ? least_needed
                                  : std::min(answers_needed_ + 4 * cost, most_needed);
        else if (answers_ >= promising_run)
            answers_needed_ -= answers_ / 2;
        asked_at_ = never;
        answers_ = 0;
    }

    Time asked_at_ = never;      // and not answered
    std::uint64_t answers_ = 0;  // in a row
    std::uint64_t answers_needed_ = least_needed;
    bool more_follows_ = false;
};

}  // namespace srd::udp
