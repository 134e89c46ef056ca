#include "device/udp/icmp.hpp"

#include <linux/errqueue.h>
#include <netinet/ip_icmp.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "device/socket_address.hpp"

namespace srd::udp {
namespace {

Trouble trouble_told_by(const sock_extended_err& error) {
    const int code = error.ee_code;
    const bool prohibited =
        error.ee_origin == SO_EE_ORIGIN_ICMP
            ? error.ee_type == ICMP_DEST_UNREACH &&
                  (code == ICMP_NET_ANO || code == ICMP_HOST_ANO || code == ICMP_PKT_FILTERED)
            : error.ee_errno == EACCES;
    if (prohibited) return Trouble::remote_firewall;
    switch (error.ee_errno) {
    case ECONNREFUSED: return Trouble::refused;
    case ENETUNREACH: return Trouble::no_route;
    case EHOSTUNREACH: return Trouble::no_host;
    default: return Trouble::none;
    }
}

}  // namespace

std::optional<IcmpError> take_icmp_error(const Descriptor& socket, MutableBytes room_to_quote) {
    SocketAddress to;
    iovec data{room_to_quote.data(), room_to_quote.size()};
    alignas(cmsghdr) char space[CMSG_SPACE(sizeof(sock_extended_err) + SocketAddress::capacity) + 64];
    msghdr message{to.get(), SocketAddress::capacity, &data, 1, space, sizeof space};
    const long size = ::syscall(SYS_recvmsg, socket.get(), &message, MSG_ERRQUEUE);
    if (size < 0) return std::nullopt;
    sock_extended_err error{};
    for (cmsghdr* control = CMSG_FIRSTHDR(&message); control; control = CMSG_NXTHDR(&message, control)) {
        if (control->cmsg_type == (control->cmsg_level == SOL_IP ? IP_RECVERR : IPV6_RECVERR))
            std::memcpy(&error, CMSG_DATA(control), sizeof error);
    }
    return IcmpError{to.place(), room_to_quote.first(size), trouble_told_by(error)};
}

}  // namespace srd::udp
