// One link to a peer, what waits to go out on it, and how a request's bytes cross it.
#pragma once

#include <unordered_map>
#include <vector>

#include "base/fifo.hpp"
#include "device/queue_pair.hpp"
#include "loan.hpp"

namespace efasim {

// A packet's header, and how many of its request's bytes have left.
struct Departure {
    Packet packet;
    std::uint32_t bytes = 0;

    std::uint32_t length() const {
        return packet.kind == Packet::Kind::request && packet.operation == Opcode::read
                   ? 0
                   : packet.remote.length;
    }
};

// A request of which some fragments are still to come.
struct Arrival {
    std::uint32_t bytes = 0;
    Status status = Status::ok;
    std::vector<std::byte> message;
};

// What follows a packet's header.
class Fragment {
public:
    // Nothing if it does not fit its request.
    static std::optional<Fragment> parse(const Packet& packet, Bytes body, pid_t sender);

    std::uint32_t size() const { return static_cast<std::uint32_t>(loan_ ? loan_->length : bytes_.size()); }
    Bytes bytes() const { return bytes_; }
    bool is_lent() const { return loan_.has_value(); }
    // Into its part of the request's memory. It gives `fault` if that is not there, or a verdict on the loan.
    Status land(MutableBytes memory, Status fault) const;

private:
    std::uint32_t offset_ = 0;
    Bytes bytes_;
    std::optional<Loan> loan_;
    pid_t lender_ = 0;
};

struct Peer {
    enum class Sent { nothing, part, all, fault };
    // Where a request's bytes are. Only those of a region have a key, and only they can be missing.
    struct Source {
        Bytes bytes;
        std::optional<std::uint32_t> key;
    };

    srd::Place place;
    srd::Link& link;
    pid_t process;
    bool lends = process != 0;
    bool has_answered = false;

    srd::Fifo<Packet> notices;   // verdicts and probes
    srd::Fifo<Departure> reads;  // the peer's, which we are answering
    srd::Fifo<Departure> requests;
    std::unordered_map<srd::PoolId, Arrival> arrivals;

    bool send_notice();
    Sent send_fragment(Departure& departure, const Source& source);
    void answer(Packet packet, Status status);
};

}  // namespace efasim
