// The plain datagrams of a path check.
#pragma once

#include <sys/socket.h>

#include <vector>

#include "base/descriptor.hpp"
#include "device/interfaces.hpp"
#include "device/socket_address.hpp"
#include "device/udp/icmp.hpp"

namespace srd::info {

// Zeros pad it to the size under test. The answer has the same size, so a server amplifies nothing.
struct Probe {
    enum class Kind : std::uint64_t { question = 0x3151'7072'6473, answer = 0x3141'7072'6473 };
    static constexpr std::size_t least_size = 48;  // of any release

    Kind kind = Kind::question;
    std::uint32_t number = 0;
    // The rest is the server's.
    std::uint32_t route_size = 0;  // the largest datagram that its route to the client takes
    std::array<std::byte, Name::scalable_size> endpoint{};
    std::uint32_t answers_everywhere = 0;  // at each of the endpoint's addresses
    std::uint32_t hides_srd = 0;           // by its FI_PROVIDER
};

// It never fragments, as srd's own sockets do not.
class ProbeSocket {
public:
    struct Received {
        Probe probe;
        std::size_t size;
        Place from;
    };

    ProbeSocket(const Interface& own, std::uint16_t port) : scope_(own.scope()) {
        SocketAddress address({own.gid, port}, scope_);
        socket_ = Descriptor(checked(::socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                                     "cannot open a UDP socket"));
        const auto set = [this](int level, int option, int value) {
            ::setsockopt(get(), level, option, &value, sizeof value);
        };
        set(SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
        set(SOL_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
        set(SOL_IP, IP_RECVERR, 1);
        set(SOL_IPV6, IPV6_RECVERR, 1);
        set(SOL_IP, IP_FREEBIND, own.index != 0);
        socklen_t length = address.size();
        checked(::bind(get(), address.get(), length),
                ("cannot listen on " + to_string(address.place())).c_str());
        checked(::getsockname(get(), address.get(), &length), "getsockname");
        place_ = address.place();
    }

    int get() const { return socket_.get(); }
    const Place& place() const { return place_; }
    // The last errno of a send or a receive, which may be news from ICMP.
    int take_error() { return std::exchange(error_, 0); }
    // The last that ICMP has told of.
    Trouble trouble() const { return trouble_; }
    std::size_t route_size(const Place& to) const {
        const std::optional<KernelRoute> route = route_to(to, scope_);
        return route ? route->datagram_size : 0;
    }

    void send(const Probe& probe, std::size_t size, const Place& to) {
        std::vector<std::byte> datagram(std::max(size, sizeof probe));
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
        while (const auto news = udp::take_icmp_error(socket_, {})) trouble_ = news->trouble;
        if (size < static_cast<ssize_t>(Probe::least_size) || probe.kind != kind) return std::nullopt;
        return Received{probe, static_cast<std::size_t>(size), from.place()};
    }

private:
    unsigned scope_;
    Descriptor socket_;
    Place place_;
    int error_ = 0;
    Trouble trouble_ = Trouble::none;
};

}  // namespace srd::info
