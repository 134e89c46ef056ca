// The protocol's packets, the same on every device, and the one codec for them. Any change needs a new
// `version`.
//
// These are numbered, and handled in that order. The first five are requests, and take credit:
//   message   Header  tag  data  [length  id  [Window]]  payload
//   write     Header  [data]  RemoteRange...  [initiator  Window]  payload
//   read      Header  RemoteRange...  [initiator  Window]
//   atomic    Header  [data]  RemoteRange...  operands  [compare values]
//   segment   Header  more of the last request's payload
//   answer    Header  Answer  [fetched bytes]
//   throttle  Header
//   farewell  Header              I am closing, and can wait no longer: take what you have held back
//   credit    Header              you may send Credit::step more, which widens your window if `detail` is 1
// The rest are handled as they come. All but these name a message or a transfer by its id:
//   ping, pong
//   notice    Header  data        between connected endpoints only; `detail` is a Notice
#pragma once

#include <cstdint>

#include "base/inline_vector.hpp"
#include "base/pool.hpp"
#include "device/queue_pair.hpp"
#include "memory/regions.hpp"
#include "rdm/atomics.hpp"

namespace srd::rdm::wire {

inline constexpr std::uint8_t version = 2;

// Longer payloads go by rendezvous: on most links, and on those with slow round trips.
inline constexpr std::size_t usual_eager_size = 64 * KiB, max_eager_size = 256 * KiB;
// A write up to this size is one packet, and its bytes land in ascending order.
inline constexpr std::size_t max_ordered_write_size = 1024;
inline constexpr std::size_t max_ranges = 4;
// Of each of an atomic's arrays.
inline constexpr std::size_t max_atomic_size = 512;
// What an answer carries. A longer read is a transfer.
inline constexpr std::size_t max_short_read_size = max_atomic_size;

// Thrown for a packet that no correct peer sends. It ends the session.
struct Violation {
    const char* what;
};

// Thrown for a packet that must wait, mostly for memory, before it has changed anything. It will come again.
struct NotNow {};

// Runs the allocations that a packet needs.
decltype(auto) or_come_again(auto allocate) try { return allocate(); } catch (const std::bad_alloc&) {
    throw NotNow{};
}

inline void require(bool condition, const char* otherwise) {
    if (!condition) [[unlikely]]
        throw Violation{otherwise};
}

template <WireFormat T>
T expect(Bytes& packet) {
    require(packet.size() >= sizeof(T), "a packet is cut short");
    return *take<T>(packet);  // NOLINT(bugprone-unchecked-optional-access)
}

enum class Kind : std::uint8_t {
    message,
    write,
    read,
    atomic,
    segment,
    answer,
    throttle,
    farewell,
    credit,
    receipt,
    offer,
    pull,
    data,
    written,
    done,
    ping,
    pong,
    notice
};

enum class Notice : std::uint16_t {
    request,   // to a passive endpoint
    rejected,  // from it
    taken,     // from it: another endpoint is to answer
    accepted,  // from that one
    ready,     // to that one, and back
};
inline constexpr std::size_t max_notice_size = 256;

constexpr bool takes_credit(Kind kind) { return kind <= Kind::segment; }
constexpr bool is_numbered(Kind kind) { return kind <= Kind::credit; }

// Header::flags
inline constexpr std::uint8_t tagged = 1;
inline constexpr std::uint8_t has_data = 2;           // remote CQ data
inline constexpr std::uint8_t extended = 4;           // without it, the packet is the whole message
inline constexpr std::uint8_t rendezvous = 8;         // a transfer moves the payload
inline constexpr std::uint8_t receipt_on_match = 16;  // rather than once the message is held
inline constexpr std::uint8_t fetching = 32;          // an atomic that wants the old values
inline constexpr std::uint8_t belated = 64;           // after a farewell: the payload of an announced message
inline constexpr std::uint8_t no_memory = 128;        // a pong from one that is refusing our packets

struct Header {
    Kind kind;
    std::uint8_t flags = 0;
    std::uint16_t detail = 0;  // a Status, a Throttle, or an Access's count of ranges and its atomic
    std::uint32_t number = 0;
};

// What goes before a payload has a size() and can write() itself.

struct Message {
    std::uint8_t flags = 0;
    std::uint32_t number = 0;
    std::uint64_t tag = 0;
    std::uint64_t data = 0;
    std::uint64_t length = 0;
    PoolId id = PoolId::none;  // its transfer for a rendezvous, or else what a receipt is to name
    Window window;

