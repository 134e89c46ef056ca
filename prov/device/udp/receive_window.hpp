// Which of a link's datagrams have arrived. Payloads go up at once, in any order, so none is kept.
#pragma once

#include <bitset>
#include <memory>

#include "device/udp/wire.hpp"

namespace srd::udp {

class ReceiveWindow {
public:
    enum class Arrival { in_order, out_of_order, duplicate, impossible };
    static constexpr std::size_t max_bitmap_size = max_span / 8;

    Sequence next() const { return next_; }
    bool has_gaps() const { return gaps_ != nullptr; }

    Arrival judge(std::uint32_t low_bits) const {
        const auto distance = static_cast<std::int64_t>(expand(low_bits, next_) - next_);
        if (distance == 0 && !has_gaps()) [[likely]]
            return Arrival::in_order;
        if (distance >= std::int64_t{max_span}) return Arrival::impossible;
        const bool seen = distance < 0 || (gaps_ && gaps_->arrived[(next_ + distance) % max_span]);
        return seen ? Arrival::duplicate : Arrival::out_of_order;
    }

    Arrival record(std::uint32_t low_bits) {
        const Arrival arrival = judge(low_bits);
        if (arrival == Arrival::in_order) ++next_;
        if (arrival != Arrival::out_of_order) return arrival;
        if (!gaps_) gaps_ = std::make_unique<Gaps>();
        const Sequence sequence = expand(low_bits, next_);
        gaps_->arrived[sequence % max_span] = true;
        gaps_->end = std::max(gaps_->end, sequence + 1);
        while (gaps_->arrived[next_ % max_span]) gaps_->arrived[next_++ % max_span] = false;
        if (next_ == gaps_->end) gaps_.reset();
        return arrival;
    }

    // Writes an ack's bitmap into zeroed memory, and gives its size.
    std::size_t write_bitmap(MutableBytes bitmap) const {
        const std::size_t bits = gaps_ ? gaps_->end - next_ - 1 : 0;
        for (std::size_t bit = 0; bit < bits; ++bit)
            bitmap[bit / 8] |= std::byte{gaps_->arrived.test((next_ + 1 + bit) % max_span)} << bit % 8;
        return (bits + 7) / 8;
    }

private:
    struct Gaps {
        std::bitset<max_span> arrived;
        Sequence end = 0;  // one past the highest seen
    };

    Sequence next_ = first_sequence;  // the first that is missing
    std::unique_ptr<Gaps> gaps_;
};

}  // namespace srd::udp
