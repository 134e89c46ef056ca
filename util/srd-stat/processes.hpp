// Finds the user's processes that have endpoints, and asks them for snapshots.
#pragma once

#include <sys/types.h>

#include <optional>

#include "base/clock.hpp"
#include "diag/snapshot.hpp"

namespace srd::watch {

struct Process {
    pid_t pid = 0;  // as it knows itself
    std::string command;
    std::optional<std::uint64_t> rank;
    std::vector<rdm::Snapshot> endpoints;
    std::string problem;  // why endpoints are missing, if any are
};

// By rising pid. No `pids` means all. It never waits longer than `patience` for one process.
std::vector<Process> look(const std::vector<pid_t>& pids, Duration patience);

}  // namespace srd::watch
