// Which interface a domain takes.
#include <algorithm>

#include "base/error.hpp"
#include "device/udp/open.hpp"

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

// Best first. A source address decides; then FI_SRD_IFACE and the domain's name; then the route to the
// destination.
std::vector<Interface> choose_interfaces(const Settings& settings, const PlacementHints& hints) {
    std::vector<Interface> candidates = list_interfaces();
    const auto keep = [&](auto wanted) {
        std::erase_if(candidates, [&](const auto& other) { return !wanted(other); });
    };

    const auto selected = [&](const Interface& other) {
        return settings.interface.empty() || selects(settings.interface, other);
    };
    if (!settings.interface.empty() && std::none_of(candidates.begin(), candidates.end(), selected))
        refuse_setting("IFACE", settings.interface,
                       "it accepts the name, address or subnet of an interface that is up");

    if (hints.source && !is_unspecified(hints.source->gid)) {
        const Gid& gid = hints.source->gid;
        // Loopback answers to all of 127.0.0.0/8.
        const bool on_loopback = selects("127.0.0.0/8", {.gid = gid});
        keep([&](const Interface& other) { return other.gid == gid || (on_loopback && other.loopback); });
        if (candidates.empty()) refuse(FI_EADDRNOTAVAIL, "no interface has the address ", to_string(gid));
        candidates.front().gid = gid;
        candidates.resize(1);
    } else {
        keep(selected);
    }

    const std::optional<Address>& example = hints.source ? hints.source : hints.destination;
    const Family family = example ? family_of(example->gid) : hints.family;
    keep([&](const Interface& other) {
        return (family == Family::any || family == family_of(other.gid)) &&
               (!hints.domain_name || other.name == hints.domain_name);
    });
    if (candidates.empty())
        refuse(FI_ENODEV, "no interface that is up has the wanted name and address family");

    if (const auto route = hints.destination ? route_to(hints.destination->place()) : std::nullopt)
        std::stable_partition(candidates.begin(), candidates.end(),
                              [&](const Interface& other) { return other.gid == route->source; });
    // A program that deals in socket addresses must choose its network. Others take each entry for a NIC.
    if (!hints.wants_every_interface) candidates.resize(1);
    return candidates;
}

Placement place_on(const Interface& interface, const Settings& settings, const PlacementHints& hints) {
    Address source = hints.source.value_or(Address{});
    // A named service with no node listens everywhere, unless the user has chosen an interface.
    if (source.qpn == 0 || !is_unspecified(source.gid) || !settings.interface.empty())
        source.gid = interface.gid;
    return {
        .name = interface.name,
        .address = {.gid = interface.gid},
        .source = source,
        .nic = NicDetails::read("/sys/class/net/" + interface.name),
        .open = [gid = interface.gid](const Settings&, bool) { return std::make_unique<UdpDevice>(gid); }};
}

}  // namespace

std::vector<Placement> list_placements(const Settings& settings, const PlacementHints& hints) {
    if (!hints.allow(Transport::udp))
        refuse(FI_ENODATA, "an address is an EFA endpoint's, and we are on UDP");
    std::vector<Placement> placements;
    for (const Interface& interface : choose_interfaces(settings, hints))
        placements.push_back(place_on(interface, settings, hints));
    return placements;
}

}  // namespace srd::udp
