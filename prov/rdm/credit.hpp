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
    // What a window starts as. On a long, fast path the receiver widens it.
    static constexpr std::uint32_t limit = 4 * MiB, widest = 64 * MiB;
    // What one credit packet gives.
    static constexpr std::uint32_t step = limit / 4;

    // Besides its bytes, a packet pays for the state that it may leave.
    static constexpr std::uint32_t cost(std::size_t packet_size) {
        return static_cast<std::uint32_t>(packet_size) + 256;
    }

    // Sending.
    bool left() const { return left_ > 0; }
    void spend(std::size_t packet_size) { left_ -= static_cast<std::int32_t>(cost(packet_size)); }
    void refund() {
        wire::require(left_ <= static_cast<std::int32_t>(window(ours_) - step),
                      "credit came back that was not spent");
        left_ += step;
    }
    void on_widened() {
        wire::require(window(ours_) < widest, "a window is too wide");
        ++ours_;
        left_ += step;
    }

    // Receiving. What is held is not given back until it is released.
    void use(std::size_t packet_size) { used_ += cost(packet_size); }
    void take_back_use(std::size_t packet_size) { used_ -= cost(packet_size); }
    void hold(std::size_t packet_size) { held_ += cost(packet_size); }
    void release(std::size_t packet_size) { held_ -= cost(packet_size); }
    // Until then there is nothing to check or to give back.
    bool reached_step() const { return used_ >= step; }
    // A request that has begun is sent whole.
    std::uint32_t most_in_use() const { return window(peers_) + overrun; }
    // The answers to our own requests are held too, and can be three times their size.
    std::uint32_t most_held() const {
        return most_in_use() +
               3 * (std::max(limit, window(ours_) - static_cast<std::uint32_t>(left_)) + overrun);
    }
    void check() const {
        wire::require(used_ <= most_in_use(), "a request came without credit");
        wire::require(held_ <= most_held(), "too much came out of order");
    }
    bool due() const { return used_ >= held_ + step; }
    void give_back() { used_ -= step; }

    // The peer's window.
    bool is_narrower_than(std::size_t bytes) const {
        return window(peers_) < std::min<std::size_t>(bytes, widest);
    }
    void widen() { ++peers_; }
    std::size_t widenings() const { return peers_; }

private:
    static constexpr std::uint32_t overrun = 2 * wire::max_eager_size;

    static constexpr std::uint32_t window(std::uint8_t widenings) { return limit + widenings * step; }

    std::int32_t left_ = limit;
    std::uint32_t used_ = 0;
    std::uint32_t held_ = 0;
    std::uint8_t ours_ = 0;  // widenings of each side's window
    std::uint8_t peers_ = 0;
};

}  // namespace srd::rdm
