// A queue pair's receive ring, and the completions of what peers send or write.
#pragma once

#include "qp_shape.hpp"
#include "wire/packet.hpp"

namespace efasim {

class ReceiveQueue {
public:
    ReceiveQueue(int file, const QpShape& shape);

    const MappedRing& ring() const { return ring_; }
    bool has_receive();
    // If so it drops the entries, since the ring holds nothing that could be trusted enough to complete.
    bool is_overrun();

    // For a send, or a write with immediate. It gives the sender's status.
    Status deliver(const Packet& packet, Bytes message);
    void flush_entry();
    void reset() { doorbell_.reset(); }

private:
    // A posted receive, whose buffers have yet to be checked.
    struct Receive {
        std::uint16_t program_id = 0;
        bool well_formed = false;
        std::array<Buffer, limits::receive_buffers> buffers{};
    };

    Receive take();
    Status scatter(const Receive& receive, const Packet& packet, Bytes message) const;

    const QpShape& shape_;
    MappedRing ring_;
    Doorbell doorbell_;
};

}  // namespace efasim
