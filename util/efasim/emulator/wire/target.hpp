// Carries out the requests of a queue pair's peers, and returns verdicts.
#pragma once

#include "peer.hpp"
#include "request.hpp"

namespace efasim {

class Target {
public:
    // Without one it turns every request away.
    void serve(WireOwner* owner) { owner_ = owner; }

    void on_request(Peer& peer, const Packet& packet, const Fragment& fragment);
    // Says whether it got anywhere.
    bool send_read_data(Peer& peer);

private:
    Status admit(const Packet& packet) const {
        return owner_ ? owner_->admit(packet) : Status::no_destination;
    }
    Status absorb(Arrival& arrival, const Packet& packet, const Fragment& fragment);

    WireOwner* owner_ = nullptr;
};

}  // namespace efasim
