// Which network device an fi_info puts its endpoints on.
#pragma once

#include <optional>
#include <vector>

#include "device/efa/discovery.hpp"
#include "device/interfaces.hpp"

namespace srd::api {

struct PlacementWish {
    Family family = Family::any;
    // By a host name, a port or a sockaddr, none of which means anything to EFA.
    bool needs_ip = false;
    const char* domain_name = nullptr;
    std::optional<Address> source;
    std::optional<Address> destination;
};

struct Placement {
    std::string name;  // of the EFA device or the interface, and so of the domain
    Address address;   // with no QP number or qkey
    const efa::DeviceInfo* efa = nullptr;

    NicDetails nic() const { return efa ? efa->nic : NicDetails::read("/sys/class/net/" + name); }
    // With `serve_regions`, peers may reach the program's regions by RDMA where the device can.
    std::unique_ptr<Device> open(const Settings& settings, bool serve_regions) const;
};

// Every EFA device that fits, or else one interface for UDP. Throws if nothing fits.
std::vector<Placement> list_placements(const Settings& settings, const PlacementWish& wish);

}  // namespace srd::api
