// Abstract Unix sockets: seen within one network namespace, and gone with their last descriptor. Anybody may
// take or reach a name, so both ends check who is at the other. None of these calls blocks.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <string_view>

#include "base/descriptor.hpp"

namespace srd::local_socket {

struct Name {
    explicit Name(std::string_view name) {
        const std::size_t size = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
        length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + size);
    }
    const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

    sockaddr_un address{.sun_family = AF_UNIX};
    socklen_t length;
};

inline Descriptor open(int type) {
    return Descriptor(checked(::socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket"));
}

// Of the other end. The pid is 0 if that process is not visible in our PID namespace.
inline ucred credentials_at(const Descriptor& socket) {
    ucred credentials{};
    socklen_t size = sizeof credentials;
    checked(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size), "SO_PEERCRED");
    return credentials;
}

inline bool same_user(const Descriptor& socket) { return credentials_at(socket).uid == ::geteuid(); }

inline Descriptor listen_at(const Name& name, int type, int backlog) {
    Descriptor listener = open(type);
    checked(::bind(listener.get(), name.get(), name.length), "bind");
    checked(::listen(listener.get(), backlog), "listen");
    return listener;
}

// No socket if there is nobody, or only another user. Throws when descriptors run out.
inline Descriptor accept_from(const Descriptor& listener) {
    Descriptor socket(uncancelled(::accept4, listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket && errno != EAGAIN && errno != ECONNABORTED && errno != EINTR) checked(-1, "accept");
    if (!socket || !same_user(socket)) return {};
    return socket;
}

}  // namespace srd::local_socket
