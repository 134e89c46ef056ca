#include "device/udp/open.hpp"

#include "base/random.hpp"
#include "device/udp/faulty_network.hpp"
#include "device/udp/queue_pair.hpp"
#include "device/udp/socket_set.hpp"

namespace srd::udp {
namespace {

std::unique_ptr<Network> open_sockets(const QueuePairContext& context, const Address& hint,
                                      std::span<const Interface> addresses) {
    std::vector<Interface> wildcards;
    for (const Gid& any : {ipv4_any, Gid{}}) {
        const auto is_covered = [&](const Interface& address) {
            return is_ipv4(address.gid) == is_ipv4(any);
        };
        if (std::ranges::any_of(addresses, is_covered)) wildcards.push_back({.gid = any});
    }
    if (is_unspecified(hint.gid)) addresses = wildcards;
    const PortRange ports = context.settings.ports;
    if (addresses.size() > 1) return std::make_unique<SocketSet>(addresses, hint.qpn, ports, context.dscp);
    return std::make_unique<Socket>(Place{addresses[0].gid, hint.qpn}, ports, Socket::working_offload(),
                                    context.dscp, addresses[0]);
}

std::vector<Listing> listings_of(std::span<const Interface> addresses) {
    std::vector<Listing> listings;
    if (addresses.size() == 1) return listings;
    for (const Interface& address : addresses) {
        const std::size_t headers = ip_and_udp_headers(address.gid);
        const std::size_t size =
            std::clamp<std::size_t>(address.mtu, headers, headers + max_datagram_size) - headers;
        const auto interface =
            std::ranges::find(addresses, address.index, &Interface::index) - addresses.begin();
        listings.push_back({address.gid, address.megabits, static_cast<std::uint16_t>(size),
                            static_cast<std::uint8_t>(interface), address.kind});
    }
    return listings;
}

}  // namespace

std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context, const Address& hint,
                                           std::span<const Interface> addresses) {
    addresses = addresses.first(std::min(addresses.size(), max_listings));
    std::unique_ptr<Network> network = open_sockets(context, hint, addresses);
    if (const Faults& faults = context.settings.faults; faults.affect_datagrams())
        network = std::make_unique<FaultyNetwork>(std::move(network), faults, context.stats);
    const Address address{.qpn = network->place().qpn,
                          .qkey = hint.qkey != Address::any_qkey ? hint.qkey : unguessable<std::uint32_t>(),
                          .gid = addresses[0].gid};
    return std::make_unique<UdpQueuePair>(context, std::move(network), address, listings_of(addresses));
}

SocketUse socket_use() {
    return {max_datagram_size, wanted_socket_buffer, Socket::working_offload() == Socket::Offload::on};
}

}  // namespace srd::udp
