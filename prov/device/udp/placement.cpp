// Which interfaces fi_getinfo lists, and which addresses the endpoints of each entry have.
#include <algorithm>

#include "base/error.hpp"
#include "device/selector.hpp"
#include "device/socket_address.hpp"
#include "device/udp/open.hpp"
#include "device/udp/wire.hpp"

namespace srd::udp {
namespace {

using Interfaces = std::vector<Interface>;

class UdpDevice final : public Device {
public:
    // Those of an endpoint on the domain's own address, and of one that listens everywhere.
    UdpDevice(Interfaces usual, Interfaces everywhere)
        : usual_(std::move(usual)), everywhere_(std::move(everywhere)) {}

    std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context,
                                               const Address& hint) override {
        if (hint.transport != Transport::udp) refuse(FI_EADDRNOTAVAIL, "the address is not a UDP endpoint's");
        if (is_unspecified(hint.gid)) return udp::open_queue_pair(context, hint, everywhere_);
        return udp::open_queue_pair(context, hint,
                                    hint.gid == usual_.front().gid ? usual_ : Interfaces{{.gid = hint.gid}});
    }

private:
    Interfaces usual_;
    Interfaces everywhere_;
};

bool on_loopback(const Interface& interface) { return interface.kind == InterfaceKind::loopback; }

Interfaces allowed_by(const std::string& selector, const Interfaces& all) {
    const Selection selection = select(selector, all);
    if (!selection.unmatched.empty() || selection.chosen.empty()) {
        const std::string fault = selection.unmatched.empty()
                                      ? "it leaves no interface"
                                      : "no interface that is up matches " + selection.unmatched.front();
        refuse_setting("IFACE", selector, concat(fault, "; there are ", to_string(all)));
    }
    Interfaces allowed;
    allowed.reserve(selection.chosen.size());
    for (const std::size_t index : selection.chosen) allowed.push_back(all[index]);
    std::stable_partition(allowed.begin(), allowed.end(), std::not_fn(on_loopback));
    // A host of containers has one for each of them, which lead nowhere else.
    const bool is_configured = std::ranges::any_of(allowed, [](const Interface& it) {
        return it.kind == InterfaceKind::nic && it.ready && !is_link_local(it.gid);
    });
    if (is_configured && (selector.empty() || selector.starts_with('^')))
        std::erase_if(allowed, [](const Interface& it) { return is_link_local(it.gid); });
    return allowed;
}

// Only the first few fit into a name, so those are the likeliest to be reached in different ways.
Interfaces addresses_led_by(const Interface& first, const Interfaces& others) {
    Interfaces addresses{first};
    const auto add = [&](auto is_covered_by, auto is_wanted) {
        for (const Interface& other : others) {
            const auto covers = [&](const Interface& taken) {
                return taken.gid == other.gid || is_covered_by(other, taken);
            };
            if (is_wanted(other) && std::ranges::none_of(addresses, covers) &&
                addresses.size() < max_listings)
                addresses.push_back(other);
        }
    };
    const auto same_interface = [](const Interface& one, const Interface& other) {
        return one.index == other.index;
    };
    const auto same_family = [](const Interface& one, const Interface& other) {
        return is_ipv4(one.gid) == is_ipv4(other.gid) && is_link_local(one.gid) == is_link_local(other.gid);
    };
    const auto same_network = [&](const Interface& one, const Interface& other) {
        return same_interface(one, other) && same_family(one, other) &&
               (one.kind != InterfaceKind::nic || other.is_on_subnet(one.gid));
    };
    const auto any = [](const Interface&) { return true; };
    add(same_interface, [](const Interface& it) { return it.default_route; });
    add(same_family, any);
    add(same_interface, any);
    add(same_network, any);
    return addresses;
}

Interfaces addresses_beside(const Interface& first, Interfaces allowed) {
    std::erase_if(allowed, on_loopback);
    return on_loopback(first) ? Interfaces{first} : addresses_led_by(first, allowed);
}

// MPI and NCCL take each entry for a NIC, and put traffic on it.
void keep_nics(Interfaces& entries) {
    const Interface best = entries.front();
    std::erase_if(entries, [&](const Interface& it) {
        const bool is_peer = it.kind == InterfaceKind::nic && it.ready && !is_link_local(it.gid) &&
                             (it.megabits == 0 || it.megabits >= best.megabits / 2);
        return it.gid != best.gid && !is_peer;
    });
}

void keep_first_of_each_interface(Interfaces& entries) {
    Interfaces firsts;
    for (const Interface& entry : entries) {
        if (std::ranges::count(firsts, entry.name, &Interface::name) == 0) firsts.push_back(entry);
    }
    entries = std::move(firsts);
}

Interface interface_with(const Gid& gid, const Interfaces& all) {
    // Loopback answers to all of 127.0.0.0/8.
    const auto found = std::ranges::find_if(all, [&](const Interface& it) {
        return it.gid == gid || (on_loopback(it) && is_ipv4(gid) && is_loopback(gid));
    });
    if (found == all.end())
        refuse(FI_EADDRNOTAVAIL, "no interface has the address ", to_string(gid), "; there are ",
               to_string(all));
    Interface interface = *found;
    interface.gid = gid;
    return interface;
}

// Best first. A source address decides; then FI_SRD_IFACE and the domain's name; then the route to the
// destination.
Interfaces choose_entries(const PlacementHints& hints, const Interfaces& all, Interfaces entries) {
    const bool has_source = hints.source && !is_unspecified(hints.source->first.gid);
    if (has_source) entries = {interface_with(hints.source->first.gid, all)};
    // A name in our own format can have addresses of both families.
    const std::optional<Name>& example = hints.source ? hints.source : hints.destination;
    const Family family = example && !hints.spreads ? family_of(example->first.gid) : hints.family;
    std::erase_if(entries, [&](const Interface& it) {
        return (family != Family::any && family != family_of(it.gid)) ||
               (hints.domain_name && it.name != hints.domain_name) ||
               (hints.has_socket_addresses && is_link_local(it.gid));
    });
    if (entries.empty()) refuse(FI_ENODEV, "no interface that is up has the wanted name and address family");

    const auto put_first = [&](auto is_preferred) {
        std::stable_partition(entries.begin(), entries.end(), is_preferred);
    };
    // A socket address names one network, and this one is the likeliest to be shared.
    if (hints.has_socket_addresses)
        put_first([](const Interface& it) {
            return it.default_route && it.kind == InterfaceKind::nic && it.ready;
        });
    if (const auto route = hints.destination ? route_to(hints.destination->first.place()) : std::nullopt)
        put_first([&](const Interface& it) { return it.gid == route->source; });
    if (hints.has_socket_addresses) return entries;
    keep_first_of_each_interface(entries);
    if (!hints.wants_every_interface) keep_nics(entries);
    return entries;
}

Placement place_on(const Interface& interface, Interfaces allowed, const Settings& settings,
                   const PlacementHints& hints) {
    Interfaces usual = hints.spreads ? addresses_beside(interface, allowed) : Interfaces{interface};
    std::erase_if(allowed, [&](const Interface& it) {
        return is_link_local(it.gid) ||
               (hints.has_socket_addresses && is_ipv4(it.gid) != is_ipv4(interface.gid));
    });
    Interfaces everywhere = addresses_led_by(interface, allowed);

    Name source(hints.source ? hints.source->first : Address{});
    // A named service with no node listens everywhere, unless the user has chosen interfaces.
    if (source.first.qpn == 0 || !is_unspecified(source.first.gid) || !settings.interface.empty()) {
        source.first.gid = interface.gid;
        for (const Interface& other : std::span(usual).subspan(1)) source.add_address(other.gid);
    }
    return {.name = interface.name,
            .address = {.gid = interface.gid},
            .source = source,
            .nic = NicDetails::read("/sys/class/net/" + interface.name),
            .open = [usual = std::move(usual), everywhere = std::move(everywhere)](const Settings&, bool) {
                return std::make_unique<UdpDevice>(usual, everywhere);
            }};
}

}  // namespace

std::vector<Placement> list_placements(const Settings& settings, const PlacementHints& hints) {
    if (!hints.allow(Transport::udp))
        refuse(FI_ENODATA, "an address is an EFA endpoint's, and we are on UDP");
    const Interfaces all = list_interfaces(), allowed = allowed_by(settings.interface, all);
    std::vector<Placement> placements;
    for (const Interface& interface : choose_entries(hints, all, allowed))
        placements.push_back(place_on(interface, allowed, settings, hints));
    return placements;
}

std::vector<Interface> usual_addresses(const Settings& settings) {
    const Interfaces allowed = allowed_by(settings.interface, list_interfaces());
    return addresses_beside(allowed.front(), allowed);
}

}  // namespace srd::udp
