// Checks the way between two hosts: with plain datagrams first, since srd works around some faults and hides
// them, and then with a message between real endpoints.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/clock.hpp"
#include "device/address.hpp"

namespace srd::info {

struct PathOptions {
    static constexpr std::uint16_t usual_port = 47593;

    std::string host;                   // a server may leave it empty, for the interface that jobs use
    std::optional<std::uint16_t> port;  // by default the first of FI_SRD_PORTS, or else the usual one
    Duration timeout;
};

// Each figure is there once its step has got that far.
struct PathReport {
    std::string server;
    const char* verdict = "ok";
    std::string fault;  // with its remedy; empty if all is well
    std::optional<Duration> round_trip;
    std::optional<std::size_t> expected_mtu;
    std::optional<std::size_t> mtu;
    std::optional<std::string> reached_endpoint;
};

PathReport check_path(const PathOptions& options);
[[noreturn]] void serve_path_checks(const PathOptions& options,
                                    const std::function<void(const Place&)>& on_ready);

}  // namespace srd::info
