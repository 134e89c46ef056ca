#include "path.hpp"

#include <rdma/fi_tagged.h>

#include "device/interfaces.hpp"
#include "device/status.hpp"
#include "device/udp/open.hpp"
#include "open.hpp"
#include "probe.hpp"

namespace srd::info {
namespace {

using Reply = ProbeSocket::Received;

constexpr const char* open_ports = "allow UDP both ways, or give FI_SRD_PORTS a range that is open";

struct Fault {
    const char* verdict;
    std::string text;
};

// Peers on one host would otherwise pass the network by.
Settings settings_for_path(const PathOptions& options) {
    read_settings();
    ::setenv("FI_SRD_SHM", "0", 1);
    ::setenv("FI_SRD_TIMEOUT_MS", concat(options.timeout / 1ms).c_str(), 1);
    return read_settings();
}

Place place_of_server(const PathOptions& options, const Settings& settings) {
    Place place{
        .qpn = options.port.value_or(settings.ports.first ? settings.ports.first : PathOptions::usual_port)};
    if (!options.host.empty()) {
        place.gid = resolve_host(options.host.c_str(), nullptr, Family::any, false).gid;
        return place;
    }
    for (const Interface& interface : list_interfaces()) {
        place.gid = interface.gid;
        if (settings.interface.empty() || selects(settings.interface, interface)) return place;
    }
    open_endpoint();  // which says what is wrong, unless it is on EFA
    refuse(FI_ENODEV, "no interface to listen on; give --listen");
}

// Even a refusal shows that the host is up, and that there is a way to it.
bool answers_tcp(const Place& place, Duration timeout) {
    const SocketAddress address(place);
    const Descriptor socket(::socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    int error = ::connect(socket.get(), address.get(), address.size()) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
        pollfd connected{socket.get(), POLLOUT, 0};
        wait_for({&connected, 1}, Clock::now() + timeout);
        socklen_t size = sizeof error;
        if (connected.revents) ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    return error == 0 || error == ECONNREFUSED;
}

class Prober {
public:
    Prober(const Place& server, Duration timeout) : server_(server), timeout_(timeout), socket_(server.gid) {
        const SocketAddress address(server);
        if (::connect(socket_.get(), address.get(), address.size()) != 0) throw silence(errno);
    }

    Duration round_trip() const { return round_trip_; }

    // Repeats a small probe until it is answered.
    Probe ping() {
        int error = 0;
        for (const Time deadline = Clock::now() + timeout_;
             Clock::now() < deadline && error != ECONNREFUSED;) {
            sent_at_.push_back(Clock::now());
            const auto number = static_cast<std::uint32_t>(sent_at_.size());
            socket_.send({.number = number}, sizeof(Probe), server_);
            if (const auto answer = await_small(std::min(deadline, Clock::now() + 100ms), error))
                return *answer;
        }
        throw silence(error);
    }

    // A large probe counts as lost only when a small one that followed it has come back. So neither a slow
    // path nor a busy server looks like a black hole, and one that loses packets at random hardly ever does.
    bool carries(std::size_t size) {
        for (int attempt = 0; attempt < 16 && largest_ < size; ++attempt) {
            socket_.send({}, size, server_);
            ping();
        }
        return largest_ >= size;
    }

    // The largest datagram that srd would send, as the two kernels know the path by now.
    std::size_t expected_size() {
        const std::size_t theirs = ping().route_size;
        return std::max(sizeof(Probe),
                        std::min({theirs, route_size(server_), udp::socket_use().largest_datagram}));
    }

    std::size_t largest_below(std::size_t too_large) {
        while (largest_ + 1 < too_large) {
            if (const std::size_t size = (largest_ + too_large) / 2; !carries(size)) too_large = size;
        }
        return largest_;
    }

private:
    std::optional<Probe> await_small(Time deadline, int& error) {
        while (Clock::now() < deadline && error != ECONNREFUSED) {
            const std::optional<Reply> reply = socket_.receive(Probe::Kind::answer, deadline);
            if (const int news = socket_.take_error(); news != 0 && news != EMSGSIZE) error = news;
            if (!reply) continue;
            largest_ = std::max(largest_, reply->size);
            const std::size_t number = reply->probe.number;
            if (number <= answered_ || number > sent_at_.size()) continue;
            round_trip_ = std::min(round_trip_, Clock::now() - sent_at_[number - 1]);
            answered_ = sent_at_.size();  // repeats of this one must not answer for the next
            return reply->probe;
        }
        return std::nullopt;
    }

    Fault silence(int error) const {
        const std::string host = to_string(server_.gid), port = concat("UDP port ", server_.qpn);
        if (error == ECONNREFUSED)
            return {"no_server", concat(host, " refuses ", port,
                                        ": run srd-info --server there and use the address that it prints; "
                                        "if it runs, a firewall rejects the port")};
        if (error == EPERM)
            return {"blocked_port", "this host's firewall blocks " + port + "; " + open_ports};
        if (answers_tcp(server_, timeout_ / 2))
            return {"blocked_port", concat(host, " is up, but ", port, " is blocked; ", open_ports)};
        return {"unreachable",
                concat(host, " does not answer", error ? concat(" (", std::strerror(error), ')') : "",
                       ": it is down, there is no route, or a firewall blocks both TCP and ", port)};
    }

    Place server_;
    Duration timeout_;
    ProbeSocket socket_;
    std::vector<Time> sent_at_;  // of the small probes, which are numbered from 1
    std::size_t answered_ = 0;
    std::size_t largest_ = 0;
    Duration round_trip_ = Duration::max();
};

void check_mtu(Prober& prober, const Place& server, PathReport& report) {
    const std::size_t headers = is_ipv4(server.gid) ? 28 : 48;
    std::size_t expected = prober.expected_size();
    // A router that says what it takes has taught the kernels, and then all is well.
    while (!prober.carries(expected)) {
        const std::size_t failed = std::exchange(expected, prober.expected_size());
        if (expected < failed) continue;
        report.expected_mtu = failed + headers;
        report.mtu = prober.largest_below(failed) + headers;
        throw Fault{"mtu_black_hole", concat("MTU black hole: packets of more than ", *report.mtu,
                                             " bytes vanish, though both hosts "
                                             "send up to ",
                                             *report.expected_mtu, "; lower their MTU to ", *report.mtu,
                                             ", or let ICMP through")};
    }
    report.mtu = report.expected_mtu = expected + headers;
}

Status deliver(tool::ToolEndpoint& endpoint, fi_addr_t peer, Duration timeout) {
    const fi_msg_tagged message{.addr = peer};
    tool::ToolEndpoint::check(fi_tsendmsg(endpoint.ep(), &message, FI_DELIVERY_COMPLETE), "fi_tsendmsg");
    fi_cq_err_entry entry{};
    const ssize_t result =
        fi_cq_sread(endpoint.cq(), &entry, 1, nullptr, static_cast<int>((timeout + 1s) / 1ms));
    if (result == 1) return Status::ok;
    return fi_cq_readerr(endpoint.cq(), &entry, 0) == 1 ? static_cast<Status>(entry.prov_errno)
                                                        : Status::unreachable;
}

void check_endpoint(tool::ToolEndpoint& endpoint, const Address& theirs, Duration timeout) {
    const fi_addr_t peer = endpoint.insert(theirs);
    const std::string there = "the server's endpoint " + to_string(theirs.place());
    const Address ours = endpoint.name();
    if (peer == FI_ADDR_NOTAVAIL || theirs.transport != ours.transport ||
        (ours.transport == Transport::udp && is_ipv4(theirs.gid) != is_ipv4(ours.gid)))
        throw Fault{"failed", there + " has another device, address family or version than ours, " +
                                  to_string(ours.place()) + "; compare srd-info on the two hosts"};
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

}  // namespace

PathReport check_path(const PathOptions& options) {
    const Place server = place_of_server(options, settings_for_path(options));
    tool::ToolEndpoint endpoint = open_endpoint();
    PathReport report{to_string(server)};
    try {
        Prober prober(server, options.timeout);
        const Address theirs = prober.ping().endpoint;
        for (int count = 0; count < 8; ++count) prober.ping();
        report.round_trip = prober.round_trip();
        if (theirs.transport == Transport::udp) check_mtu(prober, server, report);
        check_endpoint(endpoint, theirs, options.timeout);
        report.reached_endpoint = to_string(theirs.place());
    } catch (const Fault& fault) {
        report.verdict = fault.verdict;
        report.fault = fault.text;
    }
    return report;
}

void serve_path_checks(const PathOptions& options, const std::function<void(const Place&)>& on_ready) {
    const Place place = place_of_server(options, settings_for_path(options));
    ProbeSocket socket(place.gid);
    SocketAddress address(place);
    checked(::bind(socket.get(), address.get(), address.size()),
            ("cannot listen on " + to_string(place)).c_str());
    socklen_t length = address.size();
    checked(::getsockname(socket.get(), address.get(), &length), "getsockname");

    const tool::ToolEndpoint endpoint = open_endpoint();
    keep_receiving(endpoint, true);
    on_ready(address.place());
    for (;;) {
        const auto question = socket.receive(Probe::Kind::question, never);
        if (!question) continue;
        const auto size = static_cast<std::uint32_t>(route_size(question->from));
        socket.send({Probe::Kind::answer, question->probe.number, size, endpoint.name()}, question->size,
                    question->from);
        keep_receiving(endpoint, false);
    }
}

}  // namespace srd::info
