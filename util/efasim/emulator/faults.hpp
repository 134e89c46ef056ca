// Strikes a queue pair's requests with the faults that the user has asked for.
#pragma once

#include "abi.hpp"
#include "device/status.hpp"
#include "opening.hpp"

namespace efasim {

class Faults {
public:
    explicit Faults(const Opening& opening) : opening_(opening) {}

    // Gives the status with which the request must end, if any. It may take the link down or remove the
    // device.
    std::optional<srd::Status> strike(Opcode operation, std::optional<DeviceId> peer);
    static void forget_parents_requests() { of_process_ = {}; }

private:
    using Tallies = std::array<std::uint64_t, Config::max_faults>;

    static inline constinit Tallies of_process_{};
    Tallies of_queue_pair_{};
    const Opening& opening_;
};

}  // namespace efasim
