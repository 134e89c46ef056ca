// An entry of the send queue from its doorbell to its completion, and what a wire asks of its queue pair.
#pragma once

#include <vector>

#include "emulator/protection_domain.hpp"
#include "packet.hpp"

namespace efasim {

struct WorkRequest {
    Packet packet;
    std::uint16_t destination_qpn = 0;
    std::uint16_t program_id = 0;
    unsigned rnr_retry = 0;
    unsigned refusals = 0;

    std::array<Buffer, limits::send_buffers> buffers{};  // empty if unused, as for an inline request
    // What the buffers held at the doorbell: all of it, or of a long write only its two ends.
    std::vector<std::byte> snapshot;

    bool is_datagram() const { return packet.flags & Packet::datagram; }
    bool is_long() const { return packet.remote.length > limits::message_size; }
};

class WireOwner {
public:
    virtual const EmulatedPd& domain() const = 0;
    // Asked for each fragment, before it touches memory.
    virtual Status admit(const Packet& packet) = 0;
    // Not if its program would learn of the read before the reader has the bytes.
    virtual bool lends_to_readers() const = 0;
    // The last fragment of a peer's request has been admitted. Only a send has a message.
    virtual Status deliver(const Packet& packet, Bytes message) = 0;
    virtual void complete(const WorkRequest& request, Status status) = 0;

protected:
    ~WireOwner() = default;
};

}  // namespace efasim
