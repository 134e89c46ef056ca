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
    bool wants_every_interface = false;
    const char* domain_name = nullptr;
    std::optional<Address> source;
    std::optional<Address> destination;

    bool allow(Transport transport) const {
        return (!source || source->transport == transport) &&
               (!destination || destination->transport == transport);
    }
};

struct Placement {
    std::string name;  // of the device or the interface, and so of the domain
    Address address;   // with no QP number or qkey
    Address source;    // as much of the hints' source as an endpoint here can take
    NicDetails nic;
    // With `serve_regions`, peers may reach the program's regions by RDMA where the device can.
    std::function<std::unique_ptr<Device>(const Settings& settings, bool serve_regions)> open;
};

}  // namespace srd
