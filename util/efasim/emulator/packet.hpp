// What emulated devices say to each other over a link.
#pragma once

#include <vector>

#include "abi.hpp"
#include "device/status.hpp"
#include "host/config.hpp"

namespace efasim {

using srd::Status;

// Links keep no order, so every fragment describes its whole request. Its bytes follow this header.
struct Packet {
    enum class Kind : std::uint8_t {
        request,
        read_data,
        verdict,
        probe,  // asks for nothing but the link's acknowledgement
    };
    enum Flags : std::uint16_t { has_immediate = 0x1, datagram = 0x2, unsolicited = 0x4 };

    Kind kind = Kind::request;
    Opcode operation = Opcode::send;
    std::uint16_t flags = 0;
    std::uint32_t id = 0;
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

// An entry of the send queue, from its doorbell to its completion.
struct WorkRequest {
    Packet packet;
    srd::Place destination;
    std::uint16_t program_id = 0;
    std::optional<Buffer> local;     // RDMA touches it a fragment at a time...
    std::vector<std::byte> payload;  // ...while sends and inline writes are copied whole
    unsigned rnr_retry = 0;
    unsigned refusals = 0;
    std::uint32_t bytes_read = 0;
};

}  // namespace efasim
