#include "device/interfaces.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/if_addr.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <iterator>
#include <memory>
#include <tuple>

#include "base/descriptor.hpp"
#include "device/socket_address.hpp"

namespace srd {
namespace {

constexpr unsigned lower_up = 1 << 16;  // IFF_LOWER_UP, which libc lacks. IFF_RUNNING follows it late

using Label = std::array<char, IFNAMSIZ>;

// The tables are of this thread's network namespace, which /sys may not show.
void for_each_row(const char* table, auto visit) {
    const Uncancellable uncancellable;
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(table, "re"), std::fclose);
    for (std::array<char, 256> row; file && std::fgets(row.data(), row.size(), file.get());)
        visit(row.data());
}

void note_default_routes(std::span<Interface> interfaces) {
    Label name;
    unsigned destination = 0, mask = 0;
    const auto note = [&] {
        for (Interface& interface : interfaces) interface.default_route |= interface.name == name.data();
    };
    for_each_row("/proc/thread-self/net/route", [&](const char* row) {
        const int found =
            std::sscanf(row, "%15s %x %*s %*s %*s %*s %*s %x", name.data(), &destination, &mask);
        if (found == 3 && destination == 0 && mask == 0) note();
    });
    for_each_row("/proc/thread-self/net/ipv6_route", [&](const char* row) {
        const int found = std::sscanf(row, "%*s %x %*s %*s %*s %*s %*s %*s %*s %15s", &mask, name.data());
        if (found == 2 && mask == 0 && name.data() != std::string_view("lo")) note();
    });
}

// An IPv6 address may be a duplicate, or not checked yet, or about to go.
void note_address_states(std::vector<Interface>& interfaces) {
    for_each_row("/proc/thread-self/net/if_inet6", [&](const char* row) {
        Gid gid{};
        for (std::uint8_t& byte : gid) row += std::sscanf(row, "%2hhx", &byte) == 1 ? 2 : 0;
        Label name;
        unsigned flags = 0;
        if (std::sscanf(row, "%*s %*s %*s %x %15s", &flags, name.data()) != 2) return;
        const auto found = std::ranges::find_if(
            interfaces, [&](const Interface& it) { return it.gid == gid && it.name == name.data(); });
        if (found == interfaces.end()) return;
        found->ready &= !(flags & IFA_F_TENTATIVE);
        found->lasting = !(flags & (IFA_F_TEMPORARY | IFA_F_DEPRECATED));
        if (flags & IFA_F_DADFAILED) interfaces.erase(found);
    });
}

unsigned prefix_bits_of(const sockaddr* netmask) {
    const auto mask = SocketAddress::copy_of(netmask);
    if (!mask) return 128;
    unsigned bits = mask->family() == AF_INET ? 80 : 0;  // the zeros that start a mapped address
    for (const std::uint8_t byte : mask->place().gid) bits += std::popcount(byte);
    return bits;
}

// What the kernel does not answer stays unknown.
void ask_driver(Interface& interface, const Descriptor& socket) {
    ifreq request{};
    interface.name.copy(request.ifr_name, IFNAMSIZ - 1);
    const auto ask = [&](unsigned long question) { return ::ioctl(socket.get(), question, &request) == 0; };
    const auto ask_ethtool = [&](auto& answer) {
        request.ifr_data = reinterpret_cast<char*>(&answer);
        return ask(SIOCETHTOOL);
    };
    if (ask(SIOCGIFINDEX)) interface.index = request.ifr_ifindex;
    if (ask(SIOCGIFMTU)) interface.mtu = request.ifr_mtu;
    if (ethtool_drvinfo info{.cmd = ETHTOOL_GDRVINFO}; ask_ethtool(info)) {
        const std::string_view driver = info.driver;
        if (driver == "tun" || driver == "vxlan" || driver == "geneve")
            interface.kind = InterfaceKind::tunnel;
        if ((driver == "bridge" || driver == "dummy") && !interface.default_route)
            interface.kind = InterfaceKind::internal;
    }
    if (ethtool_cmd link{.cmd = ETHTOOL_GSET}; interface.kind == InterfaceKind::nic && ask_ethtool(link)) {
        if (ethtool_cmd_speed(&link) != UINT32_MAX) interface.megabits = ethtool_cmd_speed(&link);
    }
}

std::vector<Interface> read_interfaces() {
    const Uncancellable uncancellable;
    ifaddrs* first = nullptr;
    checked(::getifaddrs(&first), "listing network interfaces");
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);

