// A second socket on the receiver's port, for as long as nearly all that comes is one peer's short datagrams,
// one at a time. Being connected saves a route look-up for each. Taking no offload and no congestion marks
// lets it be read by recvfrom, where the receiver needs recvmsg.
#pragma once

#include "base/descriptor.hpp"
#include "device/socket_address.hpp"
#include "device/udp/network.hpp"

namespace srd::udp {

class Inlet {
public:
    // `receiver` is bound to `place`. Both outlive this.
    Inlet(const Descriptor& receiver, const Route& place, unsigned scope)
        : receiver_(receiver), place_(place), scope_(scope) {}

    bool is_open() const { return bool(socket_); }
    // For each read of the receiver that found something. `alone` is of one datagram with none before it.
    void on_received(const Place& from, std::size_t size, bool alone);
    // While it is open. Says whether anything arrived.
    bool receive(MutableBytes buffer, DatagramEvents& events);
    // Has everything go to the receiver again. It closes once what it holds has been read.
    void retire();

    // An ICMP error about its peer comes to it, and not to the receiver. `visit` may receive.
    bool has_errors() const { return has_errors_; }
    void visit_errors(auto visit) {
        if (has_errors_) visit(socket_);
        has_errors_ = false;
    }

private:
    void open();
    void count_misfit();

    const Descriptor& receiver_;
    const Route& place_;
    unsigned scope_;
    Descriptor socket_;
    Place peer_;
    unsigned run_ = 0;  // of the peer's short datagrams
    unsigned run_to_open_ = 64;
    unsigned misfits_ = 0;  // lately, and weighted
    bool was_idle_ = true;
    bool has_errors_ = false;
    bool retiring_ = true;  // or closed
};

}  // namespace srd::udp
