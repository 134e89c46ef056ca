#include "device/udp/open.hpp"

#include "base/random.hpp"
#include "device/udp/faulty_network.hpp"
#include "device/udp/queue_pair.hpp"
#include "device/udp/socket.hpp"

namespace srd::udp {

std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context, const Place& place,
                                           const Gid& name_gid) {
    const Settings& settings = context.settings;
    std::unique_ptr<Network> network =
        std::make_unique<Socket>(place, settings.ports, Socket::working_offload());
    if (settings.faults.affect_datagrams())
        network = std::make_unique<FaultyNetwork>(std::move(network), settings.faults, context.stats);
    const Address name{.qpn = network->place().qpn,
                       .qkey = unguessable<std::uint32_t>(),
                       .gid = is_unspecified(place.gid) ? name_gid : place.gid};
    return std::make_unique<UdpQueuePair>(context, std::move(network), name);
}

}  // namespace srd::udp
