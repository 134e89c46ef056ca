// What the socket that receives has in common with those that only send.
#pragma once

#include <netinet/ip.h>
#include <sys/socket.h>

#include "base/descriptor.hpp"
#include "device/socket_address.hpp"

namespace srd::udp {

inline bool set_option(const Descriptor& socket, int level, int name, int value) {
    return ::setsockopt(socket.get(), level, name, &value, sizeof value) == 0;
}

inline int get_option(const Descriptor& socket, int level, int name) {
    int value = 0;
    socklen_t size = sizeof value;
    ::getsockopt(socket.get(), level, name, &value, &size);
    return value;
}

inline Descriptor open_socket(int family) {
    return Descriptor(::socket(family, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

inline void queue_errors(const Descriptor& socket, const Gid& gid) {
    is_ipv4(gid) ? set_option(socket, SOL_IP, IP_RECVERR, 1) : set_option(socket, SOL_IPV6, IPV6_RECVERR, 1);
}

inline int dscp_of(const Descriptor& socket, const Gid& gid) {
    return (is_ipv4(gid) ? get_option(socket, SOL_IP, IP_TOS) : get_option(socket, SOL_IPV6, IPV6_TCLASS)) >>
           2;
}

inline void prepare_to_send(const Descriptor& socket, const Gid& gid, int buffer_size, int dscp) {
    set_option(socket, SOL_SOCKET, SO_SNDBUF, buffer_size);
    queue_errors(socket, gid);
    if (is_ipv4(gid)) {
        set_option(socket, SOL_IP, IP_TOS, dscp << 2 | IPTOS_ECN_ECT0);
    } else {
        set_option(socket, SOL_IPV6, IPV6_TCLASS, dscp << 2 | IPTOS_ECN_ECT0);
        set_option(socket, SOL_IPV6, IPV6_V6ONLY, 1);
    }
}

inline Place bound_place(const Descriptor& socket) {
    SocketAddress address;
    socklen_t size = SocketAddress::capacity;
    ::getsockname(socket.get(), address.get(), &size);
    return address.place();
}

// An outlet that got the port of a peer which has just died would swallow what the kernel should refuse. So
// where the kernel chooses, outlets try for odd ports and endpoints for even ones.
enum class PortParity { even, odd };

// Binds what `open` gives to a port of the kernel's choice. If that fails, it is empty and errno says why.
inline Descriptor bind_any_port(const SocketAddress& address, PortParity parity, auto open) {
    for (int tries = 32;; --tries) {
        Descriptor socket = open();
        if (!socket || ::bind(socket.get(), address.get(), address.size()) != 0) return {};
        if (PortParity{bound_place(socket).qpn % 2} == parity || tries == 0) return socket;
    }
}

}  // namespace srd::udp
