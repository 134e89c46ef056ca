#include "device/udp/flows.hpp"

namespace srd::udp {
namespace {

constexpr std::size_t datagrams_on_trial = 4;
// A follower rests whose share has fallen below this part of the leader's window.
constexpr std::size_t least_share_divisor = 16;
constexpr Duration shortest_rail_rest = 4ms, longest_rail_rest = 1s;
// A leader that takes longer may be a slow link, even if messages never fill its window.
constexpr Duration brisk_round_trip = 200us;
// What the rails carry between two comparisons.
constexpr std::size_t contest_size = 512 * KiB;
constexpr unsigned overdue_to_depose = 3;

}  // namespace

Flows::Flows(SendHistory& history, std::size_t paths, Rails* rails) : history_(history), rails_(rails) {
    const std::size_t count = rails ? rails->size() : 1;
    members_.reserve(count);
    for (std::size_t rail = 0; rail < count; ++rail)
        members_.push_back({Flow(rails ? (*rails)[rail].round_trip : history.round_trip, history, paths)});
}

std::optional<Flows::Turn> Flows::choose_among_several(std::size_t datagram_size) const {
    const std::optional<Turn> leaders = turn_of(lead(), leader().congestion.bytes());
    const Duration leaders_time = leader().round_trip.smoothed();
    if (leaders && (leaders_time <= brisk_round_trip || datagram_size < history_.datagram_size))
        return leaders;
    for (std::size_t rail = 0; rail < members_.size(); ++rail) {
        const RoundTrip& round_trip = members_[rail].flow.round_trip;
        const bool may_be_quicker = round_trip.least() == 0s || round_trip.smoothed() < leaders_time;
        const std::optional<Turn> turn = turn_of(static_cast<RailIndex>(rail), members_[rail].share);
        if (turn && (!leaders || may_be_quicker)) return turn;
    }
    return leaders;
}

void Flows::on_delivered(RailIndex rail, std::size_t bytes, Duration round_trip, Time now) {
    if (!rails_) return;
    Member& member = members_[rail];
    member.carried += bytes;
    member.overdue = 0;
    if (member.share == 0 || round_trip == 0s) return;
    const Duration target = leader().round_trip.smoothed() + ack_delay;
    if (round_trip > target + target / 4) {
        cut_share(member, bytes - bytes * target / round_trip, now);
    } else if (round_trip <= target && 2 * (member.flow.in_flight + bytes) >= member.share) {
        member.share += member.has_overshot ? bytes / 8 : bytes;
        if (2 * member.share >= leader().congestion.bytes()) member.strikes = 0;
    }
}

void Flows::deal_shares(Time now) {
    std::size_t carried = 0;
    for (const Member& member : members_) carried += member.carried;
    if (carried >= contest_size) {
        const auto busiest = static_cast<RailIndex>(std::ranges::max_element(members_, {}, &Member::carried) -
                                                    members_.begin());
        if (members_[busiest].carried > 2 * members_[lead()].carried) promote(busiest);
        for (Member& member : members_) member.carried = 0;
    }
    shares_ = 0;
    for (std::size_t rail = 0; rail < members_.size(); ++rail) {
        Member& member = members_[rail];
        if (member.share == 0 && member.resting_until <= now)
            member.share = datagrams_on_trial * history_.datagram_size;
        member.share = rails_->followers()[rail] ? std::min(member.share, member.flow.congestion.bytes()) : 0;
        shares_ += member.share;
    }
    history_.round_trip = leader().round_trip;
}

void Flows::cut_share(Member& follower, std::size_t by, Time now) {
    follower.share -= std::min(by, follower.share);
    follower.has_overshot = true;
    if (follower.share >=
        std::max<std::size_t>(2 * history_.datagram_size, leader().congestion.bytes() / least_share_divisor))
        return;
    const Duration rest =
        std::max(shortest_rail_rest, 16 * leader().round_trip.smoothed()) * (1 << follower.strikes);
    follower.share = 0;
    follower.resting_until = now + std::min(rest, longest_rail_rest);
    if (rest < longest_rail_rest) ++follower.strikes;
}

// The leader gets longer, since its own queue grows before its round trip has shown that.
Duration Flows::patience_with(RailIndex rail) const {
    return 2 * leader().round_trip.probe_interval() + (rail == lead() ? 1ms : brisk_round_trip);
}

void Flows::on_overdue(RailIndex rail, std::size_t bytes, RailIndex overtaker, Time now) {
    Member& member = members_[rail];
    if (member.share > 0) cut_share(member, bytes / 2, now);
    if (member.overdue < overdue_to_depose) ++member.overdue;
    if (member.overdue == overdue_to_depose) {
        if (rail == lead()) promote(overtaker);
        rails_->doubt(now);
    }
    deal_shares(now);
}

void Flows::promote(RailIndex follower) {
    if (!rails_->followers()[follower]) return;
    members_[lead()].share = leader().congestion.bytes() / 4;
    rails_->promote(follower);
}

void Flows::start_afresh(Time now) {
    for (Member& member : members_) {
        member.flow.congestion.start_afresh(now);
        member.flow.paths.pardon_all();
    }
}

}  // namespace srd::udp
