// What a sender has in flight on each rail, and where the next batch goes. Most links have one flow.
//
// The leader has its whole congestion window. A follower has a share of its own, which grows while its round
// trip is shorter than the leader's and shrinks when it is longer. So each holds what it carries in the same
// time, and none delays a message. One whose share is not worth having rests, and is tried ever more rarely.
#pragma once

#include "device/udp/congestion.hpp"
#include "device/udp/paths.hpp"
#include "device/udp/rails.hpp"

namespace srd::udp {

// All that an idle link keeps of its sending half.
struct SendHistory {
    Sequence acknowledged = first_sequence;
    RoundTrip round_trip;  // of the leader
    std::uint32_t receive_window = 0;
    std::uint16_t datagram_size = min_datagram_size;
    PathIndex path = 0;
    std::uint8_t marks = 0;
};

struct Flow {
    Flow(RoundTrip& round_trip, const SendHistory& history, std::size_t path_count)
        : round_trip(round_trip),
          congestion(round_trip, history.receive_window, history.datagram_size),
          paths(round_trip, path_count, history.path) {}

    RoundTrip& round_trip;
    CongestionWindow congestion;
    Paths paths;
    std::size_t in_flight = 0;  // sent, and neither delivered nor lost
    Newest newest;
    Duration reordering{};
};

class Flows {
public:
    struct Turn {
        RailIndex rail;
        std::size_t room;  // which one datagram may overrun
    };

    // `rails` may be null.
    Flows(SendHistory& history, std::size_t paths, Rails* rails);

    Flow& operator[](RailIndex rail) { return members_[rail].flow; }
    RailIndex lead() const { return rails_ ? rails_->leader() : 0; }
    const Flow& leader() const { return members_[lead()].flow; }
    // What all may have outstanding.
    std::size_t window() const { return leader().congestion.bytes() + shares_; }

    // Nothing until an ack has made room. New data that was packed within the window always has room on a
    // lone flow.
    std::optional<Turn> choose(std::size_t datagram_size, bool resending) const {
        if (shares_ > 0) [[unlikely]]
            return choose_among_several(datagram_size);
        return resending ? turn_of(lead(), leader().congestion.bytes()) : Turn{lead(), SIZE_MAX};
    }

    // For each rail on which an ack has delivered something. `round_trip` is 0 if it has timed nothing.
    void on_delivered(RailIndex rail, std::size_t bytes, Duration round_trip, Time now);
    // After those, and when the rails have changed.
    void review(Time now) {
        if (rails_) deal_shares(now);
    }
    // How long a datagram may take that only other rails have overtaken, and that it has taken longer.
    Duration patience_with(RailIndex rail) const;
    void on_overdue(RailIndex rail, std::size_t bytes, RailIndex overtaker, Time now);
    void start_afresh(Time now);

private:
    struct Member {
        Flow flow;
        std::size_t share = 0;
        std::size_t carried = 0;  // lately
        Time resting_until{};
        bool has_overshot = false;
        std::uint8_t strikes = 0;
        std::uint8_t overdue = 0;  // in a row
    };

    std::optional<Turn> turn_of(RailIndex rail, std::size_t limit) const {
        const std::size_t in_flight = members_[rail].flow.in_flight;
        return in_flight < limit ? std::optional(Turn{rail, limit - in_flight}) : std::nullopt;
    }
    std::optional<Turn> choose_among_several(std::size_t datagram_size) const;
    void deal_shares(Time now);
    void cut_share(Member& follower, std::size_t by, Time now);
    void promote(RailIndex follower);

    SendHistory& history_;
    Rails* rails_;
    std::vector<Member> members_;
    std::size_t shares_ = 0;
};

}  // namespace srd::udp