    void announce(PoolId source, const Window& exposed) {
        flags |= extended | rendezvous;
        id = source;
        window = exposed;
    }
    std::size_t size() const {
        return sizeof(Header) + sizeof tag + sizeof data +
               (flags & extended ? sizeof length + sizeof id : 0) + (flags & rendezvous ? sizeof window : 0);
    }
    [[gnu::always_inline]] void write(MutableBytes& packet) const {
        put(packet, Header{Kind::message, flags, 0, number});
        put(packet, tag);
        put(packet, data);
        if (!(flags & extended)) return;
        put(packet, length);
        put(packet, id);
        if (flags & rendezvous) put(packet, window);
    }
    // Nothing unless the packet is a message and has all of it. It takes the peer's word for an unused tag or
    // data.
    [[gnu::always_inline]] static std::optional<Message> read_whole(Bytes packet) {
        if (packet.size() < Message{}.size()) [[unlikely]]
            return std::nullopt;
        const auto next = [&]<class T>(T value) {
            std::memcpy(&value, packet.data(), sizeof value);
            packet = packet.subspan(sizeof value);
            return value;
        };
        const auto kind_and_flags = static_cast<std::uint16_t>(next(std::uint32_t{}));
        static_assert(Kind::message == Kind{} && offsetof(Header, flags) == 1);
        if (kind_and_flags & ~((tagged | has_data) << 8)) [[unlikely]]
            return std::nullopt;
        return Message{static_cast<std::uint8_t>(kind_and_flags >> 8), next(std::uint32_t{}),
                       next(std::uint64_t{}), next(std::uint64_t{}), packet.size()};
    }
    // Leaves the payload in `body`.
    [[gnu::always_inline]] static Message read(const Header& header, Bytes& body) {
        const auto [tag, data] = expect<std::array<std::uint64_t, 2>>(body);
        Message message{header.flags, header.number, header.flags & tagged ? tag : 0, data, body.size()};
        if (!(header.flags & (extended | rendezvous))) [[likely]]
            return message;
        message.length = expect<std::uint64_t>(body);
        message.id = expect<PoolId>(body);
        if (header.flags & rendezvous) {
            message.window = expect<Window>(body);
            require(body.empty() && message.id != PoolId::none, "an announcement is malformed");
        } else {
            require(body.size() <= message.length && message.length <= max_eager_size,
                    "a message has a wrong length");
        }
        return message;
    }
};

using Ranges = InlineVector<RemoteRange, max_ranges>;

// A write, a read or an atomic.
struct Access {
    Access(Kind kind, std::uint8_t flags, std::uint32_t number) : kind(kind), flags(flags), number(number) {}

    Kind kind;
    std::uint8_t flags;
    std::uint32_t number;
    Atomic atomic;
    std::uint64_t data = 0;
    std::uint64_t length = 0;  // of all the ranges
    PoolId initiator = PoolId::none;
    Window window;
    Ranges ranges;

