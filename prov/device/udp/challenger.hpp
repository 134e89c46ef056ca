// The challenges by which a peer shows that it receives where it says, before anything is kept for it.
#pragma once

#include "base/job_key.hpp"
#include "device/udp/wire.hpp"

namespace srd::udp {

class Challenger {
public:
    // For a hello. It can be worked out again from the answer, so nothing need be remembered.
    Challenge cookie(const Place& place, ConnectionId id, Time now) const {
        return derive({bytes_of(place.gid), bytes_of(place.qpn), bytes_of(id),
                       bytes_of(now.time_since_epoch() / cookie_period)});
    }
    bool is_cookie(Challenge answer, const Place& place, ConnectionId id, Time now) const {
        return answer == cookie(place, id, now) || answer == cookie(place, id, now - cookie_period);
    }
    // For the welcome to our link of this id.
    Challenge nonce(ConnectionId id) const { return derive({bytes_of(id)}); }

private:
    static constexpr Duration cookie_period = 10s;

    Challenge derive(std::initializer_list<Bytes> parts) const {
        const Proof hash = secret_.sign(parts);
        Bytes bytes = bytes_of(hash);
        return take<Challenge>(bytes).value_or(Challenge::none);
    }

    JobKey secret_ = JobKey::random();
};

}  // namespace srd::udp
