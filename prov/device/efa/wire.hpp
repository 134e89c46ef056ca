// What precedes a packet on an EFA queue pair. Any change here needs a new wire_version.
//
// The device has no connections, so a link is a pair of random ids that a hello and a welcome exchange.
//
//   hello, welcome   EfaHeader  Greeting  EfaParameters  Proof
//   data             EfaHeader  packet
//                    or the packet alone, with the recipient's id in the send's immediate: label.hpp
//   notice           EfaHeader  EfaNotice
//   close            EfaHeader, with a Status; the protocol's version, in 4 bytes
//   datagram         EfaHeader  Greeting  packet      on a UD queue pair, with no link
#pragma once

#include "device/greeting.hpp"

namespace srd::efa {

inline constexpr std::uint8_t wire_version = 2;

enum class LinkId : std::uint32_t { none = 0 };

enum class EfaKind : std::uint8_t { close, hello, welcome, data, datagram, notice };

// Every version keeps this layout and the numbers of the kinds, so that a mismatch can be reported.
struct EfaHeader {
    std::uint8_t version = wire_version;
    EfaKind kind = EfaKind::close;
    std::uint16_t status =
        0;  // of a close. Other kinds have a round, and in the high byte an echo: pledge.hpp
    LinkId to = LinkId::none;
    LinkId from = LinkId::none;
    std::uint32_t sender_qkey = 0;  // which the device does not report
};
static_assert(sizeof(EfaHeader) == 16 && WireFormat<EfaHeader>);

// What a link has to say when it has no packet to say it with.
struct EfaNotice {
    static constexpr std::uint32_t asks = 1;     // for a notice in return
    static constexpr std::uint32_t refuses = 2;  // packets, so send none until a notice says otherwise
    static constexpr std::uint32_t wants_writes = 4, denies_writes = 8;  // unsolicited ones: allowance.hpp

    Gid sender{};  // so that a peer which has forgotten the link can say so
    std::uint32_t flags = 0;
    std::uint32_t writes_ended = 0;  // of the sender's
    std::uint32_t write_limit = 0;   // for the recipient's
};
static_assert(WireFormat<EfaNotice>);

struct EfaParameters {
    static constexpr std::uint16_t reads = 1, writes = 2, serves_regions = 4, takes_immediates = 8,
                                   unsolicited_writes = 16, orders_blocks = 32;

    std::uint32_t packet_size = 0;
    std::uint16_t part_id = 0;
    std::uint16_t pledge_ms = 0;
    std::uint32_t rdma_size = 0;
    std::uint16_t region_qpn = 0;  // where RDMA on the program's regions goes
    std::uint16_t flags = 0;
};

using EfaGreeting = SignedGreeting<EfaParameters>;
static_assert(sizeof(EfaGreeting) == 72 && WireFormat<EfaGreeting>);

// The device vouches for the sender, so a proof that names both queue pairs is of no use to a third. A
// welcome's also covers the id that the hello drew.
struct EfaBinding {
    EfaHeader header;
    Address recipient;
};

}  // namespace srd::efa
