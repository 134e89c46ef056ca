#include "device/udp/open.hpp"

#include "base/random.hpp"
#include "device/udp/faulty_network.hpp"
#include "device/udp/queue_pair.hpp"
#include "device/udp/socket.hpp"

namespace srd::udp {

std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context, const Place& place,
                                           const Gid& name_gid, std::uint32_t qkey) {
    const Settings& settings = context.settings;
    std::unique_ptr<Network> network =
        std::make_unique<Socket>(place, settings.ports, Socket::working_offload(), context.dscp);
    if (settings.faults.affect_datagrams())
        network = std::make_unique<FaultyNetwork>(std::move(network), settings.faults, context.stats);
    const Address name{.qpn = network->place().qpn,
                       .qkey = qkey != Address::any_qkey ? qkey : unguessable<std::uint32_t>(),
                       .gid = is_unspecified(place.gid) ? name_gid : place.gid};
    return std::make_unique<UdpQueuePair>(context, std::move(network), name);
}

SocketUse socket_use() {
    return {max_datagram_size, wanted_socket_buffer, Socket::working_offload() == Socket::Offload::on};
}

}  // namespace srd::udp
