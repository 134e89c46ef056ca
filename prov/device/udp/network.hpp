// All that the reliability core knows of the world. Sockets implement it, and so does the tests' simulator.
#pragma once

#include "base/clock.hpp"
#include "base/settings.hpp"
#include "device/address.hpp"
#include "device/udp/train.hpp"

namespace srd::udp {

// One of a queue pair's source ports, which switches hash onto their equal-cost routes. Only the first
// receives.
using PathIndex = std::uint8_t;
inline constexpr std::size_t max_paths = Settings::max_paths;

enum class Congestion : bool { none, marked };  // ECN

class DatagramEvents {
public:
    virtual void on_datagram(const Place& from, Bytes datagram, Congestion congestion) = 0;
    // Nothing listens where we sent the datagram that starts with `quoted`.
    virtual void on_refusal(Bytes quoted) = 0;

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
    };

    virtual ~Network() = default;

    virtual Time now() const = 0;
    virtual Place place() const = 0;
    virtual std::size_t receive_window() const = 0;
    virtual std::size_t datagram_size(const Place& to) const = 0;

    // Whether a train costs less than its datagrams would one by one.
    virtual bool takes_trains() const { return true; }
    // The train's memory is not read after the call.
    virtual Sent send(const Place& to, PathIndex path, const Train& train) = 0;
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

}  // namespace srd::udp
