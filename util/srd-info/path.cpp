#include "path.hpp"

#include <fcntl.h>
#include <rdma/fi_tagged.h>

#include <future>

#include "device/selector.hpp"
#include "device/status.hpp"
#include "open.hpp"

namespace srd::info {
namespace {

// Peers on one host would otherwise pass the network by.
Settings settings_for_path(const PathOptions& options) {
    read_settings();
    ::setenv("FI_SRD_SHM", "0", 1);
    ::setenv("FI_SRD_TIMEOUT_MS", concat(options.timeout / 1ms).c_str(), 1);
    return read_settings();
}

std::vector<Place> places_of_server(const PathOptions& options, const Settings& settings) {
    const std::uint16_t port =
        options.port.value_or(settings.ports.first ? settings.ports.first : PathOptions::usual_port);
    std::vector<Place> places;
    places.reserve(options.hosts.size());
    for (const std::string& host : options.hosts)
        places.push_back({resolve_host(host.c_str(), nullptr, Family::any, false).gid, port});
    return options.hosts.empty() ? std::vector{Place{.qpn = port}} : places;
}

bool is_on_udp(const tool::ToolEndpoint& endpoint) {
    return endpoint.name().first.transport == Transport::udp;
}

bool is_ours(const Place& place) {
    const std::optional<KernelRoute> route = route_to(place);
    return route && route->source == place.gid;
}

// Side by side, since each may take the whole timeout. A server of our own must not answer for another
// host's.
void add_checks(std::vector<PathCheck>& checks, const std::vector<Place>& places,
                std::span<const Interface> own, Duration timeout) {
    const bool is_elsewhere = !std::ranges::all_of(places, is_ours);
    const auto check = [&](const Place& place) {
        if (!is_elsewhere || !is_ours(place)) return check_path(place, own, timeout);
        return PathCheck{
            place,
            "",
            {"own_address", concat(describe(Trouble::own_address, place.gid), ", so jobs pass it over")}};
    };
    std::vector<std::future<PathCheck>> running;
    for (const Place& place : places) {
        if (std::ranges::count(checks, place, &PathCheck::server) == 0)
            running.push_back(std::async(std::launch::async, check, place));
    }
    for (std::future<PathCheck>& result : running) checks.push_back(result.get());
}

std::vector<Place> places_in(const Name& name, std::uint16_t port) {
    std::vector<Place> places;
    for (const Gid& gid : name.addresses()) places.push_back({gid, port});
    return places;
}

PathCheck best_of(const std::vector<PathCheck>& checks) {
    return *std::ranges::min_element(checks, {}, [](const PathCheck& it) {
        return std::tuple(!it.answer, !it.fault.text.empty(), it.interface.empty());
    });
}

// The provider's own line about a peer that it cannot reach would only tell the user to run us.
class MutedErrors {
public:
    MutedErrors() { ::dup2(Descriptor(::open("/dev/null", O_WRONLY | O_CLOEXEC)).get(), STDERR_FILENO); }
    ~MutedErrors() { ::dup2(saved_.get(), STDERR_FILENO); }

private:
    Descriptor saved_{::dup(STDERR_FILENO)};
};

Status deliver(tool::ToolEndpoint& endpoint, fi_addr_t peer, Duration timeout) {
    const MutedErrors muted;
    const fi_msg_tagged message{.addr = peer};
    tool::ToolEndpoint::check(fi_tsendmsg(endpoint.ep(), &message, FI_DELIVERY_COMPLETE), "fi_tsendmsg");
    fi_cq_err_entry entry{};
    const ssize_t result =
        fi_cq_sread(endpoint.cq(), &entry, 1, nullptr, static_cast<int>((timeout + 1s) / 1ms));
    if (result == 1) return Status::ok;
    return fi_cq_readerr(endpoint.cq(), &entry, 0) == 1 ? static_cast<Status>(entry.prov_errno)
                                                        : Status::unreachable;
}

void check_endpoint(tool::ToolEndpoint& endpoint, const Name& name, Duration timeout) {
    const fi_addr_t peer = endpoint.insert(name);
    const Address& theirs = name.first;
    const std::string there = "the server's endpoint " + to_string(theirs.place());
    const Address ours = endpoint.name().first;
    if (peer == FI_ADDR_NOTAVAIL || theirs.transport != ours.transport)
        throw Fault{"failed", there + " has another device than ours, " + to_string(ours.place()) +
                                  "; compare srd-info on the two hosts"};
    const Status status = deliver(endpoint, peer, timeout);
    if (status == Status::ok) return;
    if (status == Status::wrong_job_key)
        throw Fault{"wrong_job_key", "wrong job key: give FI_SRD_AUTH_KEY the same value on both hosts"};
    if (status != Status::unreachable && status != Status::unresponsive)
        throw Fault{"failed", concat("a message to ", there, " failed: ", describe(status).cause, "; ",
                                     describe(status).remedy)};
    throw Fault{
        "blocked_port",
        concat("probes pass, but ", there, " is blocked from ours, ", to_string(ours.place()), "; ",
               ours.transport == Transport::efa ? "the security group must allow all traffic to itself"
                                                : concat(open_ports, ", and check FI_SRD_IFACE"))};
}

// Takes what has come and leaves one receive posted, so that messages do not pile up.
void keep_receiving(const tool::ToolEndpoint& endpoint, bool first) {
    fi_cq_err_entry entry{};
    while (std::exchange(first, false) || fi_cq_read(endpoint.cq(), &entry, 1) == 1 ||
           fi_cq_readerr(endpoint.cq(), &entry, 0) == 1) {
        tool::ToolEndpoint::check(
            fi_trecv(endpoint.ep(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, ~0ULL, nullptr), "fi_trecv");
        entry = {};
    }
}

std::vector<ProbeSocket> listen_for_probes(const PathOptions& options, Settings settings) {
    Place place = places_of_server(options, settings).front();
    std::vector<Interface> addresses{{.gid = place.gid}};
    if (options.hosts.empty()) {
        // It may name EFA devices. If not, opening an endpoint says what is wrong.
        if (!select(settings.interface, list_interfaces()).unmatched.empty()) settings.interface.clear();
        addresses = read_usual_addresses(settings);
    }
    std::vector<ProbeSocket> sockets;
    for (const Interface& address : addresses) place = sockets.emplace_back(address, place.qpn).place();
    return sockets;
}

}  // namespace

PathReport check_paths(const PathOptions& options) {
    const Settings settings = settings_for_path(options);
    const std::vector<Place> given = places_of_server(options, settings);
    tool::ToolEndpoint endpoint = open_endpoint();
    const std::vector<Interface> own =
        is_on_udp(endpoint) ? read_usual_addresses(settings) : std::vector<Interface>();
    PathReport report{.doubt = provider_choice().doubt};
    add_checks(report.paths, given, own, options.timeout);
    report.best = best_of(report.paths);
    const std::optional<Probe> answer = report.best.answer;
    if (!answer) return report;
    try {
        const std::optional<Name> theirs = Name::decode(answer->endpoint);
        if (!theirs)
            throw Fault{"failed",
                        "the server has another version of srd; use the same release on both hosts"};
        if (answer->answers_everywhere && !own.empty())
            add_checks(report.paths, places_in(*theirs, report.best.server.qpn), own, options.timeout);
        report.best = best_of(report.paths);
        if (!report.best.fault.text.empty()) return report;
        if (!provider_choice().is_possible || answer->hides_srd)
            throw Fault{"not_selected",
                        concat(answer->hides_srd ? "the server's FI_PROVIDER keeps a job from using srd"
                                                 : report.doubt,
                               "; export FI_PROVIDER=srd")};
        check_endpoint(endpoint, *theirs, options.timeout);
        report.reached_endpoint = to_string(theirs->first.place());
    } catch (const Fault& fault) {
        report.best.fault = fault;
    }
    return report;
}

void serve_path_checks(const PathOptions& options,
                       const std::function<void(const std::vector<Place>&)>& on_ready) {
    // The endpoint comes second, or it might take the port.
    const Settings settings = settings_for_path(options);
    std::vector<ProbeSocket> sockets = listen_for_probes(options, settings);
    const tool::ToolEndpoint endpoint = open_endpoint();
    keep_receiving(endpoint, true);
    Probe answer{.kind = Probe::Kind::answer,
                 .endpoint = endpoint.name().encode().storage,
                 .answers_everywhere = options.hosts.empty() && is_on_udp(endpoint),
                 .hides_srd = !provider_choice().is_possible};
    std::vector<Place> places;
    std::vector<pollfd> readable;
    for (const ProbeSocket& socket : sockets) {
        places.push_back(socket.place());
        readable.push_back({socket.get(), POLLIN, 0});
    }
    on_ready(places);
    for (;; wait_for(readable, never)) {
        for (ProbeSocket& socket : sockets) {
            const auto question = socket.receive(Probe::Kind::question, Time{});
            if (!question) continue;
            answer.number = question->probe.number;
            answer.route_size = static_cast<std::uint32_t>(socket.route_size(question->from));
            socket.send(answer, question->size, question->from);
        }
        keep_receiving(endpoint, false);
    }
}

}  // namespace srd::info
