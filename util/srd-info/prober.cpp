#include "prober.hpp"

#include "device/udp/open.hpp"

namespace srd::info {
namespace {

using Reply = ProbeSocket::Received;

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
    Prober(const Interface& source, const Place& server, Duration timeout)
        : server_(server), timeout_(timeout), socket_(source, 0) {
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
                        std::min({theirs, socket_.route_size(server_), udp::socket_use().largest_datagram}));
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
        if (socket_.trouble() == Trouble::remote_firewall)
            return {"blocked_port",
                    concat("a firewall on the way to ", host, " prohibits ", port, "; ", open_ports)};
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

void check_mtu(Prober& prober, const Place& server, PathCheck& report) {
    const std::size_t headers = ip_and_udp_headers(server.gid);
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

const Interface& choose_source(const Place& server, std::span<const Interface> own) {
    const std::optional<KernelRoute> route = route_to(server);
    const auto remoteness = [&](const Interface& it) {
        const bool fits =
            is_ipv4(it.gid) == is_ipv4(server.gid) && is_link_local(it.gid) == is_link_local(server.gid);
        return std::tuple(!fits, !it.is_on_subnet(server.gid), !(route && route->source == it.gid));
    };
    const Interface& best = *std::ranges::min_element(own, {}, remoteness);
    if (std::get<0>(remoteness(best)))
        throw Fault{"unreachable", concat("cannot try ", to_string(server.gid), ": ",
                                          describe(Trouble::no_interface, server.gid),
                                          "; give this host one, or check FI_SRD_IFACE")};
    return best;
}

}  // namespace

PathCheck check_path(const Place& server, std::span<const Interface> own, Duration timeout) {
    PathCheck check{server};
    try {
        const Interface source = own.empty() ? Interface{.gid = is_ipv4(server.gid) ? ipv4_any : Gid{}}
                                             : choose_source(server, own);
        check.interface = source.name;
        Prober prober(source, server, timeout);
        check.answer = prober.ping();
        for (int count = 0; count < 8; ++count) prober.ping();
        check.round_trip = prober.round_trip();
        if (!own.empty()) check_mtu(prober, server, check);
    } catch (const Fault& fault) {
        check.fault = fault;
    }
    return check;
}

}  // namespace srd::info
