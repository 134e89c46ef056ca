#include "device/udp/outlets.hpp"

#include <linux/filter.h>
#include <sys/syscall.h>

#include "base/newer_linux.hpp"
#include "device/udp/socket_options.hpp"
#include "device/udp/wire.hpp"

namespace srd::udp {
namespace {

// A socket that only waits for a busy interface has room again sooner.
constexpr Duration clog_time = 2ms;

// As sendmsg, or the cheaper sendto where that will do. It too avoids libc's cancellation point.
long send_train(const Descriptor& socket, const sockaddr* name, socklen_t name_size, const Train& train) {
    if (train.lone() && train.loans.empty())
        return ::syscall(SYS_sendto, socket.get(), train.bytes.data(), train.bytes.size(), 0, name,
                         name_size);

    std::array<iovec, 2 * max_batch_datagrams + 1> parts;
    alignas(cmsghdr) char space[CMSG_SPACE(sizeof(std::uint16_t))]{};
    msghdr message{const_cast<sockaddr*>(name), name_size, parts.data(), 0, space, sizeof space};
    train.for_each_part([&](Bytes part) {
        parts[message.msg_iovlen++] = {const_cast<std::byte*>(part.data()), part.size()};
    });
    cmsghdr* control = CMSG_FIRSTHDR(&message);
    *control = {.cmsg_len = CMSG_LEN(sizeof(std::uint16_t)), .cmsg_level = SOL_UDP, .cmsg_type = UDP_SEGMENT};
    const auto size = static_cast<std::uint16_t>(train.segment_size);
    std::memcpy(CMSG_DATA(control), &size, sizeof size);
    if (train.lone()) message.msg_controllen = 0;
    return ::syscall(SYS_sendmsg, socket.get(), &message, 0);
}

// As a socket's filter it drops everything, and for a port that sockets share it chooses the first.
bool attach_zero(const Descriptor& socket, int option) {
    sock_filter zero{.code = BPF_RET | BPF_K};
    const sock_fprog program{1, &zero};
    return ::setsockopt(socket.get(), SOL_SOCKET, option, &program, sizeof program) == 0;
}

// With IP_RECVERR, the next call reports an ICMP error that some earlier datagram caused, and does nothing
// else. Those come as many kinds of errno.
bool may_be_from_icmp(int error) {
    return error != EAGAIN && error != ENOBUFS && error != EFAULT && error != EINVAL && error != EIO &&
           error != EPERM;
}

}  // namespace

int Outlets::send(PathIndex path, const SocketAddress& to, const Train& train) {
    Outlet& outlet = choose(path, to);
    const int error = send_from(outlet, to, train);
    if (error != EAGAIN) [[likely]] {
        outlet.full_since = never;
        return error;
    }
    const Time now = Clock::now();
    outlet.full_since = std::min(outlet.full_since, now);
    if (now - outlet.full_since < clog_time) return error;
    renew(outlet);
    return send_from(choose(path, to), to, train);
}

Outlets::Outlet& Outlets::choose(PathIndex path, const SocketAddress& to) {
    Outlet& outlet = outlets_[path];
    if (path == 0) return outlet;
    if (const Place peer = to.place(); std::exchange(outlet.last_peer, peer) != peer) {
        outlet.run = 0;
        // It would hear no refusal from another peer, and over IPv6 not even if it was disconnected.
        if (outlet.connected) {
            outlet.run_to_connect *= 4;
            renew(outlet);
        }
    }
    if (!outlet.opened) renew(outlet);
    if (!outlet.socket) return outlets_[0];
    // Connecting would fix the source address of a socket that has none.
    if (++outlet.run == outlet.run_to_connect && !is_unspecified(place_.gid))
        outlet.connected = uncancelled(::connect, outlet.socket.get(), to.get(), to.size()) == 0;
    return outlet;
}

int Outlets::send_from(const Outlet& outlet, const SocketAddress& to, const Train& train) {
    const Descriptor& socket = outlet.socket ? outlet.socket : receiver_;
    const sockaddr* const name = outlet.connected ? nullptr : to.get();
    for (int attempt = 0; attempt < 2; ++attempt) {
        if (send_train(socket, name, name ? to.size() : 0, train) >= 0) return 0;
        if (!may_be_from_icmp(errno)) break;
        met_error_ = true;
    }
    return errno;
}

// The old socket goes first, so that this works with no descriptor to spare.
void Outlets::renew(Outlet& outlet) {
    outlet = {.opened = true, .last_peer = outlet.last_peer, .run_to_connect = outlet.run_to_connect};
    outlet.socket = &outlet == outlets_.data() ? open_twin()
                                               : bind_any_port(SocketAddress({place_.gid}, scope_),
                                                               PortParity::odd, [this] { return open(); });
}

Descriptor Outlets::open() const {
    Descriptor socket = open_socket(SocketAddress(place_).family());
    // The kernel gives twice what it is asked for.
    prepare_to_send(socket, place_.gid, get_option(receiver_, SOL_SOCKET, SO_SNDBUF) / 2,
                    dscp_of(receiver_, place_.gid));
    attach_zero(socket, SO_ATTACH_FILTER);  // nothing reads it, and errors need the room
    return socket;
}

// Peers answer to the first path's port, so its next socket shares that, and the receiver still gets it all.
Descriptor Outlets::open_twin() const {
    const SocketAddress address(place_, scope_);
    Descriptor twin = open();
    for (const Descriptor* sharer : {&receiver_, &std::as_const(twin)})
        set_option(*sharer, SOL_SOCKET, SO_REUSEPORT, 1);
    const bool bound = ::bind(twin.get(), address.get(), address.size()) == 0;
    // The kernel may ask either socket whether to join datagrams.
    set_option(twin, SOL_UDP, UDP_GRO, get_option(receiver_, SOL_UDP, UDP_GRO));
    if (bound && attach_zero(twin, SO_ATTACH_REUSEPORT_CBPF)) return twin;
    set_option(receiver_, SOL_SOCKET, SO_REUSEPORT, 0);
    return {};
}

unsigned Outlets::paths_with_errors() const {
    std::array<pollfd, max_paths + 1> sockets{};
    for (std::size_t path = 0; path < max_paths; ++path) sockets[path].fd = outlets_[path].socket.get();
    sockets.back().fd = receiver_.get();
    timespec at_once{};
    ::syscall(SYS_ppoll, sockets.data(), sockets.size(), &at_once, nullptr, 0);
    unsigned paths = 0;
    for (std::size_t path = 0; path < sockets.size(); ++path)
        paths |= sockets[path].revents & POLLERR ? 1U << path : 0;
    return paths;
}

}  // namespace srd::udp
