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

    explicit ReceiveWindow(Sequence first = 0) : next_(first), end_(first) {}

    Sequence next() const { return next_; }
    bool has_gaps() const { return end_ > next_; }

    Arrival record(std::uint32_t low_bits) {
        const auto distance = static_cast<std::int64_t>(expand(low_bits, next_) - next_);
        if (distance < 0) return Arrival::duplicate;
        if (distance >= std::int64_t{max_span}) return Arrival::impossible;
        if (distance == 0 && !has_gaps()) [[likely]] {
            end_ = ++next_;
            return Arrival::in_order;
        }
        if (!arrived_) arrived_ = std::make_unique<std::bitset<max_span>>();
        const Sequence sequence = next_ + distance;
        if (arrived_->test(sequence % max_span)) return Arrival::duplicate;
        arrived_->set(sequence % max_span);
        end_ = std::max(end_, sequence + 1);
        while (arrived_->test(next_ % max_span)) arrived_->reset(next_++ % max_span);
        return Arrival::out_of_order;
    }

    // Writes an ack's bitmap into zeroed memory, and gives its size.
    std::size_t write_bitmap(MutableBytes bitmap) const {
        const std::size_t bits = has_gaps() ? end_ - next_ - 1 : 0;
        for (std::size_t bit = 0; bit < bits; ++bit) {
            if ((*arrived_)[(next_ + 1 + bit) % max_span]) bitmap[bit / 8] |= std::byte{1} << bit % 8;
        }
        return (bits + 7) / 8;
    }

private:
    Sequence next_;                                   // the first that is missing
    Sequence end_;                                    // one past the highest seen
    std::unique_ptr<std::bitset<max_span>> arrived_;  // only links that have seen a gap pay for it
};

}  // namespace srd::udp
