// All that is seen of the UDP device from outside.
#pragma once

#include <memory>

#include "device/placement.hpp"

namespace srd::udp {

// The interface that fits best, and the others if the hints want them. Throws if none does.
std::vector<Placement> list_placements(const Settings& settings, const PlacementHints& hints);

// Opens a queue pair on a real socket. Port 0 takes any port. An unspecified GID listens on every interface,
// and then the queue pair's name has `name_gid`. With a qkey, it takes over an earlier endpoint's name.
std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context, const Place& place,
                                           const Gid& name_gid, std::uint32_t qkey = Address::any_qkey);

// For whoever checks a host or a path.
struct SocketUse {
    std::size_t largest_datagram;
    int wanted_buffer;  // in each direction
    bool offloads;      // the kernel segments and merges datagrams
};
SocketUse socket_use();

}  // namespace srd::udp
