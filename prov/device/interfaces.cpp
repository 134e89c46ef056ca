#include "device/interfaces.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <tuple>

#include "base/descriptor.hpp"
#include "base/parse.hpp"
#include "device/socket_address.hpp"

namespace srd {
namespace {

// Such an address means nothing without its interface, which a GID has no room for.
bool is_link_local(const Gid& gid) { return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80; }

std::optional<Gid> parse_gid(const std::string& text) {
    Gid gid = ipv4_any;
    if (::inet_pton(AF_INET, text.c_str(), &gid[12]) == 1) return gid;
    if (::inet_pton(AF_INET6, text.c_str(), gid.data()) == 1) return gid;
    return std::nullopt;
}

bool share_prefix(const Gid& left, const Gid& right, std::size_t bits) {
    for (std::size_t bit = 0; bit < bits; ++bit) {
        if ((left[bit / 8] ^ right[bit / 8]) & 0x80 >> bit % 8) return false;
    }
    return true;
}

}  // namespace

// The kernel lists routes to one destination by rising metric.
std::string default_route_interface() {
    const Uncancellable uncancellable;
    std::ifstream routes("/proc/thread-self/net/route");
    for (std::string line; std::getline(routes, line);) {
        std::string name, destination, ignored, mask;
        std::istringstream(line) >> name >> destination >> ignored >> ignored >> ignored >> ignored >>
            ignored >> mask;
        if (destination == "00000000" && mask == "00000000") return name;
    }
    return {};
}

Family family_of(const Gid& gid) { return is_ipv4(gid) ? Family::ipv4 : Family::ipv6; }

std::vector<Interface> list_interfaces() {
    const Uncancellable uncancellable;
    ifaddrs* first = nullptr;
    checked(::getifaddrs(&first), "listing network interfaces");
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);

    std::vector<Interface> interfaces;
    for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
        const auto address = SocketAddress::copy_of(entry->ifa_addr);
        if (!address || !(entry->ifa_flags & IFF_UP) || is_link_local(address->place().gid)) continue;
        interfaces.push_back({entry->ifa_name, address->place().gid, (entry->ifa_flags & IFF_LOOPBACK) != 0});
    }
    const auto rank = [preferred = default_route_interface()](const Interface& interface) {
        return std::tuple(interface.loopback, interface.name != preferred, !is_ipv4(interface.gid));
    };
    std::ranges::stable_sort(interfaces, {}, rank);
    return interfaces;
}

bool selects(const std::string& selector, const Interface& interface) {
    if (parse::lowercase(selector) == parse::lowercase(interface.name)) return true;
    const auto [address, prefix] = parse::split(selector, '/');
    const std::optional<Gid> gid = parse_gid(std::string(address));
    if (!gid || is_ipv4(*gid) != is_ipv4(interface.gid)) return false;
    const std::size_t address_bits = is_ipv4(*gid) ? 32 : 128;
    const std::optional<std::uint64_t> bits = prefix ? parse::integer(*prefix) : address_bits;
    return bits && *bits <= address_bits && share_prefix(*gid, interface.gid, 128 - address_bits + *bits);
}

// Connecting a UDP socket looks the route up and sends nothing.
std::optional<KernelRoute> route_to(const Place& to) {
    SocketAddress address(to);
    const Descriptor socket(::socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
    socklen_t length = address.size();
    if (uncancelled(::connect, socket.get(), address.get(), length) != 0) return std::nullopt;
    checked(::getsockname(socket.get(), address.get(), &length), "getsockname");
    const bool ipv4 = is_ipv4(to.gid);
    int mtu = 0;
    length = sizeof mtu;
    ::getsockopt(socket.get(), ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_MTU : IPV6_MTU, &mtu, &length);
    const int headers = ipv4 ? 28 : 48;  // IP's and UDP's
    return KernelRoute{address.place().gid, static_cast<std::size_t>(std::max(mtu - headers, 0))};
}

Place resolve_host(const char* node, const char* service, Family family, bool numeric_only) {
    const Uncancellable uncancellable;
    // getaddrinfo would take such a port modulo 65536.
    char* rest = nullptr;
    if (service && std::strtoull(service, &rest, 10) > UINT16_MAX && *rest == '\0')
        refuse(FI_EINVAL, "there is no port ", service);
    const addrinfo hints{.ai_flags = AI_PASSIVE | (numeric_only ? AI_NUMERICHOST : 0),
                         .ai_family = family == Family::any    ? AF_UNSPEC
                                      : family == Family::ipv4 ? AF_INET
                                                               : AF_INET6};
    addrinfo* first = nullptr;
    if (const int error = ::getaddrinfo(node, service ? service : "0", &hints, &first))
        refuse(FI_EINVAL, "cannot resolve ", node ? node : "", ':', service ? service : "", ": ",
               ::gai_strerror(error));
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);

    const addrinfo* best = first;
    while (best && best->ai_family != AF_INET) best = best->ai_next;
    const auto address = SocketAddress::copy_of((best ? best : first)->ai_addr);
    if (!address) refuse(FI_EINVAL, "the host has no IP address");
    return address->place();
}

}  // namespace srd
