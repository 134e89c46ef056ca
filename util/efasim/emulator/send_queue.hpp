// A queue pair's send ring: it turns descriptors into requests, and their outcomes into completions.
#pragma once

#include "counter.hpp"
#include "faults.hpp"
#include "qp_shape.hpp"
#include "report.hpp"
#include "wire/initiator.hpp"

namespace efasim {

class SendQueue {
public:
    SendQueue(int file, const QpShape& shape, const AttachedCounters& counters);

    const MappedRing& ring() const { return ring_; }
    bool has_entries() { return doorbell_.waiting() > 0; }
    // If so it drops the entries, since the ring holds nothing that could be trusted enough to complete.
    bool is_overrun();
    // Whether a request has failed since this was last asked.
    bool take_failure() { return std::exchange(failed_, false); }

    void fetch(Initiator& initiator, unsigned rnr_retry);
    void flush_entry();
    void complete(const WorkRequest& request, Status status);
    void reset();

private:
    // Says whether the descriptor is well formed.
    bool take(SendDescriptor& descriptor, WorkRequest& request);
    Status decode(const SendDescriptor& descriptor, WorkRequest& request) const;
    Status decode_payload(const SendDescriptor& descriptor, WorkRequest& request) const;
    bool take_snapshot(const WorkRequest& request, std::vector<std::byte>& snapshot) const;
    void check(const WorkRequest& request, Status status);
    void count(const WorkRequest& request, Status status) const;
    void stage(const WorkRequest& request, Status status);
    std::string name_of(const WorkRequest& request) const;

    const QpShape& shape_;
    const AttachedCounters& counters_;
    MappedRing ring_;
    Doorbell doorbell_;
    Faults faults_;
    std::uint32_t outstanding_ = 0;
    bool failed_ = false;
    std::vector<std::byte> second_snapshot_;
};

}  // namespace efasim
