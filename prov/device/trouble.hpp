// What came of trying each of a peer's addresses. A status alone cannot tell a firewall from a dead host.
#pragma once

#include "device/name.hpp"

namespace srd {

enum class Trouble : std::uint8_t {
    none,
    silent,
    no_interface,  // of the address's family
    no_route,
    no_host,  // answers ARP or neighbour discovery
    refused,
    not_listening,  // the same, where a named service may be starting
    another_endpoint,
    own_address,  // both hosts have it
    local_firewall,
    remote_firewall,
    no_buffers,
};

// In the order of Name::addresses().
using Troubles = std::array<Trouble, Name::max_addresses>;

const char* describe(Trouble trouble, const Gid& gid);

// "10.0.0.1:4000; tried 10.0.0.1: no answer; fd00::1: no route", or with no trouble the place alone.
using PeerText = std::array<char, 512>;
PeerText text_of(const Name& peer, const Troubles& troubles);

}  // namespace srd
