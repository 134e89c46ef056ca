#include "device/udp/rails.hpp"

namespace srd::udp {
namespace {

constexpr unsigned misses_to_go_down = 4;
constexpr Duration shortest_round = 1ms;
constexpr Duration shortest_exploring_interval = 50ms, longest_exploring_interval = 1s;
// For a rail that has not been tried, and may have to ask ARP.
constexpr Duration patience_after_refusals = 50ms;
// A management network is not worth loading for what it adds.
constexpr unsigned slowest_follower = 8;

Listing listing_of(const Gid& gid, std::span<const Listing> listings) {
    const auto found = std::ranges::find(listings, gid, &Listing::gid);
    return found != listings.end() ? *found
                                   : Listing{gid, 0, max_datagram_size, UINT8_MAX, InterfaceKind::nic};
}

Rail make_rail(const Network& network, const Way& way, const Listing& near, const Listing& far) {
    const std::size_t size = std::min<std::size_t>(network.datagram_size(way.route), far.datagram_size);
    const auto kind_of = [&](const Listing& end) {
        // A bridge that leads to another host's is a network like any other.
        const bool shared = end.kind == InterfaceKind::internal && way.reach == Way::Reach::on_subnet;
        return shared ? InterfaceKind::nic : end.kind;
    };
    const auto [slower, faster] = std::minmax(near.megabits, far.megabits);
    return {
        .route = way.route,
        .megabits = slower != 0 ? slower : faster,
        .datagram_size = static_cast<std::uint16_t>(std::clamp(size, min_datagram_size, max_datagram_size)),
        .near_interface = near.interface,
        .far_interface = far.interface,
        .kind = std::max(kind_of(near), kind_of(far))};
}

bool is_better(const Rail& one, const Rail& other) {
    return one.kind != other.kind ? one.kind < other.kind
                                  : other.megabits != 0 && one.megabits > other.megabits;
}

}  // namespace

std::unique_ptr<Rails> Rails::find(const Network& network, const Route& first, std::span<const Listing> ours,
                                   std::span<const Listing> theirs) {
    if (theirs.empty() || is_loopback(first.gid)) return nullptr;
    std::vector<Way> ways{{first}};
    std::vector<Way> spares;
    for (std::size_t index = 0; index < theirs.size(); ++index) {
        if (is_loopback(theirs[index].gid)) continue;
        const std::vector<Way> found = network.ways_to({theirs[index].gid, first.qpn});
        for (const Way& way : found) {
            // Where all share a subnet, each of the peer's addresses is paired with another of ours.
            if (way.route == first)
                ways.front() = way;
            else if (!way.stays_here)
                (&way == &found[index % found.size()] ? ways : spares).push_back(way);
        }
    }
    ways.insert(ways.end(), spares.begin(), spares.end());
    ways.resize(std::min(ways.size(), max_rails));
    if (ways.size() == 1 || ways.front().stays_here) return nullptr;
    std::vector<Rail> rails;
    rails.reserve(ways.size());
    for (const Way& way : ways)
        rails.push_back(
            make_rail(network, way, listing_of(way.source, ours), listing_of(way.route.gid, theirs)));
    auto found = std::make_unique<Rails>(std::move(rails));
    found->choose_leader();
    return found;
}

void Rails::promote(RailIndex follower) {
    leader_ = follower;
    changed_ = true;
    choose_followers();
}

bool Rails::includes(const Gid& gid) const {
    return std::ranges::any_of(rails_, [&](const Rail& rail) { return rail.route.gid == gid; });
}

bool Rails::has_reached(const Place& place) const {
    for (std::size_t index = 0; index < size(); ++index) {
        if (reached_[index] && Place(rails_[index].route) == place) return true;
    }
    return false;
}

Trouble Rails::trouble_at(const Gid& gid) const {
    const auto found = std::ranges::find(rails_, gid, [](const Rail& rail) { return rail.route.gid; });
    return found == rails_.end() ? Trouble::none : found->trouble;
}

void Rails::doubt(Time now) {
    probes_all_ = true;
    round_at_ = std::min(round_at_, std::max(now, last_round_ + round_time()));
}

void Rails::explore(Time now) {
    explore_interval_ =
        std::clamp(2 * explore_interval_, shortest_exploring_interval, longest_exploring_interval);
    explore_at_ = now + explore_interval_;
    if (up_.count() < size()) doubt(now);
}

RailSet Rails::begin_round(Time now, std::uint64_t& failures) {
    if (now < round_at_) return {};
    round_at_ = never;
    last_round_ = now;
    // If none has answered, it is the peer that is silent.
    const RailSet missed = std::exchange(answered_, false) ? up_ & awaited_ : RailSet();
    for (std::size_t index = 0; index < size(); ++index) {
        if (!missed[index] || ++rails_[index].misses < misses_to_go_down) continue;
        take_down(index, now);
        ++failures;
    }
    return awaited_ = std::exchange(probes_all_, false) ? RailSet((1U << size()) - 1) : up_;
}

void Rails::on_echo(RailIndex index, Time now) {
    rails_[index].misses = 0;
    rails_[index].trouble = Trouble::none;
    awaited_[index] = false;
    answered_ = reached_[index] = true;
    gone_at_ = never;
    if (!up_[index]) {
        up_[index] = true;
        choose_leader();
    }
    if ((up_ & awaited_).any())
        round_at_ = std::min(round_at_, now + round_time());
    else if (!probes_all_)
        round_at_ = never;
}

// A refusal on one rail may be a firewall's. Only on all of them is it the end of the peer.
void Rails::on_trouble(const Route& to, Trouble trouble, Time now, std::uint64_t& failures) {
    const std::size_t index = std::ranges::find(rails_, to, &Rail::route) - rails_.begin();
    if (index == size()) return;
    rails_[index].trouble = trouble;
    if (trouble != Trouble::refused || !up_[index]) return;
    take_down(index, now);
    ++failures;
    doubt(now);
    if (up_.none())
        gone_at_ = now + std::max(patience_after_refusals, 2 * rails_[index].round_trip.smoothed());
}

void Rails::take_down(std::size_t index, Time now) {
    up_[index] = false;
    changed_ = true;
    explore_interval_ = shortest_exploring_interval;
    explore_at_ = now + explore_interval_;
    choose_leader();
}

void Rails::choose_leader() {
    for (std::size_t index = 0; index < size(); ++index) {
        if (!up_[index] || (up_[leader_] && !is_better(rails_[index], rails_[leader_]))) continue;
        leader_ = static_cast<RailIndex>(index);
        changed_ = true;
    }
    has_better_ =
        std::ranges::any_of(rails_, [&](const Rail& rail) { return is_better(rail, rails_[leader_]); });
    choose_followers();
}

void Rails::choose_followers() {
    const Rail& leader = rails_[leader_];
    std::bitset<256> near, far;
    near[leader.near_interface] = far[leader.far_interface] = true;
    followers_.reset();
    for (std::size_t index = 0; index < size(); ++index) {
        const Rail& rail = rails_[index];
        const bool is_fit = rail.kind <= leader.kind &&
                            (rail.megabits == 0 || rail.megabits >= leader.megabits / slowest_follower);
        if (!up_[index] || !is_fit || near[rail.near_interface] || far[rail.far_interface]) continue;
        followers_[index] = near[rail.near_interface] = far[rail.far_interface] = true;
    }
}

// It grows with each miss, since a probe may be waiting in a queue.
Duration Rails::round_time() const {
    Duration longest = shortest_round;
    for (std::size_t index = 0; index < size(); ++index) {
        const Rail& rail = rails_[index];
        if (up_[index])
            longest =
                std::max({longest, 2 * rail.round_trip.smoothed(), shortest_round * (1 << rail.misses)});
    }
    return longest;
}

}  // namespace srd::udp
