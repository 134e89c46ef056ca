// One side's part in a test. The timing, the checking and the pacing are in measure.cpp.
#pragma once

#include <vector>

#include "control_socket.hpp"
#include "heartbeat.hpp"
#include "job.hpp"
#include "payload.hpp"

namespace bench {

// What a worker process is given.
struct Role {
    Job job;
    Side side;
    ControlSocket& partner;
    Heartbeat& heartbeat;

    bool leads() const { return side == Side::leader; }
};

// One clock reading per round trip, when percentiles are wanted. Loops take it just after sending,
// so that the clock is read while the message is in flight and adds little to the trip.
struct Laps {
    bool wanted = false;
    std::vector<Clock::time_point> marks;

    void mark() {
        if (wanted) marks.push_back(Clock::now());
    }
};

class Workload {
public:
    explicit Workload(const Role& role) : role_(role), payload_(role.side, role.job) {}
    Workload(const Workload&) = delete;
    Workload& operator=(const Workload&) = delete;
    virtual ~Workload() = default;

    virtual void prepare(const Batch& batch) { payload_.prepare(batch); }
    // An iteration is a round trip, or a window of operations.
    virtual void lead(std::uint64_t iterations, Laps& laps) = 0;
    virtual void follow(std::uint64_t iterations) = 0;
    virtual bool arrived_intact() const { return payload_.arrived_intact(); }

    // Called between batches, when the partner may still need our acknowledgements.
    virtual void progress() {}
    virtual std::string provider() const { return {}; }

protected:
    Role role_;
    Payload payload_;
};

}  // namespace bench
