// The packets of the protocol, the same on every device. Any change here needs new versions of the devices'
// formats, which is how a mismatch is found.
//
// Requests are numbered, and handled in that order:
//   message   Header  Envelope  [Transfer  [Window]]  payload
//   write     Header  PoolId  [data]  RemoteRange...  [Window]  payload
//   read      Header  PoolId  RemoteRange...
//   atomic    Header  PoolId  [data]  RemoteRange...  operands  [compare values]
//   segment   Header  more of the last request's payload
//   throttle  Header
//   credit    Header                  you may send Credit::step more
// The rest name an operation, and are handled as they come:
//   offer     Header  Offer           the data of a read can be fetched
//   pull      Header  Pull            push me these bytes
//   data      Header  Data  payload
//   written   Header  Written         I have put bytes in your window
//   done      Header  PoolId  [fetched values]
//   ping, pong
// Over shared memory, which keeps order, a write or an atomic of one packet and one range may be `express`.
// It has no PoolId, and ends with:
//   answer    Header  count  [fetched values]     of the oldest express requests that had none
#pragma once

#include <cstdint>

#include "base/pool.hpp"
#include "device/queue_pair.hpp"
#include "memory/regions.hpp"

namespace srd::rdm::wire {

inline constexpr std::uint8_t version = 2;

enum class Kind : std::uint8_t {
    message,
    write,
    read,
    atomic,
    segment,
    throttle,
    credit,
    offer,
    pull,
    data,
    written,
    done,
    ping,
    pong,
    answer
};

constexpr bool is_numbered(Kind kind) { return kind <= Kind::credit; }
constexpr bool takes_credit(Kind kind) { return kind <= Kind::segment; }

// Header::flags
inline constexpr std::uint8_t tagged = 1;
inline constexpr std::uint8_t has_data = 2;        // remote CQ data
inline constexpr std::uint8_t has_transfer = 4;    // without it, the packet is the whole message
inline constexpr std::uint8_t rendezvous = 8;      // the payload stays with the sender until it is fetched
inline constexpr std::uint8_t done_on_match = 16;  // rather than once the message is buffered
inline constexpr std::uint8_t fetching = 32;       // an atomic that wants the old values
inline constexpr std::uint8_t express = 64;

struct Header {
    Kind kind;
    std::uint8_t flags = 0;
    std::uint16_t detail = 0;  // an Access, a Throttle or a Status
    std::uint32_t number = 0;
};

struct Envelope {
    std::uint64_t tag;
    std::uint64_t data;
};

struct Transfer {
    PoolId sender;  // none if it wants no `done`
    std::uint64_t length;
};

struct Offer {
    PoolId sink;
    PoolId source;
    Window window;
};

struct Pull {
    PoolId source;
    PoolId sink;
    std::uint64_t begin;
    std::uint64_t end;
    Window window;  // of those bytes, if the source may write them itself
};

struct Written {
    PoolId sink;
    std::uint64_t length;
};

struct Data {
    PoolId sink;
    std::uint64_t offset;
};

// How many ranges follow, and for an atomic its fi_datatype and fi_op.
struct Access {
    unsigned ranges = 0;
    unsigned datatype = 0;
    unsigned op = 0;

    std::uint16_t pack() const { return static_cast<std::uint16_t>(ranges | datatype << 4 | op << 10); }
    static Access unpack(std::uint16_t detail) {
        return {detail & 15U, detail >> 4 & 63U, detail >> 10 & 63U};
    }
};

// What a receiver that is short of memory asks of a sender.
enum class Throttle : std::uint16_t { none, keep_payloads, pause_messages };

// Longer payloads go by rendezvous.
inline constexpr std::size_t max_eager_size = 64 * KiB;
// A write up to this size is one packet, and its bytes land in ascending order.
inline constexpr std::size_t max_ordered_write_size = 1024;
inline constexpr std::size_t max_ranges = 4;
// Of each of an atomic's arrays. An atomic is always one packet.
inline constexpr std::size_t max_atomic_size = 512;
inline constexpr std::size_t max_headers_size = sizeof(Header) + sizeof(PoolId) + sizeof(Envelope::data) +
                                                max_ranges * sizeof(RemoteRange) + sizeof(Window);
static_assert(max_headers_size + 2 * max_atomic_size <= guaranteed_packet_size);

// Thrown for a packet that no correct peer sends. It ends the link.
struct Violation {
    const char* what;
};

template <WireFormat T>
T expect(Bytes& packet) {
    const std::optional<T> value = take<T>(packet);
    if (!value) [[unlikely]]
        throw Violation{"a packet is cut short"};
    return *value;
}

inline void require(bool condition, const char* otherwise) {
    if (!condition) [[unlikely]]
        throw Violation{otherwise};
}

}  // namespace srd::rdm::wire
