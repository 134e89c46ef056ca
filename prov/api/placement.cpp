#include "api/placement.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "device/udp/open.hpp"

namespace srd::api {

namespace {

// A source address decides; then FI_SRD_IFACE and the domain's name; then the route to the destination.
Interface choose_interface(const Settings& settings, const PlacementWish& wish) {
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

    if (wish.source && !is_unspecified(wish.source->gid)) {
        const Gid& gid = wish.source->gid;
        // Loopback answers to all of 127.0.0.0/8.
        const bool on_loopback = selects("127.0.0.0/8", {.gid = gid});
        keep([&](const Interface& other) { return other.gid == gid || (on_loopback && other.loopback); });
        if (candidates.empty()) refuse(FI_EADDRNOTAVAIL, "no interface has the address ", to_string(gid));
        candidates.front().gid = gid;
        candidates.resize(1);
    } else {
        keep(selected);
    }

    const std::optional<Address>& example = wish.source ? wish.source : wish.destination;
    const Family family = example ? family_of(example->gid) : wish.family;
    keep([&](const Interface& other) {
        return (family == Family::any || family == family_of(other.gid)) &&
               (!wish.domain_name || other.name == wish.domain_name);
    });
    if (candidates.empty())
        refuse(FI_ENODEV, "no interface that is up has the wanted name and address family");

    if (const auto route = wish.destination ? route_to(wish.destination->place()) : std::nullopt)
        std::stable_partition(candidates.begin(), candidates.end(),
                              [&](const Interface& other) { return other.gid == route->source; });
    return candidates.front();
}

bool names_transport(const PlacementWish& wish, Transport transport) {
    return (wish.source && wish.source->transport == transport) ||
           (wish.destination && wish.destination->transport == transport);
}

std::vector<Placement> list_efa_placements(const PlacementWish& wish) {
    const std::vector<efa::DeviceInfo>& devices = efa::list_devices();
    if (wish.needs_ip || names_transport(wish, Transport::udp))
        refuse(FI_ENODATA, "EFA has no host names, ports or socket addresses");
    std::vector<Placement> placements;
    for (const efa::DeviceInfo& device : devices) {
        if ((!wish.domain_name || device.name == wish.domain_name) &&
            (!wish.source || wish.source->gid == device.address.gid))
            placements.push_back({device.name, device.address, &device});
    }
    if (placements.empty()) refuse(FI_ENODATA, "no EFA device has the wanted name and address");
    return placements;
}

}  // namespace

std::vector<Placement> list_placements(const Settings& settings, const PlacementWish& wish) {
    try {
        if (settings.device != DeviceChoice::udp) return list_efa_placements(wish);
    } catch (const Error& error) {
        if (settings.device == DeviceChoice::efa && error.code() == FI_ENODEV)
            refuse_setting("DEVICE", "efa", concat(error.what(), "; it accepts auto or udp here"));
        if (settings.device == DeviceChoice::efa) throw;
        log::info("using UDP, since ", error.what());
    }
    if (names_transport(wish, Transport::efa))
        refuse(FI_ENODATA, "an address is an EFA endpoint's, and we are on UDP");
    Interface interface = choose_interface(settings, wish);
    return {{std::move(interface.name), {.gid = interface.gid}}};
}

std::unique_ptr<Device> Placement::open(const Settings& settings, bool serve_regions) const {
    return efa ? efa::open_device(*efa, settings, serve_regions) : udp::open_device(address.gid);
}

}  // namespace srd::api
