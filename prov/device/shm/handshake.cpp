#include "device/shm/handshake.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include "base/newer_linux.hpp"

namespace srd::shm {
namespace {

constexpr std::size_t max_descriptors = 3;

local_socket::Name socket_name(const Place& place) {
    return local_socket::Name(concat("srd/", ::geteuid(), '/', int(place.transport), '/', to_string(place)));
}

// What sendmsg and recvmsg take: a message, and room for descriptors.
struct SocketMessage {
    template <WireFormat Body>
    explicit SocketMessage(Body& body) : data{&body, sizeof body} {}

    ssize_t send(const Descriptor& socket, std::span<const int> descriptors) {
        cmsghdr* rights = CMSG_FIRSTHDR(&header);
        *rights = {.cmsg_len = CMSG_LEN(descriptors.size_bytes()),
                   .cmsg_level = SOL_SOCKET,
                   .cmsg_type = SCM_RIGHTS};
        std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
        header.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
        return uncancelled(::sendmsg, socket.get(), &header, MSG_NOSIGNAL);
    }
    // `keep` gets each descriptor that comes, and must not throw.
    ssize_t receive(const Descriptor& socket, auto keep) {
        const ssize_t size = uncancelled(::recvmsg, socket.get(), &header, MSG_CMSG_CLOEXEC);
        const cmsghdr* rights = size < 0 ? nullptr : CMSG_FIRSTHDR(&header);
        if (rights && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
            Bytes numbers(reinterpret_cast<const std::byte*>(CMSG_DATA(rights)),
                          rights->cmsg_len - CMSG_LEN(0));
            while (const auto fd = take<int>(numbers)) keep(Descriptor(*fd));
        }
        return size;
    }

    iovec data;
    alignas(cmsghdr) char control[CMSG_SPACE(max_descriptors * sizeof(int))]{};
    msghdr header{
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

Descriptor listen_at(const Place& place) {
    return local_socket::listen_at(socket_name(place), SOCK_SEQPACKET, SOMAXCONN);
}

Call connect_to(const Place& place) {
    Descriptor socket = local_socket::open(SOCK_SEQPACKET);
    const local_socket::Name name = socket_name(place);
    if (uncancelled(::connect, socket.get(), name.get(), name.length) != 0) return {.busy = errno == EAGAIN};
    if (!local_socket::same_user(socket)) return {};
    return {std::move(socket)};
}

pid_t process_at(const Descriptor& socket) { return local_socket::credentials_at(socket).pid; }

Descriptor duplicate(const Descriptor& original) {
    return Descriptor(::fcntl(original.get(), F_DUPFD_CLOEXEC, 0));
}

Descriptor open_pidfd(pid_t process) {
    return Descriptor(static_cast<int>(::syscall(SYS_pidfd_open, process, 0)));
}

bool send_greeting(const Descriptor& socket, FirstMessage message, std::span<const int> descriptors) {
    const ssize_t sent = SocketMessage(message).send(socket, descriptors);
    if (sent < 0 && errno == ETOOMANYREFS) return false;
    checked(sent, "sending the greeting");
    return true;
}

std::optional<ReceivedGreeting> receive_greeting(const Descriptor& socket) {
    FirstMessage body;
    ReceivedGreeting received;
    SocketMessage io(body);
    received.descriptors.reserve(sizeof io.control / sizeof(int));
    const ssize_t size =
        io.receive(socket, [&](Descriptor kept) { received.descriptors.push_back(std::move(kept)); });
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    if (size <= 0) refuse(FI_ECONNRESET, "the peer hung up");
    if (body.version != layout_version)
        refuse(FI_EINVAL, "the peer has shared-memory version ", body.version, " and we have ",
               layout_version, "; use the same srd version on both sides");
    if (io.header.msg_flags & MSG_CTRUNC) refuse(FI_EMFILE, "no descriptor is free; raise ulimit -n");
    if (size != sizeof body || (io.header.msg_flags & MSG_TRUNC) || !body.greeting.sender.complete())
        refuse(FI_EINVAL, "the peer's greeting is malformed");
    received.greeting = body.greeting;
    return received;
}

bool send_grant(const Descriptor& socket, Grant grant, const Descriptor& memory) {
    return SocketMessage(grant).send(socket, std::array{memory.get()}) >= 0;
}

Notice receive_notice(const Descriptor& socket) {
    using enum Notice::Kind;
    Notice notice;
    const ssize_t size = SocketMessage(notice.grant).receive(socket, [&](Descriptor kept) {
        notice.memory = std::move(kept);
    });
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return notice;
    notice.kind = size <= 0 ? hang_up : size == sizeof notice.grant ? grant : wake_up;
    return notice;
}

}  // namespace srd::shm
