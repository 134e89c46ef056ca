// What precedes a packet on an EFA queue pair. Any change here needs a new wire_version.
//
// The device has no connections, so a link is a pair of random ids that a hello and a welcome exchange.
//
//   hello, welcome   Header  Greeting  Proof
//   data             Header  packet
//   close            Header, with a Status
//   datagram         Header  Address  packet      on a UD queue pair, with no link
#pragma once

#include "device/address.hpp"

namespace srd::efa {

inline constexpr std::uint8_t wire_version = 1;

enum class LinkId : std::uint32_t { none = 0 };

enum class Kind : std::uint8_t { close, hello, welcome, data, datagram };

// Every version keeps this layout and the number of `close`, so that a mismatch can be reported.
struct Header {
    std::uint8_t version = wire_version;
    Kind kind = Kind::close;
    std::uint16_t status = 0;
    LinkId to = LinkId::none;
    LinkId from = LinkId::none;
    std::uint32_t sender_qkey = 0;  // which the device does not report
};
static_assert(sizeof(Header) == 16 && WireFormat<Header>);

struct Greeting {
    static constexpr std::uint16_t reads = 1, writes = 2, serves_regions = 4, takes_immediates = 8;

    Address sender;
    std::uint32_t packet_size = 0;
    std::uint32_t part_id = 0;
    std::uint32_t rdma_size = 0;
    std::uint16_t region_qpn = 0;  // where RDMA on the program's regions goes
    std::uint16_t flags = 0;
};
static_assert(sizeof(Greeting) == 48 && WireFormat<Greeting>);

}  // namespace srd::efa
