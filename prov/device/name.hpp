// What a program knows a peer by, and the bytes that fi_getname gives for it.
#pragma once

#include <optional>

#include "base/inline_vector.hpp"
#include "device/address.hpp"

namespace srd {

// The IP addresses at which an endpoint listens besides that of its Address, best first. They are packed,
// since a large job holds many.
class Alternates {
public:
    static constexpr std::size_t capacity = 6;

    // False if there is no room.
    bool add(const Gid& gid);
    bool empty() const { return count_ == 0; }
    // Safe whatever bytes it was made from.
    InlineVector<Gid, capacity> list() const;

private:
    std::uint8_t count_ = 0;
    std::uint8_t ipv6_ = 0;  // a bit for each
    std::array<std::uint8_t, 46> bytes_{};
};

struct Name {
    static constexpr std::size_t max_addresses = 1 + Alternates::capacity, max_contexts = 16;
    // NCCL's plugin takes no more than the first, and the second is FI_NAME_MAX.
    static constexpr std::size_t usual_size = 56, scalable_size = 64;
    static constexpr std::uint8_t version = 2;

    struct Encoded {
        std::array<std::byte, scalable_size> storage{};
        std::size_t size = 0;
    };

    // NOLINTNEXTLINE(*-explicit-*): many names are no more
    Name(const Address& first = {}, const Alternates& alternates = {})
        : first(first), alternates(alternates) {}

    // Adds an alternate, if the name's bytes have room for it.
    void add_address(const Gid& gid);
    InlineVector<Gid, max_addresses> addresses() const;

    // Each context of a scalable endpoint has a queue pair of its own, and they differ only in its number.
    Address context(std::size_t index) const {
        Address address = first;
        if (index > 0) address.qpn = further[index - 1];
        return address;
    }
    void add_context(std::uint16_t qpn) { further[contexts++ - 1] = qpn; }
    bool complete() const;

    // Many contexts leave room for fewer alternates.
    Encoded encode() const;
    // Of the name that starts with this byte, also if it is of version 1.
    static std::size_t size_for(std::byte start);
    // Nothing if it is malformed, cut short, or of another version.
    static std::optional<Name> decode(Bytes bytes);

    Address first;
    Alternates alternates;
    std::uint8_t contexts = 1;
    std::uint8_t receivers = 1;  // the others only transmit
    std::array<std::uint16_t, max_contexts - 1> further{};
};

}  // namespace srd
