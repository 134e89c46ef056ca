// Checks one way to a server of srd-info, with plain datagrams.
#pragma once

#include "probe.hpp"

namespace srd::info {

inline constexpr const char* open_ports = "allow UDP both ways, or give FI_SRD_PORTS a range that is open";

struct Fault {
    const char* verdict = "ok";
    std::string text;  // with its remedy; empty if all is well
};

// Each figure is there once its step has got that far.
struct PathCheck {
    Place server;
    std::string interface;  // ours, if we chose one
    Fault fault;
    std::optional<Probe> answer;
    std::optional<Duration> round_trip;
    std::optional<std::size_t> expected_mtu;
    std::optional<std::size_t> mtu;
};

// From the one of `own` that a job would use. With none, the kernel chooses.
PathCheck check_path(const Place& server, std::span<const Interface> own, Duration timeout);

}  // namespace srd::info
