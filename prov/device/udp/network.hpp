// All that the reliability core knows of the world. Sockets implement it, and so does the tests' simulator.
#pragma once

#include <vector>

#include "base/clock.hpp"
#include "base/settings.hpp"
#include "device/trouble.hpp"
#include "device/udp/train.hpp"

namespace srd::udp {

// One of a queue pair's source ports, which switches hash onto their equal-cost routes. Only the first
// receives.
using PathIndex = std::uint8_t;
inline constexpr std::size_t max_paths = Settings::max_paths;

enum class Congestion : bool { none, marked };  // ECN

// A peer's place, and which of our sockets deals with it. A queue pair has one for each of its addresses.
struct Route : Place {
    Route(const Place& place = {}, std::uint8_t socket = 0)
        : Place(place), socket(socket) {}  // NOLINT(*-explicit-*)
    bool operator==(const Route&) const = default;

    std::uint8_t socket;
};

// What the host knows of a route before it has been tried.
struct Way {
    enum class Reach : std::uint8_t { on_subnet, routed, detour };  // the last is not the kernel's choice

    Route route;
    Gid source{};
    Reach reach = Reach::routed;
    bool stays_here = false;  // the peer's address is one of this host's
};

class DatagramEvents {
public:
    virtual void on_datagram(const Route& from, Bytes datagram, Congestion congestion) = 0;
    // ICMP has answered our datagram that starts with `quoted`.
    virtual void on_trouble(const Route& to, Bytes quoted, Trouble trouble) = 0;

protected:
    ~DatagramEvents() = default;
};

class Network {
public:
    enum class Sent {
        yes,         // though it may be lost
        not_now,     // try again later
        too_large,   // as `yes`, but datagram_size() has shrunk
        unreadable,  // a loan is not mapped
        // As good as a loss, but for what the user is told.
        blocked,
        no_route,
        no_buffers,
    };

    virtual ~Network() = default;

    virtual Time now() const = 0;
    virtual Place place() const = 0;
    virtual std::size_t receive_window() const = 0;
    virtual std::size_t datagram_size(const Route& to) const = 0;
    // None if no socket has the place's family.
    virtual std::vector<Way> ways_to(const Place& to) const {
        if (is_ipv4(to.gid) != is_ipv4(place().gid)) return {};
        return {{to, place().gid}};
    }

    // Whether a train costs less than its datagrams would one by one.
    virtual bool takes_trains() const { return true; }
    // The train's memory is not read after the call.
    virtual Sent send(const Route& to, PathIndex path, const Train& train) = 0;
    // Says whether anything arrived. Refusals may wait for a thorough call.
    virtual bool receive(DatagramEvents& events, bool thorough) = 0;
    // Has the next receive() look for them, since those of the other paths leave the descriptor quiet.
    virtual void expect_refusals() {}
    // Gives back the memory that traffic has touched.
    virtual void trim() {}

    virtual int descriptor() const = 0;
    // Has all that comes from now on make it readable. False until receive() has taken what came another way.
    virtual bool use_only_descriptor() { return true; }
    // When receive() must be called although the descriptor is quiet.
    virtual Time deadline() const { return never; }
};

inline Trouble trouble_of(Network::Sent sent) {
    switch (sent) {
    case Network::Sent::blocked: return Trouble::local_firewall;
    case Network::Sent::no_route: return Trouble::no_route;
    case Network::Sent::no_buffers: return Trouble::no_buffers;
    default: return Trouble::none;
    }
}

}  // namespace srd::udp