    static constexpr std::uint16_t detail(std::size_t ranges, Atomic atomic = {}) {
        return static_cast<std::uint16_t>(ranges | atomic.datatype << 4 | atomic.op << 10);
    }
    static Atomic atomic_of(const Header& header) {
        return {header.detail >> 4 & 63U, header.detail >> 10 & 63U};
    }
    void announce(PoolId transfer, const Window& exposed) {
        flags |= rendezvous;
        initiator = transfer;
        window = exposed;
    }
    std::size_t size() const {
        return sizeof(Header) + (flags & has_data ? sizeof data : 0) + ranges.size() * sizeof(RemoteRange) +
               (flags & rendezvous ? sizeof initiator + sizeof window : 0);
    }
    [[gnu::always_inline]] void write(MutableBytes& packet) const {
        put(packet, Header{kind, flags, detail(ranges.size(), atomic), number});
        if (flags & has_data) put(packet, data);
        for (std::size_t index = 0; index < ranges.size(); ++index) {
            put(packet, std::uint64_t{ranges[index].address});
            put(packet, std::uint64_t{ranges[index].length});
            put(packet, std::uint64_t{ranges[index].key});
        }
        if (!(flags & rendezvous)) return;
        put(packet, initiator);
        put(packet, window);
    }
    [[gnu::always_inline]] static Access read(const Header& header, Bytes& body) {
        Access access(header.kind, header.flags, header.number);
        access.atomic = atomic_of(header);
        if (header.flags & has_data) access.data = expect<std::uint64_t>(body);
        const unsigned count = header.detail & 15U;
        require(count <= max_ranges, "a request has too many ranges");
        for (unsigned index = 0; index < count; ++index) {
            const auto range = expect<RemoteRange>(body);
            require(!__builtin_add_overflow(access.length, range.length, &access.length),
                    "a request's length wraps");
            access.ranges.push_back(range);
        }
        if (!(header.flags & rendezvous)) return access;
        access.initiator = expect<PoolId>(body);
        access.window = expect<Window>(body);
        require(body.empty() && access.initiator != PoolId::none && header.kind != Kind::atomic,
                "an announcement is malformed");
        return access;
    }
};
static_assert(sizeof(Header) + sizeof(Access::data) + max_ranges * sizeof(RemoteRange) +
                  std::max(2 * max_atomic_size, max_ordered_write_size) <=
              guaranteed_packet_size);

struct Segment {
    std::uint32_t number;

    static constexpr std::size_t size() { return sizeof(Header); }
    void write(MutableBytes& packet) const { put(packet, Header{.kind = Kind::segment, .number = number}); }
};

// Pushed bytes follow.
struct Data {
    PoolId sink;
    std::uint64_t offset;

    static constexpr std::size_t size() { return sizeof(Header) + sizeof(Data); }
    void write(MutableBytes& packet) const {
        put(packet, Header{Kind::data});
        put(packet, *this);
    }
};

// A reply is a header and one of these, if anything. The first three have a status.

// This access has ended, and all earlier ones that had no answer and are no transfers have succeeded.
struct Answer {
    static constexpr Kind kind = Kind::answer;
    std::uint32_t request;
};

// The message has been delivered, or matched.
struct Receipt {
    static constexpr Kind kind = Kind::receipt;
    PoolId message;
};

// Your side of the transfer is to end.
struct Done {
    static constexpr Kind kind = Kind::done;
    PoolId transfer;
};

// The data of a read can be fetched.
struct Offer {
    static constexpr Kind kind = Kind::offer;
    PoolId sink;
    PoolId source;
    Window window;
};

// Push me these bytes.
struct Pull {
    static constexpr Kind kind = Kind::pull;
    PoolId source;
    PoolId sink;
    std::uint64_t begin;
    std::uint64_t end;
    Window window;  // of those bytes, if the source may write them itself
};

// I have put bytes in your window.
struct Written {
    static constexpr Kind kind = Kind::written;
    PoolId sink;
    std::uint64_t length;
};

// What a receiver that is short of memory asks of a sender.
enum class Throttle : std::uint16_t { none, keep_payloads, pause_messages };

// Our own buffer's failure is the peer's remote one.
constexpr Status for_peer(Status status) {
    return status == Status::local_access ? Status::remote_access : status;
}

}  // namespace srd::rdm::wire
