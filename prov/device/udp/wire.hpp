// The datagrams of SRD over UDP. Any change here needs a new wire_version.
//
//   hello, welcome   Header  Greeting
//   data             Header  { FrameLength  packet }...  [ zero padding ]
//   ack              Header  [ bitmap: bit i says that datagram ack + 1 + i has arrived ]
//   close, reset     Header, with a Status in `sequence`
#pragma once

#include <cstdint>

#include "device/address.hpp"
#include "device/queue_pair.hpp"

namespace srd::udp {

inline constexpr std::uint8_t wire_version = 1;

// Each side draws one at random for each link.
enum class ConnectionId : std::uint32_t { none = 0 };

// Counts a link's data datagrams. The wire carries the low 32 bits.
using Sequence = std::uint64_t;

// The sequence number nearest to `near` that has these low bits.
constexpr Sequence expand(std::uint32_t low_bits, Sequence near) {
    return near + static_cast<std::int32_t>(low_bits - static_cast<std::uint32_t>(near));
}

// No datagram is sent further than this beyond the first unacknowledged one.
inline constexpr std::size_t max_span = 4096;

enum class Kind : std::uint8_t { reset, hello, welcome, data, ack, close };

// Every version keeps this layout and the number of `reset`, so that a mismatch can be reported.
struct Header {
    static constexpr std::uint16_t ack_now = 1;

    std::uint8_t version = wire_version;
    Kind kind = Kind::reset;
    std::uint16_t flags = 0;
    ConnectionId to = ConnectionId::none;
    ConnectionId from = ConnectionId::none;
    std::uint32_t sequence = 0;
    std::uint32_t ack = 0;  // everything before this has arrived
};
static_assert(sizeof(Header) == 20 && WireFormat<Header>);

struct Greeting {
    Address sender;
    std::uint32_t recipient_qkey = 0;
    std::uint32_t datagram_size = 0;   // the largest that the sender's route takes
    std::uint32_t receive_window = 0;  // bytes that the sender's socket can hold
    std::uint32_t reserved = 0;
};
static_assert(sizeof(Greeting) == 48 && WireFormat<Greeting>);

using FrameLength = std::uint16_t;

inline constexpr std::size_t packet_overhead = sizeof(Header) + sizeof(FrameLength);
inline constexpr std::size_t min_datagram_size = guaranteed_packet_size + packet_overhead;
// A jumbo frame's worth. Segmentation offload makes larger ones pointless.
inline constexpr std::size_t max_datagram_size = 8952;

// What one segmented send may hold.
inline constexpr std::size_t max_batch_bytes = 65'000;
inline constexpr std::size_t max_batch_datagrams = 64;

}  // namespace srd::udp
