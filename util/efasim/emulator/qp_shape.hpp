// What is fixed when a queue pair is created, and what its two queues both need.
#pragma once

#include <infiniband/verbs.h>

#include "completion_queue.hpp"
#include "opening.hpp"
#include "protection_domain.hpp"

namespace efasim {

struct QpShape {
    Opening& opening;
    std::uint16_t qpn;
    bool datagram;     // UD, rather than SRD
    bool unsolicited;  // a write with immediate takes no receive
    std::uint32_t send_entry_size;
    std::uint32_t receive_descriptors;
    ibv_qp_cap capacity;
    std::shared_ptr<EmulatedPd> domain;
    std::shared_ptr<EmulatedCq> send_cq;
    std::shared_ptr<EmulatedCq> receive_cq;
};

inline bool device_has(Opcode operation) {
    return static_cast<unsigned>(operation) <= Config::current().generation;
}

inline std::uint8_t completion_flags(unsigned flags, Opcode operation) {
    return static_cast<std::uint8_t>(flags | (static_cast<unsigned>(operation) & 0x7)
                                                 << CompletionEntry::operation_shift);
}

// A queue's doorbell, which holds a running count of what has been posted.
class Doorbell {
public:
    Doorbell(const MappedRing& ring, Opening& opening) : ring_(ring), opening_(opening) {}

    std::uint16_t taken() const { return taken_; }
    // Doorbells that ring between two looks count as one.
    std::uint16_t waiting() {
        const auto posted = static_cast<std::uint16_t>(ring_.doorbell().load(std::memory_order_acquire));
        if (std::exchange(seen_, posted) != posted) opening_.count(Count::doorbells);
        return static_cast<std::uint16_t>(posted - taken_);
    }
    void take(std::uint16_t count = 1) { taken_ += count; }
    void reset() { ring_.doorbell().store(seen_ = taken_ = 0); }

private:
    const MappedRing& ring_;
    Opening& opening_;
    std::uint16_t seen_ = 0, taken_ = 0;
};

}  // namespace efasim
