// Faults as the user writes them. A mistake throws std::invalid_argument, which says what would be right.
#pragma once

#include <string_view>

#include "host/fault.hpp"

namespace efasim {

// WHAT[,at=N][,rate=P][,op=KIND][,host=H][,peer=H][,for=TIME]
Fault parse_fault(std::string_view text, unsigned hosts);
// S@N[:rdma]
Fault parse_forced_status(std::string_view text);

}  // namespace efasim
