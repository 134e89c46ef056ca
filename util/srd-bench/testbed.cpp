#include "testbed.hpp"

#include <arpa/inet.h>

#include <iostream>
#include <sstream>

#include "distance.hpp"
#include "limits.hpp"
#include "measure.hpp"
#include "supervisor.hpp"
#include "tcp.hpp"
#include "threads.hpp"
#include "transfers.hpp"

namespace bench {
namespace {

constexpr std::string_view greeting = "srd-bench " SRD_VERSION;

enum class UserSetting { keep, replace };

// Left alone, providers choose the host's main interface, wherever the partner is.
void use_interface(const std::string& interface, UserSetting user_setting) {
    if (interface.empty()) return;
    for (const char* variable :
         {"FI_SRD_IFACE", "FI_TCP_IFACE", "FI_UDP_IFACE", "FI_NET_IFACE", "FI_SOCKETS_IFACE"})
        setenv(variable, interface.c_str(), user_setting == UserSetting::replace ? 1 : 0);
}

void use_directory_of(const Provider& provider) {
    if (!provider.directory.empty()) setenv("FI_PROVIDER_PATH", provider.directory.c_str(), 1);
}

// The two sides' CPUs, and then as many others as it takes.
std::vector<int> cpus_for(std::size_t threads, const std::array<int, 2>& first) {
    std::vector<int> cpus(first.begin(), first.end());
    for (const int cpu : allowed_cpus())
        if (cpu != first[0] && cpu != first[1]) cpus.push_back(cpu);
    if (cpus.size() < threads) throw ExitError(Exit::unavailable, "there is not a CPU for each thread");
    cpus.resize(threads);
    return cpus;
}

Job receive_job(ControlSocket& client) {
    const auto job = client.receive<Job>();
    if (is_limit(job.test) || job.threads != 0 || job.size > max_size || job.posted_tags > max_posted_tags ||
        job.idle_peers > max_idle_peers || job.cold_bytes > max_size)
        throw ExitError(Exit::usage, "the server does not run such a job");
    return job;
}

}  // namespace

std::string JobPlacement::description() const {
    std::ostringstream text;
    if (namespaces) {
        text << "two namespaces, veth, MTU " << mtu;
        if (loss > 0) text << ", " << loss * 100 << "% loss";
    } else {
        text << (host.empty() ? "one host" : "server " + printable(host));
    }
    if (host.empty() && cpus[0] == cpus[1]) text << ", both sides on one CPU";
    return text.str();
}

Testbed::Testbed(JobPlacement placement) : placement_(std::move(placement)) {
    if (placement_.namespaces) namespaces_.emplace(placement_.mtu, placement_.loss);
}

Result Testbed::run(const Provider& provider, const Job& job) const {
    if (job.threads != 0) return run_threads(provider, job);
    return placement_.host.empty() ? run_here(provider, job) : run_with_server(provider.name, job);
}

std::optional<double> Testbed::distance_ns() const {
    return placement_.host.empty() ? measure_distance_ns(placement_.cpus) : std::nullopt;
}

Result Testbed::run_threads(const Provider& provider, const Job& job) const {
    const std::vector<int> cpus = cpus_for(job.threads, placement_.cpus);
    auto unused = ControlSocket::pair();
    Supervisor supervisor;
    supervisor.start(unused.first, [&](Heartbeat& heartbeat) {
        use_interface("lo", UserSetting::replace);
        use_directory_of(provider);
        return measure_threads(provider.name, job, cpus, heartbeat);
    });
    return supervisor.finish(Seconds(placement_.timeout));
}

Result Testbed::run_here(const Provider& provider, const Job& job) const {
    const Shared<SharedBuffers> shared;
    Supervisor supervisor;
    const auto start = [&](Side side, ControlSocket& partner) {
        supervisor.start(partner, [&](Heartbeat& heartbeat) {
            pin_to(placement_.cpus[side == Side::leader ? 0 : 1]);
            if (namespaces_) namespaces_->enter(side);
            use_interface(namespaces_ ? Namespaces::interface : "lo", UserSetting::replace);
            use_directory_of(provider);
            const in_addr address{inet_addr(namespaces_ ? Namespaces::address_of(side) : "127.0.0.1")};
            const Role role{job, side, partner, heartbeat};
            return measure(*(is_limit(job.test) ? make_limit(role, *shared, address)
                                                : make_transfer(provider.name, role)),
                           role);
        });
    };
    // Each worker's end stays open here too. So neither sees the other vanish, and a death is
    // reported by the supervisor, which knows its cause.
    auto [leader_end, follower_end] = ControlSocket::pair();
    start(Side::leader, leader_end);
    start(Side::follower, follower_end);
    return supervisor.finish(Seconds(placement_.timeout));
}

Result Testbed::run_with_server(const std::string& provider, const Job& job) const {
    ControlSocket server = connect_to(placement_.host, placement_.port, Seconds(placement_.timeout));
    Supervisor supervisor;
    supervisor.start(server, [&](Heartbeat& heartbeat) {
        pin_to(placement_.cpus[0]);
        use_interface(interface_of(server), UserSetting::keep);
        server.send_bytes(greeting);
        server.send_bytes(provider);
        server.send(job);
        const Role role{job, Side::leader, server, heartbeat};
        return measure(*make_transfer(provider, role), role);
    });
    return supervisor.finish(Seconds(placement_.timeout));
}

void serve(const JobPlacement& placement) {
    Listener listener(placement.host, placement.port);
    std::cout << "listening on port " << listener.port() << std::endl;
    for (;;) {
        ControlSocket client = listener.accept();
        try {
            Supervisor supervisor;
            supervisor.start(client, [&](Heartbeat& heartbeat) {
                pin_to(placement.cpus[1]);
                use_interface(interface_of(client), UserSetting::keep);
                if (client.receive_bytes() != greeting) throw ControlSocket::not_understood();
                const std::string provider = client.receive_bytes();
                const Role role{receive_job(client), Side::follower, client, heartbeat};
                return measure(*make_transfer(provider, role), role);
            });
            supervisor.finish(Seconds(placement.timeout));
        } catch (const ExitError& failure) {
            tool::complain("srd-bench", failure.what());
        }
    }
}

}  // namespace bench
