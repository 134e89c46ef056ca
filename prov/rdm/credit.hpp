// How far a sender's requests may run ahead of its peer.
//
// A device delivers whatever it is given, so this alone bounds what a peer can make us hold: packets that
// came out of order, replies that it does not read, RMA that we are serving, and the messages that it sent
// before it heard a throttle. Credit comes back whether or not receives are posted.
#pragma once

#include "rdm/wire.hpp"

namespace srd::rdm {

class Credit {
public:
    static constexpr std::size_t window = 4 * MiB;
    // A request that has begun is sent whole.
    static constexpr std::size_t most_in_use = window + 2 * wire::max_eager_size;
    // What one credit packet gives back.
    static constexpr std::size_t step = window / 4;

    // Besides its bytes, a packet pays for the state that it may leave.
    static constexpr std::size_t cost(std::size_t packet_size) { return packet_size + 256; }

    // Sending.
    bool left() const { return spent_ < window; }
    void spend(std::size_t packet_size) { spent_ += cost(packet_size); }
    void refund() {
        wire::require(spent_ >= step, "credit came back that was not spent");
        spent_ -= step;
    }

    // Receiving. What is held is not given back until it is released.
    void charge(std::size_t packet_size) {
        charged_ += cost(packet_size);
        wire::require(charged_ <= most_in_use, "a request came without credit");
    }
    void hold(std::size_t packet_size) { held_ += cost(packet_size); }
    void release(std::size_t packet_size) { held_ -= cost(packet_size); }
    bool due() const { return charged_ >= held_ + step; }
    void give_back() { charged_ -= step; }

private:
    std::size_t spent_ = 0;
    std::size_t charged_ = 0;
    std::size_t held_ = 0;
};

}  // namespace srd::rdm
