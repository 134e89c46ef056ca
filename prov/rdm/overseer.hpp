// Whoever runs the connections of a connected or a passive endpoint. It is called under the worker's lock.
#pragma once

#include "rdm/peers.hpp"
#include "rdm/wire.hpp"

namespace srd::rdm {

class Overseer {
public:
    // std::bad_alloc ends the link.
    virtual void on_notice(const Name& from, wire::Notice notice, Bytes data) = 0;
    // The peer's last link has ended, and all that it sent has been taken.
    virtual void on_lost(const Peer& peer, Status status) noexcept = 0;
    // Whether it needs ticks although it has no link.
    virtual bool waits() const { return false; }
    virtual void tick(Duration /*interval*/) noexcept {}

protected:
    ~Overseer() = default;
};

}  // namespace srd::rdm