    std::vector<Interface> interfaces;
    for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
        const auto address = SocketAddress::copy_of(entry->ifa_addr);
        if (!address || !(entry->ifa_flags & IFF_UP)) continue;
        Interface interface {
            .name = entry->ifa_name, .gid = address->place().gid,
            .prefix_bits = prefix_bits_of(entry->ifa_netmask), .ready = (entry->ifa_flags & lower_up) != 0
        };
        if (entry->ifa_flags & IFF_POINTOPOINT) interface.kind = InterfaceKind::tunnel;
        // A host that does its own routing has its address there.
        if (entry->ifa_flags & IFF_LOOPBACK)
            interface.kind = is_loopback(interface.gid) ? InterfaceKind::loopback : InterfaceKind::internal;
        if (interface.kind == InterfaceKind::internal && interface.name == "lo") interface.name = "lo:routed";
        interfaces.push_back(std::move(interface));
    }
    note_default_routes(interfaces);
    note_address_states(interfaces);
    return interfaces;
}

}  // namespace

Family family_of(const Gid& gid) { return is_ipv4(gid) ? Family::ipv4 : Family::ipv6; }

std::vector<Interface> list_interfaces() {
    const std::vector<Interface> all = read_interfaces();
    std::vector<Interface> interfaces;
    interfaces.reserve(all.size() + 1);
    std::ranges::copy_if(all, std::back_inserter(interfaces), [&](const Interface& it) {
        const auto outranks = [&](const Interface& other) {
            return other.name == it.name && !is_link_local(other.gid);
        };
        return !is_link_local(it.gid) || std::ranges::none_of(all, outranks);
    });
    if (std::ranges::count(interfaces, InterfaceKind::loopback, &Interface::kind) == 0)
        interfaces.push_back({.name = "lo",
                              .gid = ipv4_loopback,
                              .prefix_bits = 104,
                              .index = 1,
                              .kind = InterfaceKind::loopback,
                              .ready = false});

    const Descriptor socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    std::uint32_t fastest = 0;
    for (Interface& interface : interfaces) {
        ask_driver(interface, socket);
        fastest = std::max(fastest, interface.megabits);
    }
    std::ranges::stable_sort(interfaces, {}, [&](const Interface& it) {
        return std::tuple(it.kind == InterfaceKind::loopback, !it.ready, it.kind, is_link_local(it.gid),
                          it.megabits == 0 ? 0 : fastest - it.megabits, !it.default_route, !it.lasting,
                          !is_ipv4(it.gid));
    });
    return interfaces;
}

std::optional<Gid> parse_gid(const std::string& text) {
    Gid gid = ipv4_any;
    if (::inet_pton(AF_INET, text.c_str(), &gid[12]) == 1) return gid;
    if (::inet_pton(AF_INET6, text.c_str(), gid.data()) == 1) return gid;
    return std::nullopt;
}

// Connecting a UDP socket looks the route up and sends nothing.
std::optional<KernelRoute> route_to(const Place& to, unsigned scope) {
    SocketAddress address(to, scope);
    const Descriptor socket(::socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
    socklen_t length = address.size();
    if (uncancelled(::connect, socket.get(), address.get(), length) != 0) return std::nullopt;
    checked(::getsockname(socket.get(), address.get(), &length), "getsockname");
    const bool ipv4 = is_ipv4(to.gid);
    int mtu = 0;
    length = sizeof mtu;
    ::getsockopt(socket.get(), ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_MTU : IPV6_MTU, &mtu, &length);
    const auto headers = static_cast<int>(ip_and_udp_headers(to.gid));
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
