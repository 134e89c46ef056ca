// What tells a queue pair from all others: EFA's GID, queue-pair number and qkey.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <iosfwd>
#include <string>

#include "base/bytes.hpp"

namespace srd {

// Over UDP this is an IPv6 address, or an IPv4 address mapped into one.
using Gid = std::array<std::uint8_t, 16>;

enum class Transport : std::uint8_t { udp = 1, efa = 2 };

// Where a queue pair is. A later one may take the same place.
struct Place {
    Gid gid{};
    std::uint16_t qpn = 0;  // over UDP, the port
    Transport transport = Transport::udp;

    auto operator<=>(const Place&) const = default;

    struct Hash {
        std::size_t operator()(const Place& place) const;
    };
};

// Also the bytes that start a greeting.
struct Address {
    static constexpr std::uint8_t current_version = 1;
    // In an address that came from a host name and port: whichever queue pair is there.
    static constexpr std::uint32_t any_qkey = 0;

    std::uint8_t version = current_version;
    Transport transport = Transport::udp;
    std::uint16_t qpn = 0;
    std::uint32_t qkey = any_qkey;
    Gid gid{};
    // Differs between hosts where the GID does not tell which host it is on; otherwise 0.
    std::uint64_t host = 0;

    bool operator==(const Address&) const = default;

    Place place() const { return {gid, qpn, transport}; }
    bool well_formed() const {
        return version == current_version &&
               (transport == Transport::efa || (transport == Transport::udp && host == 0));
    }
    // Whether it can be a peer's address, rather than a hint such as "any port".
    bool complete() const;
    bool same_endpoint(const Address& other) const {
        return place() == other.place() && (qkey == other.qkey || qkey == any_qkey || other.qkey == any_qkey);
    }
};
static_assert(sizeof(Address) == 32 && WireFormat<Address>);

// An address that stands for whichever endpoint is at the place.
inline Address address_at(const Place& place) {
    return {.transport = place.transport, .qpn = place.qpn, .gid = place.gid};
}

bool is_ipv4(const Gid& gid);
bool is_unspecified(const Gid& gid);  // 0.0.0.0 or ::
bool is_loopback(const Gid& gid);     // 127.0.0.0/8 or ::1
bool is_multicast(const Gid& gid);
bool is_link_local(const Gid& gid);  // of IPv6, which means nothing without its interface
bool share_prefix(const Gid& left, const Gid& right, std::size_t bits);
std::string to_string(const Gid& gid);

// "10.0.0.1:4000" or "[fe80::1]:4000". It leaves out the qkey, which is a secret.
std::string to_string(const Place& place);
// The same without an allocation, for reporting what went wrong.
using PlaceText = std::array<char, 56>;
PlaceText text_of(const Gid& gid);
PlaceText text_of(const Place& place);
std::ostream& operator<<(std::ostream& stream, const Place& place);

}  // namespace srd
