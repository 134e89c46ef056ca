#include "api/placement.hpp"

#include <algorithm>

#include "device/udp/socket.hpp"

namespace srd::api {

udp::Interface choose_interface(const Settings& settings, const PlacementWish& wish) {
    if (settings.device == DeviceChoice::efa)
        refuse_setting("DEVICE", "efa", "there is no EFA device; it accepts auto or udp here");
    std::vector<udp::Interface> candidates = udp::list_interfaces();
    const auto keep = [&](auto wanted) {
        std::erase_if(candidates, [&](const auto& other) { return !wanted(other); });
    };

    const auto selected = [&](const udp::Interface& other) {
        return settings.interface.empty() || udp::selects(settings.interface, other);
    };
    if (!settings.interface.empty() && std::none_of(candidates.begin(), candidates.end(), selected))
        refuse_setting("IFACE", settings.interface,
                       "it accepts the name, address or subnet of an interface that is up");

    if (wish.source && !is_unspecified(wish.source->gid)) {
        const Gid& gid = wish.source->gid;
        // Loopback answers to all of 127.0.0.0/8.
        const bool on_loopback = udp::selects("127.0.0.0/8", {.gid = gid});
        keep(
            [&](const udp::Interface& other) { return other.gid == gid || (on_loopback && other.loopback); });
        if (candidates.empty()) refuse(FI_EADDRNOTAVAIL, "no interface has the address ", to_string(gid));
        candidates.front().gid = gid;
        candidates.resize(1);
    } else {
        keep(selected);
    }

    const std::optional<Address>& example = wish.source ? wish.source : wish.destination;
    const udp::Family family = example ? udp::family_of(example->gid) : wish.family;
    keep([&](const udp::Interface& other) {
        return (family == udp::Family::any || family == udp::family_of(other.gid)) &&
               (!wish.domain_name || other.name == wish.domain_name);
    });
    if (candidates.empty())
        refuse(FI_ENODEV, "no interface that is up has the wanted name and address family");

    if (const auto route = wish.destination ? udp::route_to(wish.destination->place()) : std::nullopt)
        std::stable_partition(candidates.begin(), candidates.end(),
                              [&](const udp::Interface& other) { return other.gid == route->source; });
    return candidates.front();
}

}  // namespace srd::api
