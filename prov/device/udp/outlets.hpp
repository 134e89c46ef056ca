// The sockets that datagrams leave from, one for each path.
//
// What is sent to a host that does not answer ARP or neighbour discovery waits in the kernel for seconds, and
// fills its socket's buffer meanwhile. Nothing takes it back, so a socket that stays full is replaced.
#pragma once

#include <array>

#include "base/descriptor.hpp"
#include "device/socket_address.hpp"
#include "device/udp/network.hpp"

namespace srd::udp {

class Outlets {
public:
    // `receiver` is bound to `place` by the first send, and serves the first path. Both outlive this.
    Outlets(const Descriptor& receiver, const Place& place, unsigned scope)
        : receiver_(receiver), place_(place), scope_(scope) {}

    // Gives errno, or 0.
    int send(PathIndex path, const SocketAddress& to, const Train& train);

    // Whether a send has met an ICMP error since the last call.
    bool take_error_sign() { return std::exchange(met_error_, false); }
    // Visits each socket that has ICMP errors queued, be it the receiver. `visit` may send.
    void for_each_with_errors(auto visit) const {
        const unsigned paths = paths_with_errors();
        if (paths >> max_paths) visit(receiver_);
        for (std::size_t path = 0; path < max_paths; ++path) {
            if (paths >> path & 1) visit(outlets_[path].socket);
        }
    }

private:
    struct Outlet {
        Descriptor socket;  // if it is empty, the first path serves, and for that the receiver
        bool opened = false;
        Time full_since = never;
        // Connecting it to a peer that it keeps sending to saves a route look-up.
        Place last_peer;
        std::uint64_t run = 0;
        std::uint64_t run_to_connect = 32;
        bool connected = false;
    };

    Outlet& choose(PathIndex path, const SocketAddress& to);
    int send_from(const Outlet& outlet, const SocketAddress& to, const Train& train);
    void renew(Outlet& outlet);
    Descriptor open() const;
    Descriptor open_twin() const;
    // A bit for each outlet, and then one for the receiver.
    unsigned paths_with_errors() const;

    const Descriptor& receiver_;
    const Place& place_;
    unsigned scope_;
    std::array<Outlet, max_paths> outlets_;  // opened when first used
    bool met_error_ = false;
};

}  // namespace srd::udp
