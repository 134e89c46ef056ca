#include "device/udp/socket.hpp"

#include <netinet/ip.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>

#include "base/log.hpp"
#include "base/newer_linux.hpp"
#include "base/random.hpp"
#include "device/udp/icmp.hpp"
#include "device/udp/socket_options.hpp"
#include "device/udp/wire.hpp"

namespace srd::udp {
namespace {

constexpr std::size_t buffer_size = 64 * KiB;  // what receive offload can join
constexpr unsigned buffer_count = 8;
constexpr unsigned inlet_reads_per_turn = 8;  // of the receiver
constexpr unsigned max_reads_before_refusals = 256;

template <class Value>
Value value_of(const cmsghdr* control) {
    Value value;
    std::memcpy(&value, CMSG_DATA(control), sizeof value);
    return value;
}

// What the kernel says of a message, by the options that the socket has set.
struct Annotations {
    explicit Annotations(msghdr& message) {
        for (cmsghdr* control = CMSG_FIRSTHDR(&message); control; control = CMSG_NXTHDR(&message, control)) {
            const auto is = [&](int level, int type) {
                return control->cmsg_level == level && control->cmsg_type == type;
            };
            if (is(SOL_IP, IP_TOS) || is(SOL_IPV6, IPV6_TCLASS))
                congestion = Congestion{IPTOS_ECN(value_of<std::uint8_t>(control)) == IPTOS_ECN_CE};
            else if (is(SOL_UDP, UDP_GRO))
                segment_size = value_of<int>(control);
        }
    }

