// Where on the network an fi_info puts its endpoints.
#pragma once

#include <optional>

#include "base/settings.hpp"
#include "device/udp/interfaces.hpp"

namespace srd::api {

struct PlacementWish {
    udp::Family family = udp::Family::any;
    const char* domain_name = nullptr;
    std::optional<Address> source;
    std::optional<Address> destination;
};

// A source address decides; then FI_SRD_IFACE and the domain's name; then the route to the destination.
// Throws if nothing fits.
udp::Interface choose_interface(const Settings& settings, const PlacementWish& wish);

}  // namespace srd::api
