// Where the two sides of a measurement run: on this host, in two namespaces, or here and on a server.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "job.hpp"
#include "namespaces.hpp"

namespace bench {

struct JobPlacement {
    bool namespaces = false;
    unsigned mtu = 1500;
    double loss = 0;
    std::string host;  // the server to connect to, or the address that a server listens on
    std::uint16_t port = 47611;
    std::array<int, 2> cpus{};  // the leader's and the follower's
    double timeout = 10;

    bool one_host() const { return !namespaces && host.empty(); }
    std::string description() const;
};

struct Provider {
    std::string name;
    std::string directory;  // where libfabric is to look for it, if not in the usual place
};

class Testbed {
public:
    explicit Testbed(JobPlacement placement);

    // Measures once, in fresh processes.
    Result run(const Provider& provider, const Job& job) const;
    // Of the two sides' cores, if both are here.
    std::optional<double> distance_ns() const;

private:
    Result run_here(const Provider& provider, const Job& job) const;
    Result run_threads(const Provider& provider, const Job& job) const;
    Result run_with_server(const std::string& provider, const Job& job) const;

    JobPlacement placement_;
    std::optional<Namespaces> namespaces_;
};

// Follows one client's measurement after another, until a signal ends it.
[[noreturn]] void serve(const JobPlacement& placement);

}  // namespace bench
