// The ways to a peer that has several addresses, and which of them work. One rail leads, and carries all but
// a stream's surplus. That goes to followers: rails that share no interface with the leader or with each
// other.
//
// A rail is up once it has echoed a probe, and down when it has missed several rounds that others have
// answered. Probes go only when there is a doubt or a stream, so a link that carries little never sends one.
#pragma once

#include <bitset>
#include <memory>

#include "device/udp/round_trip.hpp"
#include "device/udp/wire.hpp"

namespace srd::udp {

using RailIndex = std::uint8_t;
inline constexpr std::size_t max_rails = 16;
using RailSet = std::bitset<max_rails>;

struct Rail {
    Route route;
    RoundTrip round_trip;
    std::uint32_t megabits = 0;  // the slower end's, of those that say
    std::uint16_t datagram_size = min_datagram_size;
    std::uint8_t near_interface = 0;
    std::uint8_t far_interface = 0;
    InterfaceKind kind = InterfaceKind::nic;
    Trouble trouble = Trouble::none;
    std::uint8_t misses = 0;
};

class Rails {
public:
    // The first is the handshake's. Null if there is no other.
    static std::unique_ptr<Rails> find(const Network& network, const Route& first,
                                       std::span<const Listing> ours, std::span<const Listing> theirs);
    explicit Rails(std::vector<Rail> rails) : rails_(std::move(rails)) {}

    std::size_t size() const { return rails_.size(); }
    Rail& operator[](std::size_t index) { return rails_[index]; }
    RailIndex leader() const { return leader_; }
    const RailSet& followers() const { return followers_; }
    const RailSet& up() const { return up_; }
    // For a follower that has turned out faster.
    void promote(RailIndex follower);
    // Whether the leader has changed, or a rail has gone down, since the last call.
    bool take_change() { return std::exchange(changed_, false); }

    bool includes(const Gid& gid) const;
    bool has_reached(const Place& place) const;
    Trouble trouble_at(const Gid& gid) const;

    // These have a round of probes begin, if it is time. The first is for a silence...
    void doubt(Time now);
    // ...and this for data that has been sent, which may be enough to be worth spreading.
    void on_sent(bool bulk, Time now) {
        if (now >= explore_at_ && (bulk || has_better_)) explore(now);
    }
    Time deadline() const { return std::min(round_at_, gone_at_); }
    // Those to probe now. It counts in `failures` those that it takes down.
    RailSet begin_round(Time now, std::uint64_t& failures);
    void on_echo(RailIndex index, Time now);
    void on_trouble(const Route& to, Trouble trouble, Time now, std::uint64_t& failures);
    // Each that worked refuses, and no other has answered since.
    bool peer_is_gone(Time now) const { return gone_at_ <= now; }

private:
    void explore(Time now);
    void take_down(std::size_t index, Time now);
    void choose_leader();
    void choose_followers();
    Duration round_time() const;

    std::vector<Rail> rails_;
    RailSet up_ = 1, reached_ = 1, followers_, awaited_;
    RailIndex leader_ = 0;
    bool changed_ = false;
    bool has_better_ = true;  // than the leader, among those that are not up
    bool probes_all_ = false;
    bool answered_ = false;  // in this round
    Time last_round_{};
    Time round_at_ = never;
    Time explore_at_{};
    Duration explore_interval_{};
    Time gone_at_ = never;
};

}  // namespace srd::udp
