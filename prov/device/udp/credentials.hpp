// What a queue pair asks of a peer before it keeps anything for it, and shows in return.
#pragma once

#include "base/job_key.hpp"
#include "device/udp/wire.hpp"

namespace srd::udp {

class Credentials {
public:
    explicit Credentials(const JobKey& job_key) : job_key_(job_key) {}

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

    Proof sign(const Header& header, const Greeting& greeting) const {
        return job_key_.sign({bytes_of(header.kind), bytes_of(header.from), bytes_of(greeting)});
    }
    bool verify(const Proof& proof, const Header& header, const Greeting& greeting) const {
        return job_key_.verify(proof, {bytes_of(header.kind), bytes_of(header.from), bytes_of(greeting)});
    }

private:
    static constexpr Duration cookie_period = 10s;

    Challenge derive(std::initializer_list<Bytes> parts) const {
        const Proof hash = secret_.sign(parts);
        Bytes bytes = bytes_of(hash);
        return take<Challenge>(bytes).value_or(Challenge::none);
    }

    JobKey job_key_;
    JobKey secret_ = JobKey::random();
};

// The body of a hello or a welcome.
struct SignedGreeting {
    Greeting greeting;
    Proof proof;

    static std::optional<SignedGreeting> parse(const Header& header, Bytes body) {
        const auto parsed = take<SignedGreeting>(body);
        const bool sound = parsed && body.empty() && parsed->greeting.sender.complete() &&
                           parsed->greeting.sender.transport == Transport::udp &&
                           header.from != ConnectionId::none;
        return sound ? parsed : std::nullopt;
    }
};

}  // namespace srd::udp
