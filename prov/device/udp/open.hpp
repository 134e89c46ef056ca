// All that is seen of the UDP device from outside.
#pragma once

#include <memory>

#include "device/placement.hpp"

namespace srd::udp {

// Best first. Throws if no interface fits.
std::vector<Placement> list_placements(const Settings& settings, const PlacementHints& hints);

// The addresses of an endpoint for which the program has chosen none, best first.
std::vector<Interface> usual_addresses(const Settings& settings);

// Opens a queue pair on real sockets, which has those addresses and is named for the first. It takes the
// hint's port, and its qkey if it has one. With an unspecified GID there, it also listens on any other
// address of their families.
std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context, const Address& hint,
                                           std::span<const Interface> addresses);
inline std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context, const Place& place,
                                                  const Gid& gid) {
    return open_queue_pair(context, address_at(place), std::array{Interface{.gid = gid}});
}

// For whoever checks a host or a path.
struct SocketUse {
    std::size_t largest_datagram;
    int wanted_buffer;  // in each direction
    bool offloads;      // the kernel segments and merges datagrams
};
SocketUse socket_use();

}  // namespace srd::udp
