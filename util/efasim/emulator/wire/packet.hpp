// What emulated devices say to each other over a link.
#pragma once

#include "base/pool.hpp"
#include "device/status.hpp"
#include "emulator/abi.hpp"
#include "host/config.hpp"

namespace efasim {

using srd::Status;

inline constexpr std::uint8_t wire_version = 1;

// Verdicts that never reach a program: the request has to come again, with its bytes in its packets.
inline constexpr Status loan_spoilt{0xfffe}, loans_refused{0xffff};

// Links keep no order, so every fragment describes its whole request. Its bytes, or a Loan of them, follow.
struct Packet {
    enum class Kind : std::uint8_t {
        request,
        read_data,
        verdict,
        probe,  // asks for nothing but the link's acknowledgement
    };
    enum Flags : std::uint16_t {
        has_immediate = 0x1,
        datagram = 0x2,
        unsolicited = 0x4,
        lent = 0x8,
        tail_first = 0x10,
        counted = 0x20,  // a read that its target has served once already, by loans
    };

    Kind kind = Kind::request;
    Opcode operation = Opcode::send;
    std::uint16_t flags = 0;
    std::uint32_t attempt = 0;
    srd::PoolId id{};
    DeviceId from{};
    DeviceId to{};
    Buffer remote{};           // of a send, only the length
    std::uint32_t offset = 0;  // of this fragment
    std::uint32_t qkey = 0;
    std::uint32_t immediate = 0;
    std::uint16_t source_qpn = 0;
    Status status = Status::ok;

    bool completes_at_target() const { return operation == Opcode::send || (flags & has_immediate); }
};
static_assert(srd::WireFormat<Packet>);

}  // namespace efasim
