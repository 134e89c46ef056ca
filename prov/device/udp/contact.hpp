// A link's first contact. The addresses in the peer's name are tried a little apart in time, best first, and
// the first that answers is kept. An answer needs the peer's qkey, so another host with the same address
// gives none.
#pragma once

#include "device/udp/wire.hpp"

namespace srd::udp {

class Contact {
public:
    struct Attempt {
        Way way;
        Challenge challenge = Challenge::none;  // the peer's
        Trouble trouble = Trouble::silent;
        bool due = true;  // for a hello
    };

    Contact(const Network& network, const Name& peer);
    // For a peer that has contacted us.
    explicit Contact(const Route& route) : attempts_{{{route}}} {}

    bool is_possible() const { return !attempts_.empty(); }
    Attempt& first() { return attempts_.front(); }
    // The one that a refusal from there is for. A lone one takes any, since the peer may be behind a NAT.
    Attempt* find(const Route& from);
    // A hello has its attempt's number, which the peer repeats, since it may answer from another address.
    std::uint32_t number_of(const Attempt& attempt) const {
        return static_cast<std::uint32_t>(&attempt - attempts_.data());
    }
    Attempt* numbered(std::uint32_t number) { return number < begun_ ? &attempts_[number] : nullptr; }
    bool includes(const Place& place) const;

    // Gives each that has begun and is due, once.
    Attempt* take_due();
    // After each silence, which `tries` counts.
    void repeat(unsigned tries);
    // Says whether it is a new one, which makes a hello due.
    bool on_challenge(Attempt& attempt, Challenge challenge);
    void on_trouble(Attempt& attempt, Trouble trouble, Time now);
    // When to believe the refusals, if nothing has answered by then.
    Time refused_at() const { return refused_at_; }
    Trouble trouble_at(const Gid& gid) const;

    // From the peer's greeting.
    Alternates peers_alternates;
    Challenge peers_nonce = Challenge::none;
    std::uint32_t peers_attempt = 0;

private:
    std::vector<Attempt> attempts_;
    std::size_t begun_ = 1;
    Time refused_at_ = never;
};

}  // namespace srd::udp
