// The plain datagrams of a path check.
#pragma once

#include <sys/socket.h>

#include <vector>

#include "base/descriptor.hpp"
#include "device/interfaces.hpp"
#include "device/socket_address.hpp"

namespace srd::info {

// Zeros pad it to the size under test. The answer has the same size, so a server amplifies nothing.
struct Probe {
    enum class Kind : std::uint64_t { question = 0x3151'7072'6473, answer = 0x3141'7072'6473 };

    Kind kind = Kind::question;
    std::uint32_t number = 0;
    std::uint32_t route_size = 0;  // the largest datagram that the server's route to the client takes
    Address endpoint;              // the server's
};

// It never fragments, as srd's own sockets do not.
class ProbeSocket {
public:
    struct Received {
        Probe probe;
        std::size_t size;
        Place from;
    };

    explicit ProbeSocket(const Gid& example)
        : socket_(checked(
              ::socket(is_ipv4(example) ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
              "cannot open a UDP socket")) {
        const int never_fragment = IP_PMTUDISC_DO;
        static_assert(IP_PMTUDISC_DO == IPV6_PMTUDISC_DO);
        ::setsockopt(get(), SOL_IP, IP_MTU_DISCOVER, &never_fragment, sizeof never_fragment);
        ::setsockopt(get(), SOL_IPV6, IPV6_MTU_DISCOVER, &never_fragment, sizeof never_fragment);
    }

    int get() const { return socket_.get(); }
    // The last errno of a send or a receive, which may be news from ICMP.
    int take_error() { return std::exchange(error_, 0); }

    void send(const Probe& probe, std::size_t size, const Place& to) {
        std::vector<std::byte> datagram(size);
        MutableBytes output = datagram;
        put(output, probe);
        const SocketAddress address(to);
        if (::sendto(get(), datagram.data(), size, 0, address.get(), address.size()) < 0) error_ = errno;
    }

    // Waits once. Nothing may also mean that something else came.
    std::optional<Received> receive(Probe::Kind kind, Time deadline) {
        wait_readable(get(), deadline);
        Probe probe;
        SocketAddress from;
        socklen_t length = SocketAddress::capacity;
        const ssize_t size = ::recvfrom(get(), &probe, sizeof probe, MSG_TRUNC, from.get(), &length);
        if (size < 0 && errno != EAGAIN) error_ = errno;
        if (size < static_cast<ssize_t>(sizeof probe) || probe.kind != kind) return std::nullopt;
        return Received{probe, static_cast<std::size_t>(size), from.place()};
    }

private:
    Descriptor socket_;
    int error_ = 0;
};

inline std::size_t route_size(const Place& to) {
    const std::optional<KernelRoute> route = route_to(to);
    return route ? route->datagram_size : 0;
}

}  // namespace srd::info
