// Checks the ways between two hosts: each with plain datagrams first, since srd works around some faults and
// hides them, and then all together with a message between real endpoints.
#pragma once

#include <functional>

#include "prober.hpp"

namespace srd::info {

struct PathOptions {
    static constexpr std::uint16_t usual_port = 47593;

    std::vector<std::string> hosts;     // of one server. It may give none, for the addresses that jobs use
    std::optional<std::uint16_t> port;  // by default the first of FI_SRD_PORTS, or else the usual one
    Duration timeout;
};

struct PathReport {
    std::vector<PathCheck> paths;
    PathCheck best;  // with any fault that the later steps have found
    std::optional<std::string> reached_endpoint;
    std::string doubt;  // whether a job would use srd
};

PathReport check_paths(const PathOptions& options);
[[noreturn]] void serve_path_checks(const PathOptions& options,
                                    const std::function<void(const std::vector<Place>&)>& on_ready);

}  // namespace srd::info
