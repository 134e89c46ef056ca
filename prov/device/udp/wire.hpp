// The datagrams of SRD over UDP. Any change here needs a new wire_version.
//
//   hello, welcome   UdpHeader  Greeting  Terms  Proof  Listing...
//   challenge        UdpHeader  Challenge
//   data             UdpHeader  { FrameLength  packet }...  [ zero padding ]
//   piece            UdpHeader  Piece  part of what follows the header of a data datagram
//   ack              UdpHeader  [ bitmap: bit i says that datagram ack + 1 + i has arrived ]
//   size_probe       UdpHeader  zero padding
//   echo             UdpHeader, with the size of a size probe in `sequence`
//   rail_probe       UdpHeader, with the rail in `sequence`;  Challenge
//   rail_echo        the same
//   close            UdpHeader, with a Status in `sequence`
//   reset            the same, and the protocol's version in `ack`
//
// A hello has the number of its attempt in `sequence`, and so have the challenge and the welcome that answer
// it.
#pragma once

#include <cstdint>

#include "device/greeting.hpp"
#include "device/interfaces.hpp"
#include "device/udp/network.hpp"

namespace srd::udp {

inline constexpr std::uint8_t wire_version = 2;

// Each side draws one at random for each link.
enum class ConnectionId : std::uint32_t { none = 0 };

// Counts a link's data datagrams. The wire carries the low 32 bits, which wrap early so that every test does.
using Sequence = std::uint64_t;
inline constexpr Sequence first_sequence = (1ULL << 32) - 256;

// The sequence number nearest to `near` that has these low bits.
constexpr Sequence expand(std::uint32_t low_bits, Sequence near) {
    return near + static_cast<std::int32_t>(low_bits - static_cast<std::uint32_t>(near));
}

// No datagram is sent further than this beyond the first unacknowledged one.
inline constexpr std::size_t max_span = 8192;

enum class UdpKind : std::uint8_t {
    reset,
    hello,
    challenge,
    welcome,
    data,
    piece,
    ack,
    size_probe,
    echo,
    close,
    rail_probe,
    rail_echo,
};

// Every version keeps this layout and the numbers of `reset` and `hello`, so that a mismatch can be reported.
struct UdpHeader {
    static constexpr std::uint8_t ack_now = 1;
    static constexpr std::uint8_t resent = 2;
    static constexpr std::uint8_t saw_resend = 4;  // as the latest data, or since the last ack
    static constexpr std::uint8_t no_memory = 8;   // to take a datagram or to send one, since the last ack

    std::uint8_t version = wire_version;
    UdpKind kind = UdpKind::reset;
    std::uint8_t flags : 4 = 0;
    PathIndex path : 4 = 0;  // an answer takes the same one
    std::uint8_t marks = 0;  // counts the data datagrams that have arrived with a congestion mark
    ConnectionId to = ConnectionId::none;
    ConnectionId from = ConnectionId::none;
    std::uint32_t sequence = 0;
    std::uint32_t ack = 0;  // everything before this has arrived

    void set_path(PathIndex index) { path = index & (max_paths - 1); }
    void add(std::uint8_t flag) { flags = (flags | flag) & 15; }
};
static_assert(sizeof(UdpHeader) == 20 && WireFormat<UdpHeader>);

// A number that only someone who receives at a given place can have learnt.
enum class Challenge : std::uint64_t { none = 0 };

// What a greeting says of a link. Its proof is bound to the sender's connection id and listings.
struct Terms {
    std::uint32_t datagram_size = 0;   // the largest that the sender's route takes
    std::uint32_t receive_window = 0;  // bytes that the sender's socket can hold
    Challenge asks = Challenge::none;
    Challenge answers = Challenge::none;
};
static_assert(sizeof(SignedGreeting<Terms>) == 80);

// One address of an endpoint that has several.
struct Listing {
    Gid gid;
    std::uint32_t megabits;  // 0 if its interface does not say
    std::uint16_t datagram_size;
    std::uint8_t interface;  // the same for the addresses of one
    InterfaceKind kind;
};
inline constexpr std::size_t max_listings = 16;

inline Name name_of(const Address& address, std::span<const Listing> listings) {
    Name name(address);
    for (const Listing& listing : listings) {
        if (listing.gid != address.gid) name.add_address(listing.gid);
    }
    return name;
}

// The body of a hello or a welcome.
struct UdpGreeting : SignedGreeting<Terms> {
    using Binding = std::array<std::byte, sizeof(ConnectionId) + max_listings * sizeof(Listing)>;

    static std::optional<UdpGreeting> parse(const UdpHeader& header, Bytes body) {
        const auto front =
            SignedGreeting::parse(body.first(std::min(body.size(), sizeof(SignedGreeting))), Transport::udp);
        if (!front || header.from == ConnectionId::none) return std::nullopt;
        UdpGreeting greeting{*front};
        for (body = body.subspan(sizeof *front); !body.empty();) {
            const auto listing = take<Listing>(body);
            if (!listing || listing->kind > InterfaceKind::loopback || is_unspecified(listing->gid) ||
                is_multicast(listing->gid) || greeting.listings.size() == max_listings)
                return std::nullopt;
            greeting.listings.push_back(*listing);
        }
        return greeting;
    }
    static Bytes bind(Binding& room, ConnectionId sender, std::span<const Listing> listings) {
        MutableBytes rest = room;
        put(rest, sender);
        put_bytes(rest, std::as_bytes(listings));
        return {room.data(), rest.data()};
    }
    Status verify(const Greeter& greeter, GreetingKind kind, ConnectionId sender) const {
        Binding room;
        return greeter.verify(kind, *this, bind(room, sender, listings));
    }

    InlineVector<Listing, max_listings> listings;
};

using FrameLength = std::uint16_t;

inline constexpr std::size_t packet_overhead = sizeof(UdpHeader) + sizeof(FrameLength);
inline constexpr std::size_t min_datagram_size = guaranteed_packet_size + packet_overhead;
// A jumbo frame's worth. Segmentation offload makes larger ones pointless.
inline constexpr std::size_t max_datagram_size = 8952;

struct Piece {
    std::uint16_t whole_size;
    std::uint16_t index;
};
inline constexpr std::size_t piece_size = min_datagram_size - sizeof(UdpHeader) - sizeof(Piece);

// What one segmented send may hold.
inline constexpr std::size_t max_batch_bytes = 65'000;
inline constexpr std::size_t max_batch_datagrams = 64;

}  // namespace srd::udp
