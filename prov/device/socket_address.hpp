#pragma once

#include <netinet/in.h>

#include <optional>

#include "device/address.hpp"

namespace srd {

inline constexpr Gid ipv4_any{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0, 0, 0, 0};
inline constexpr Gid ipv4_loopback{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1};

// A Place as the sockets interface spells it.
class SocketAddress {
public:
    SocketAddress() = default;
    // `scope` is the index of the interface, for a link-local address.
    explicit SocketAddress(const Place& place, unsigned scope = 0) {
        if (is_ipv4(place.gid)) {
            storage_.v4 = {.sin_family = AF_INET, .sin_port = htons(place.qpn)};
            std::memcpy(&storage_.v4.sin_addr, &place.gid[ipv4_offset], sizeof(in_addr));
        } else {
            storage_.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(place.qpn), .sin6_scope_id = scope};
            std::memcpy(&storage_.v6.sin6_addr, place.gid.data(), sizeof(in6_addr));
        }
    }

    // Nothing unless `address` is a sockaddr_in or a sockaddr_in6 within `size` bytes.
    static std::optional<SocketAddress> copy_of(const void* address, std::size_t size = capacity) {
        SocketAddress copy;
        if (!address || size < sizeof(sockaddr_in)) return std::nullopt;
        std::memcpy(&copy.storage_, address, sizeof(sa_family_t));
        if ((copy.family() != AF_INET && copy.family() != AF_INET6) || size < copy.size())
            return std::nullopt;
        std::memcpy(&copy.storage_, address, copy.size());
        return copy;
    }

    Place place() const {
        Place place{.qpn = ntohs(storage_.v4.sin_port)};
        if (family() == AF_INET) {
            place.gid = ipv4_any;
            std::memcpy(&place.gid[ipv4_offset], &storage_.v4.sin_addr, sizeof(in_addr));
        } else {
            std::memcpy(place.gid.data(), &storage_.v6.sin6_addr, sizeof(in6_addr));
        }
        return place;
    }

    static constexpr socklen_t capacity = sizeof(sockaddr_in6);
    int family() const { return storage_.v4.sin_family; }
    socklen_t size() const { return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6); }
    sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage_); }
    const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }

private:
    static constexpr std::size_t ipv4_offset = 12;

    union {
        sockaddr_in6 v6;
        sockaddr_in v4;
    } storage_{};
};

}  // namespace srd