    std::size_t segment_size = 0;  // if it has joined datagrams
    Congestion congestion = Congestion::none;
};

// As recvmmsg. A poll is mostly this call, so it avoids libc's cancellation point, and the kernel's loop for
// a single message.
int receive_messages(const Descriptor& socket, std::span<mmsghdr> messages) {
    if (messages.size() > 1)
        return static_cast<int>(
            ::syscall(SYS_recvmmsg, socket.get(), messages.data(), messages.size(), 0, nullptr));
    const long size = ::syscall(SYS_recvmsg, socket.get(), &messages[0].msg_hdr, 0);
    messages[0].msg_len = static_cast<unsigned>(size);
    return size < 0 ? -1 : 1;
}

Network::Sent outcome_of(int error) {
    using Sent = Network::Sent;
    if (error == 0) [[likely]]
        return Sent::yes;
    switch (error) {
    case EAGAIN: return Sent::not_now;
    case EFAULT: return Sent::unreadable;
    case EPERM:
    case EACCES: return Sent::blocked;
    case ENETDOWN:
    case ENETUNREACH:
    case EADDRNOTAVAIL: return Sent::no_route;
    case ENOBUFS: return Sent::no_buffers;
    default: return Sent::yes;  // and lost
    }
}

}  // namespace

Socket::Socket(const Route& place, PortRange ports, Offload offload, std::uint8_t dscp,
               const Interface& interface)
    : interface_(interface),
      place_(place),
      socket_(open_bound(place.qpn != 0 ? PortRange{place.qpn, place.qpn} : ports, dscp)),
      segmenting_(offload == Offload::on),
      buffers_(buffer_count * buffer_size) {
    place_.qpn = bound_place(socket_).qpn;
    // The kernel's figure includes its own overhead, which for a lone datagram is about as much again.
    receive_window_ = get_option(socket_, SOL_SOCKET, SO_RCVBUF) / 2;
    if (offload == Offload::on) set_option(socket_, SOL_UDP, UDP_GRO, 1);
}

Descriptor Socket::open(std::uint8_t dscp) const {
    Descriptor socket = open_socket(SocketAddress(place_).family());
    checked(socket.get(), "opening a UDP socket");
    set_option(socket, SOL_SOCKET, SO_RCVBUF, wanted_socket_buffer);
    prepare_to_send(socket, place_.gid, wanted_socket_buffer, dscp);
    if (is_ipv4(place_.gid))
        set_option(socket, SOL_IP, IP_RECVTOS, 1);
    else
        set_option(socket, SOL_IPV6, IPV6_RECVTCLASS, 1);
    if (interface_.index != 0) set_option(socket, SOL_IP, IP_FREEBIND, 1);
    return socket;
}

Descriptor Socket::open_bound(PortRange ports, std::uint8_t dscp) const {
    const auto address_with = [this](unsigned port) {
        return SocketAddress({place_.gid, static_cast<std::uint16_t>(port)}, interface_.scope());
    };
    const std::string binding = "binding to " + to_string(place_.gid);
    if (ports.first == 0) {
        Descriptor socket = bind_any_port(address_with(0), PortParity::even, [&] { return open(dscp); });
        checked(socket.get(), binding.c_str());
        return socket;
    }
    Descriptor socket = open(dscp);
    const unsigned count = ports.last - ports.first + 1U;
    const unsigned start = unguessable<unsigned>() % count;  // so that ranks do not queue for the same ports
    for (unsigned tried = 0; tried < count; ++tried) {
        const SocketAddress address = address_with(ports.first + (start + tried) % count);
        if (::bind(socket.get(), address.get(), address.size()) == 0) return socket;
        if (errno != EADDRINUSE) checked(-1, binding.c_str());
    }
    refuse(FI_EADDRINUSE, "no UDP port from ", ports.first, " to ", ports.last, " is free on ",
           to_string(place_.gid), "; choose another service or widen FI_SRD_PORTS");
}

Socket::Offload Socket::working_offload() {
    struct Count final : DatagramEvents {
        void on_datagram(const Route&, Bytes datagram, Congestion) override {
            whole += datagram.size() == sizeof(UdpHeader);
        }
        void on_trouble(const Route&, Bytes, Trouble) override {}
        int whole = 0;
    };
    static const Offload offload = [] {
        if (!route_to({ipv4_loopback, 1})) {  // nowhere to try it, so take the kernel's word
            return set_option(open_socket(AF_INET), SOL_UDP, UDP_SEGMENT, 0) ? Offload::on : Offload::off;
        }
        Socket socket(Place{ipv4_loopback}, {}, Offload::on);
        const std::array<std::byte, 2 * sizeof(UdpHeader)> two{};
        if (socket.outlets_.send(0, SocketAddress(socket.place()), {two, sizeof(UdpHeader)}) == 0)
            wait_readable(socket.descriptor(), Clock::now() + 50ms);
        Count count;
        while (socket.receive(count, false)) continue;
        if (count.whole == 2) return Offload::on;
        log::info("UDP segmentation offload does not work here");
        return Offload::off;
    }();
    return offload;
}

std::size_t Socket::datagram_size(const Route& to) const {
    const std::optional<KernelRoute> route = route_to(to, interface_.scope());
    return route ? route->datagram_size : min_datagram_size;
}

std::vector<Way> Socket::ways_to(const Place& to) const {
    if (is_ipv4(to.gid) != is_ipv4(place_.gid) || is_link_local(to.gid) != is_link_local(place_.gid))
        return {};
    const std::optional<KernelRoute> route = route_to(to, interface_.scope());
    const Gid source = route && is_unspecified(place_.gid) ? route->source : place_.gid;
    const Way::Reach reach = interface_.is_on_subnet(to.gid)    ? Way::Reach::on_subnet
                             : route && route->source == source ? Way::Reach::routed
                                                                : Way::Reach::detour;
    return {{{to, place_.socket}, source, reach, route && route->source == to.gid}};
}

Network::Sent Socket::send(const Route& to, PathIndex path, const Train& train) {
    const SocketAddress address(to);
    if (train.lone()) return outcome_of(outlets_.send(path, address, train));
    Sent result = Sent::yes;
    if (segmenting_) {
        const int error = outlets_.send(path, address, train);
        if (error != EIO && error != EINVAL && error != EMSGSIZE) return outcome_of(error);
        // EIO is the interface's answer. The others mean that this route's MTU has shrunk, and the kernel
        // will fragment a lone datagram.
        if (error == EIO) {
            log::info("the interface refuses UDP segmentation offload; sending datagrams one by one");
            segmenting_ = false;
        } else {
            result = Sent::too_large;
        }
    }
    for (Train rest = train; !rest.empty();) {
        const bool begun = rest.bytes.size() < train.bytes.size();
        const Sent sent = outcome_of(outlets_.send(path, address, rest.pop()));
        if (sent != Sent::yes) return begun && sent == Sent::not_now ? result : sent;
    }
    return result;
}

bool Socket::receive(DatagramEvents& events, bool thorough) {
    const bool received = receive_datagrams(events, thorough);
    errors_queued_ |= outlets_.take_error_sign() || inlet_.has_errors();
    return ((errors_queued_ || (thorough && !received)) && receive_refusals(events)) || received;
}

bool Socket::receive_datagrams(DatagramEvents& events, bool thorough) {
    if (!inlet_.is_open()) return read_receiver(events, thorough);
    const bool received = inlet_.receive(buffers_.bytes().first(buffer_size), events);
    // A short datagram's reply does not wait for that, unless it has been put off for long.
    const bool others_turn =
        thorough || !inlet_.is_open() || ++inlet_reads_ >= inlet_reads_per_turn * (received ? 2 : 1);
    if (!others_turn) return received;
    inlet_reads_ = 0;
    return read_receiver(events, thorough) || received;
}

bool Socket::read_receiver(DatagramEvents& events, bool thorough) {
    struct Slot {
        SocketAddress from;
        iovec data;
        alignas(cmsghdr) char control[2 * CMSG_SPACE(sizeof(int))];
    } slots[buffer_count];
    mmsghdr messages[buffer_count];
    // Asking for a second datagram that is not there would delay the first.
    const unsigned wanted = was_idle_ && !thorough ? 1 : buffer_count;
    for (unsigned index = 0; index < wanted; ++index) {
        Slot& slot = slots[index];
        slot.data = {buffers_.as<std::byte>() + index * buffer_size, buffer_size};
        messages[index] = {
            {slot.from.get(), SocketAddress::capacity, &slot.data, 1, slot.control, sizeof slot.control}};
    }
    const int count = receive_messages(socket_, std::span(messages, wanted));
    const bool alone = std::exchange(was_idle_, count <= 0) && count == 1;
    if (count < 0) {
        if (errno == EAGAIN) return false;
        return errors_queued_ = true;
    }
    if (count > 0) inlet_.on_received(slots[0].from.place(), messages[0].msg_len, alone);
    for (int index = 0; index < count; ++index) {
        const Route from(slots[index].from.place(), place_.socket);
        Bytes rest(static_cast<const std::byte*>(slots[index].data.iov_base), messages[index].msg_len);
        const Annotations notes(messages[index].msg_hdr);
        const std::size_t longest = notes.segment_size > 0 ? notes.segment_size : rest.size();
        do {
            const std::size_t size = std::min(longest, rest.size());
            events.on_datagram(from, rest.first(size), notes.congestion);
            rest = rest.subspan(size);
        } while (!rest.empty());
    }
    return true;
}

bool Socket::receive_refusals(DatagramEvents& events) {
    bool found = false;
    unsigned reads = 0;
    errors_queued_ = false;
    const auto read_errors = [&](const Descriptor& socket) {
        std::array<std::byte, sizeof(UdpHeader)> quoted;
        while (const std::optional<IcmpError> error = take_icmp_error(socket, quoted)) {
            found = true;
            if (error->trouble == Trouble::none) continue;
            // What a peer sent before it went must be read before the news that it has gone.
            while (reads < max_reads_before_refusals && receive_datagrams(events, true)) ++reads;
            events.on_trouble({error->to, place_.socket}, error->quoted, error->trouble);
        }
    };
    outlets_.for_each_with_errors(read_errors);
    inlet_.visit_errors(read_errors);
    return found;
}

void Socket::trim() { ::madvise(buffers_.as<void>(), buffers_.bytes().size(), MADV_DONTNEED); }

}  // namespace srd::udp
