#include "tcp.hpp"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <memory>

namespace bench {
namespace {

void set_option(const srd::Descriptor& socket, int level, int option, const auto& value) {
    setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Gives a socket for the first of the host's addresses on which `use` succeeds.
srd::Descriptor open_socket(const std::string& action, const std::string& host, std::uint16_t port,
                            auto use) {
    const std::string service = std::to_string(port);
    const auto failure = [&](const char* cause) {
        return ExitError(Exit::failed, "cannot " + action + " " + (host.empty() ? "" : host + " ") + "port " +
                                           service + ": " + cause);
    };
    const addrinfo hints{.ai_flags = host.empty() ? AI_PASSIVE : 0, .ai_socktype = SOCK_STREAM};
    addrinfo* first = nullptr;
    if (const int error = getaddrinfo(host.empty() ? nullptr : host.c_str(), service.c_str(), &hints, &first))
        throw failure(gai_strerror(error));
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(first, freeaddrinfo);

    int error = 0;
    for (const addrinfo* address = first; address != nullptr; address = address->ai_next) {
        srd::Descriptor candidate(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
        set_option(candidate, IPPROTO_TCP, TCP_NODELAY, 1);  // accepted sockets inherit it
        if (candidate.get() >= 0 && use(candidate, *address)) return candidate;
        error = errno == EINPROGRESS ? ETIMEDOUT : errno;
    }
    throw failure(std::strerror(error));
}

struct Numeric {
    std::array<char, NI_MAXHOST> host{};
    std::array<char, NI_MAXSERV> port{};
};

Numeric numeric(const sockaddr* address) {
    Numeric text;
    const socklen_t length = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    getnameinfo(address, length, text.host.data(), NI_MAXHOST, text.port.data(), NI_MAXSERV,
                NI_NUMERICHOST | NI_NUMERICSERV);
    return text;
}

Numeric own_address(int socket) {
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof storage;
    or_fail(getsockname(socket, address, &length), "name a socket");
    return numeric(address);
}

}  // namespace

Listener::Listener(const std::string& address, std::uint16_t port)
    : socket_(open_socket("listen on", address, port, [](const srd::Descriptor& socket, const addrinfo& own) {
          set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
          return bind(socket.get(), own.ai_addr, own.ai_addrlen) == 0 && listen(socket.get(), 8) == 0;
      })) {}

std::uint16_t Listener::port() const {
    return static_cast<std::uint16_t>(std::stoi(own_address(socket_.get()).port.data()));
}

ControlSocket Listener::accept() {
    return ControlSocket(
        srd::Descriptor(or_fail(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept a client")));
}

ControlSocket connect_to(const std::string& host, std::uint16_t port, Seconds patience) {
    const auto microseconds = std::chrono::duration_cast<std::chrono::microseconds>(patience).count();
    const timeval limit{.tv_sec = microseconds / 1'000'000, .tv_usec = microseconds % 1'000'000};
    return ControlSocket(
        open_socket("connect to", host, port, [&](const srd::Descriptor& socket, const addrinfo& server) {
            set_option(socket, SOL_SOCKET, SO_SNDTIMEO, limit);  // bounds connect() too
            return connect(socket.get(), server.ai_addr, server.ai_addrlen) == 0;
        }));
}

std::string interface_of(const ControlSocket& connection) {
    const Numeric own = own_address(connection.fd());
    ifaddrs* first = nullptr;
    or_fail(getifaddrs(&first), "list the interfaces");
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> interfaces(first, freeifaddrs);
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
        const sockaddr* address = entry->ifa_addr;
        if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) continue;
        if (numeric(address).host == own.host) return entry->ifa_name;
    }
    return std::string_view(own.host.data()).starts_with("127.") ? "lo" : "";
}

}  // namespace bench
