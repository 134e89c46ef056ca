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
    static constexpr std::uint32_t limit = 4 * MiB;
    // A request that has begun is sent whole.
    static constexpr std::uint32_t most_in_use = limit + 2 * wire::max_eager_size;
    // What one credit packet gives back.
    static constexpr std::uint32_t step = limit / 4;

    // Besides its bytes, a packet pays for the state that it may leave.
    static constexpr std::uint32_t cost(std::size_t packet_size) {
        return static_cast<std::uint32_t>(packet_size) + 256;
    }

    // Sending.
    bool left() const { return spent_ < limit; }
    void spend(std::size_t packet_size) { spent_ += cost(packet_size); }
    void refund() {
        wire::require(spent_ >= step, "credit came back that was not spent");
        spent_ -= step;
    }

    // Receiving. What is held is not given back until it is released.
    void use(std::size_t packet_size) { used_ += cost(packet_size); }
    void take_back_use(std::size_t packet_size) { used_ -= cost(packet_size); }
    void hold(std::size_t packet_size) { held_ += cost(packet_size); }
    void release(std::size_t packet_size) { held_ -= cost(packet_size); }
    // Until then there is nothing to check or to give back.
    bool reached_step() const { return used_ >= step; }
    void check() const {
        wire::require(used_ <= most_in_use, "a request came without credit");
        // The answers to our own requests are held too, and can be three times their size.
        wire::require(held_ <= 4 * most_in_use, "too much came out of order");
    }
    bool due() const { return used_ >= held_ + step; }
    void give_back() { used_ -= step; }

private:
    std::uint32_t spent_ = 0;
    std::uint32_t used_ = 0;
    std::uint32_t held_ = 0;
};

}  // namespace srd::rdm
