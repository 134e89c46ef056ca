#include "device/udp/open.hpp"

#include "base/random.hpp"
#include "device/udp/faulty_network.hpp"
#include "device/udp/queue_pair.hpp"
#include "device/udp/socket.hpp"

namespace srd::udp {
namespace {

class UdpDevice final : public Device {
public:
    explicit UdpDevice(const Gid& gid) : gid_(gid) {}

    std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context,
                                               const Address& hint) override {
        if (hint.transport != Transport::udp) refuse(FI_EADDRNOTAVAIL, "the address is not a UDP endpoint's");
        return udp::open_queue_pair(context, hint.place(), gid_, hint.qkey);
    }

private:
    Gid gid_;
};

}  // namespace

std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context, const Place& place,
                                           const Gid& name_gid, std::uint32_t qkey) {
    const Settings& settings = context.settings;
    std::unique_ptr<Network> network =
        std::make_unique<Socket>(place, settings.ports, Socket::working_offload());
    if (settings.faults.affect_datagrams())
        network = std::make_unique<FaultyNetwork>(std::move(network), settings.faults, context.stats);
    const Address name{.qpn = network->place().qpn,
                       .qkey = qkey != Address::any_qkey ? qkey : unguessable<std::uint32_t>(),
                       .gid = is_unspecified(place.gid) ? name_gid : place.gid};
    return std::make_unique<UdpQueuePair>(context, std::move(network), name);
}

std::unique_ptr<Device> open_device(const Gid& name_gid) { return std::make_unique<UdpDevice>(name_gid); }

SocketUse socket_use() {
    return {max_datagram_size, wanted_socket_buffer, Socket::working_offload() == Socket::Offload::on};
}

}  // namespace srd::udp
