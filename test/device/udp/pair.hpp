// Two UDP queue pairs on a simulated network.
#pragma once

#include "support/catch.hpp"
#include "support/node.hpp"
#include "support/simulation.hpp"

namespace srd::test {

using Datagram = Simulation::Datagram;

inline udp::UdpHeader header_of(Bytes datagram) {
    return take<udp::UdpHeader>(datagram).value_or(udp::UdpHeader{});
}
inline udp::UdpKind kind_of(Bytes datagram) { return header_of(datagram).kind; }

struct Pair {
    explicit Pair(std::uint64_t seed = 1) : network(seed) {
        a.queue_pair = network.open(a.context(), loopback_address(1));
        b.queue_pair = network.open(b.context(), loopback_address(2));
    }

    // Time passes only when nobody has work, and then as far as arm() allows.
    bool run_until(const std::function<bool()>& done, Duration limit = 60s) {
        const Time deadline = network.now() + limit;
        while (!done()) {
            if (network.now() >= deadline) return false;
            const bool a_worked = a.poll(), b_worked = b.poll();
            const Time wake = std::min({a.queue_pair->arm(), b.queue_pair->arm(), deadline});
            network.advance(a_worked || b_worked ? network.now() : wake);
        }
        return true;
    }
    void run_for(Duration time) {
        run_until([] { return false; }, time);
    }
    bool deliver(End& end, std::uint32_t total) {
        return run_until([&] { return end.send_up_to(total) && a.queue_pair->drained(); });
    }
    End& establish() {
        End& end = a.connect(b.address());
        REQUIRE(deliver(end, 1));
        return end;
    }
    void restart(Node& node) {
        node.queue_pair = network.open(node.context(), loopback_address(node.address().qpn, 99));
    }
    // The first datagram that is sent from now on.
    void capture(Datagram& into) {
        network.tap = [&into](const Datagram& datagram) {
            if (into.empty()) into = datagram;
        };
    }

    Simulation network;
    Node a, b;
};

}  // namespace srd::test
