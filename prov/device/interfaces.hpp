// The host's network interfaces and routes, and what host names mean.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/address.hpp"

namespace srd {

enum class Family { any, ipv4, ipv6 };

Family family_of(const Gid& gid);
inline std::size_t ip_and_udp_headers(const Gid& gid) { return is_ipv4(gid) ? 28 : 48; }

// The earlier, the likelier to be the way to other hosts.
enum class InterfaceKind : std::uint8_t {
    nic,
    tunnel,
    internal,  // a bridge or a dummy that has no default route, or a routed address on lo
    loopback,
};

// One address of an interface that is up.
struct Interface {
    std::string name;
    Gid gid{};
    unsigned prefix_bits = 128;  // of the GID
    unsigned index = 0;
    InterfaceKind kind = InterfaceKind::nic;
    std::uint32_t megabits = 0;  // if it says
    std::uint32_t mtu = 0;
    bool ready = true;  // it has a carrier, and the address has been checked for duplicates
    bool lasting = true;
    bool default_route = false;

    bool is_on_subnet(const Gid& other) const {
        return is_ipv4(other) == is_ipv4(gid) && share_prefix(gid, other, prefix_bits);
    }
    unsigned scope() const { return is_link_local(gid) ? index : 0; }
};

// Best first: by kind, then speed, then the default route, and IPv4 before IPv6. A link-local address is
// there only if its interface has no other. Loopback is there even if it is down, since it names the host's
// own.
std::vector<Interface> list_interfaces();

// The address from which the kernel would reach `to`, and the largest datagram that the route takes.
struct KernelRoute {
    Gid source;
    std::size_t datagram_size;
};
std::optional<KernelRoute> route_to(const Place& to, unsigned scope = 0);

std::optional<Gid> parse_gid(const std::string& text);
// Either of `node` and `service` may be null, which leaves that part zero. It prefers IPv4.
Place resolve_host(const char* node, const char* service, Family family, bool numeric_only);

}  // namespace srd
