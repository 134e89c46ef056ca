#include "device/shm/handshake.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

namespace srd::shm {
namespace {

constexpr std::size_t max_descriptors = 3;

local_socket::Name socket_name(const Place& place) {
    return local_socket::Name(concat("srd/", ::geteuid(), '/', int(place.transport), '/', to_string(place)));
}

// What sendmsg and recvmsg take: a message, and room for descriptors.
struct SocketMessage {
    explicit SocketMessage(FirstMessage& body) : data{&body, sizeof body} {}

    iovec data;
    alignas(cmsghdr) char control[CMSG_SPACE(max_descriptors * sizeof(int))]{};
    msghdr header{
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

Descriptor listen_at(const Place& place) {
    return local_socket::listen_at(socket_name(place), SOCK_SEQPACKET, SOMAXCONN);
}

Descriptor connect_to(const Place& place) {
    Descriptor socket = local_socket::open(SOCK_SEQPACKET);
    const local_socket::Name name = socket_name(place);
    if (uncancelled(::connect, socket.get(), name.get(), name.length) != 0 ||
        !local_socket::same_user(socket))
        return {};
    return socket;
}

pid_t process_at(const Descriptor& socket) { return local_socket::credentials_at(socket).pid; }

Descriptor duplicate(const Descriptor& original) {
    return Descriptor(::fcntl(original.get(), F_DUPFD_CLOEXEC, 0));
}

Descriptor open_pidfd(pid_t process) {
    return Descriptor(static_cast<int>(::syscall(SYS_pidfd_open, process, 0)));
}

bool send_greeting(const Descriptor& socket, FirstMessage message, std::span<const int> descriptors) {
    SocketMessage io(message);
    cmsghdr* rights = CMSG_FIRSTHDR(&io.header);
    *rights = {
        .cmsg_len = CMSG_LEN(descriptors.size_bytes()), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
    io.header.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    const ssize_t sent = uncancelled(::sendmsg, socket.get(), &io.header, MSG_NOSIGNAL);
    if (sent < 0 && errno == ETOOMANYREFS) return false;
    checked(sent, "sending the greeting");
    return true;
}

std::optional<ReceivedGreeting> receive_greeting(const Descriptor& socket) {
    FirstMessage body;
    ReceivedGreeting received;
    SocketMessage io(body);
    // Descriptors that come must find an owner before anything can throw.
    received.descriptors.reserve(sizeof io.control / sizeof(int));
    const ssize_t size = uncancelled(::recvmsg, socket.get(), &io.header, MSG_CMSG_CLOEXEC);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    const cmsghdr* rights = size < 0 ? nullptr : CMSG_FIRSTHDR(&io.header);
    if (rights && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
        Bytes numbers(reinterpret_cast<const std::byte*>(CMSG_DATA(rights)), rights->cmsg_len - CMSG_LEN(0));
        while (const auto fd = take<int>(numbers)) received.descriptors.emplace_back(*fd);
    }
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

Descriptor create_shared_memory(std::size_t size) {
    Descriptor memory(checked(::memfd_create("srd", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
    checked(::ftruncate(memory.get(), static_cast<off_t>(size)), "ftruncate");
    checked(::fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "sealing memory");
    return memory;
}

Mapping map_shared_memory(const Descriptor& memory, std::size_t size) {
    struct stat status {};
    checked(::fstat(memory.get(), &status), "fstat");
    const int seals = ::fcntl(memory.get(), F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || status.st_size != static_cast<off_t>(size))
        refuse(FI_EINVAL, "the peer's memory is unsealed or of the wrong size");
    return Mapping(size, memory.get());
}

}  // namespace srd::shm
