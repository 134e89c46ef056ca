// What a program knows a peer by: one address, or those of a scalable endpoint's contexts.
#pragma once

#include "device/address.hpp"

namespace srd::rdm {

// Each context has a queue pair of its own, and they differ in nothing but its number.
struct Name {
    static constexpr std::size_t max_contexts = 16;

    Name(const Address& first = {}) : first(first) {}  // NOLINT(*-explicit-*): most names are no more

    Address context(std::size_t index) const {
        Address address = first;
        if (index > 0) address.qpn = further[index - 1];
        return address;
    }
    void add_context(std::uint16_t qpn) { further[contexts++ - 1] = qpn; }
    bool complete() const {
        return first.complete() && contexts >= 1 && contexts <= max_contexts && receivers <= contexts;
    }

    Address first;
    std::uint8_t contexts = 1;
    std::uint8_t receivers = 1;  // the others only transmit
    std::array<std::uint16_t, max_contexts - 1> further{};
};
static_assert(sizeof(Name) == 64);  // FI_NAME_MAX

}  // namespace srd::rdm
