// A choice of interfaces or devices, as FI_SRD_IFACE spells it: "ib,10.1.0.0/16", "=eth0", "^docker,virbr".
#pragma once

#include "device/interfaces.hpp"

namespace srd {

struct Selection {
    std::vector<std::size_t> chosen;     // indices, in the order of the items that chose them
    std::vector<std::string> unmatched;  // items that would choose, and name nothing
};

// An item is an address, a subnet, or a name. One that is no whole name is a prefix, unless it starts with =.
// A ^ has its item and all that follow left out, and with none before it all the rest is chosen.
Selection select(std::string_view selector, std::span<const Interface> choices);

// "eth0 (10.0.0.1), lo (127.0.0.1)"
std::string to_string(std::span<const Interface> choices);

}  // namespace srd
