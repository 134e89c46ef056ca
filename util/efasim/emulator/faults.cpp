#include "faults.hpp"

#include <random>

namespace efasim {
namespace {

bool concerns(const Fault& fault, Opcode operation, std::optional<DeviceId> peer) {
    const Config& config = Config::current();
    return (fault.operations >> static_cast<unsigned>(operation) & 1) &&
           fault.host.value_or(config.host) == config.host &&
           (!fault.peer || (peer && config.host_of(*peer) == fault.peer));
}

// It depends on nothing but the seed, the host and the request's number, so that a run can be repeated.
bool is_drawn(const Fault& fault, std::size_t index, std::uint64_t request) {
    const Config& config = Config::current();
    std::seed_seq seeds{config.seed, config.seed >> 32, std::uint64_t{config.host}, std::uint64_t{index},
                        request};
    std::minstd_rand random(seeds);
    return std::bernoulli_distribution(fault.rate)(random);
}

}  // namespace

std::optional<srd::Status> Faults::strike(Opcode operation, std::optional<DeviceId> peer) {
    const std::span<const Fault> faults = Config::current().faults();
    std::optional<srd::Status> status;
    for (std::size_t index = 0; index < faults.size(); ++index) {
        const Fault& fault = faults[index];
        if (!concerns(fault, operation, peer)) continue;
        const std::uint64_t request = ++(fault.per_queue_pair ? of_queue_pair_ : of_process_)[index];
        const bool due =
            fault.rate > 0 ? request >= fault.at && is_drawn(fault, index, request) : request == fault.at;
        if (!due || (status && fault.kind == Fault::Kind::status)) continue;

        ++Ledger::current()->strikes_of(index);
        Ledger::DeviceState& state = opening_.state();
        switch (fault.kind) {
        case Fault::Kind::status: status = srd::Status{fault.status}; break;
        case Fault::Kind::link_down:
            state.down_until = fault.duration ? srd::Clock::now() + *fault.duration : srd::never;
            break;
        case Fault::Kind::removal: state.removed = true; break;
        }
    }
    return status;
}

}  // namespace efasim
