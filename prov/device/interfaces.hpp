// Which of the host's network interfaces to use, and what host names mean.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/address.hpp"

namespace srd {

enum class Family { any, ipv4, ipv6 };

Family family_of(const Gid& gid);

// One address of an interface that is up.
struct Interface {
    std::string name;
    Gid gid;
    bool loopback;
};

// Empty if there is no default route.
std::string default_route_interface();

// Best first: the default route's interface, then others, then loopback; IPv4 before IPv6.
std::vector<Interface> list_interfaces();

// `selector` is a name, an address or a subnet, as in FI_SRD_IFACE.
bool selects(const std::string& selector, const Interface& interface);

// The address from which the kernel would reach `to`, and the largest datagram that the route takes.
struct KernelRoute {
    Gid source;
    std::size_t datagram_size;
};
std::optional<KernelRoute> route_to(const Place& to);

// Either of `node` and `service` may be null, which leaves that part zero. It prefers IPv4.
Place resolve_host(const char* node, const char* service, Family family, bool numeric_only);

}  // namespace srd
