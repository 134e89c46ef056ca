// The errors that a socket has queued, since it has IP_RECVERR or IPV6_RECVERR.
#pragma once

#include "base/descriptor.hpp"
#include "device/trouble.hpp"

namespace srd::udp {

struct IcmpError {
    Place to;
    Bytes quoted;  // the start of the datagram that caused it
    Trouble trouble;
};

std::optional<IcmpError> take_icmp_error(const Descriptor& socket, MutableBytes room_to_quote);

}  // namespace srd::udp
