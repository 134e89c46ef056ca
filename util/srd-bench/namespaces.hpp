// Two network namespaces joined by a veth pair. They have no names and only our descriptors hold
// them, so they vanish with this process however it ends.
#pragma once

#include "base/descriptor.hpp"
#include "job.hpp"

namespace bench {

class Namespaces {
public:
    static constexpr const char* interface = "bench0";  // on both sides
    static const char* address_of(Side side) { return side == Side::leader ? "10.0.0.1" : "10.0.0.2"; }

    // Leaves this process inside one of them. `loss` is the share of packets dropped in each direction.
    Namespaces(unsigned mtu, double loss);

    void enter(Side side) const;

private:
    srd::Descriptor leader_;
    srd::Descriptor follower_;
};

// Moves this process to a new network namespace that has only loopback.
void enter_private_network();

}  // namespace bench
