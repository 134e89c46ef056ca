// Which network device an fi_info puts its endpoints on.
#pragma once

#include <functional>
#include <optional>

#include "device/device.hpp"
#include "device/interfaces.hpp"
#include "device/nic_details.hpp"

namespace srd {

struct PlacementHints {
    Family family = Family::any;
    // By a host name, a port or a sockaddr, which not every device has.
    bool needs_ip = false;
    bool has_socket_addresses = false;
    // Also those that a program should not take for a NIC.
    bool wants_every_interface = false;
    // The program has not chosen an address or a domain, so its endpoints may use every interface.
    bool spreads = false;
    const char* domain_name = nullptr;
    std::optional<Name> source;
    std::optional<Name> destination;

    bool allow(Transport transport) const {
        return (!source || source->first.transport == transport) &&
               (!destination || destination->first.transport == transport);
    }
};

// Whether a source address stands for more than one interface.
inline bool leaves_choice(const Name& source) {
    return is_unspecified(source.first.gid) || !source.alternates.empty();
}

struct Placement {
    std::string name;  // of the device or the interface, and so of the domain
    Address address;   // with no QP number or qkey
    Name source;       // as much of the hints' source as an endpoint here can take
    NicDetails nic;
    // With `serve_regions`, peers may reach the program's regions by RDMA where the device can.
    std::function<std::unique_ptr<Device>(const Settings& settings, bool serve_regions)> open;
};

}  // namespace srd
