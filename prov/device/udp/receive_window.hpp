// Which of a link's datagrams have arrived. Their packets go up at once, in any order, so none is kept: a
// datagram counts only when all of its packets have been taken, and until then its sender repeats it.
#pragma once

#include <bitset>
#include <memory>
#include <utility>

#include "device/udp/reassembly.hpp"

namespace srd::udp {

class ReceiveWindow {
public:
    enum class Arrival { in_order, out_of_order, duplicate, impossible };
    static constexpr std::size_t max_bitmap_size = max_span / 8;

    Sequence next() const { return next_; }
    bool has_gaps() const { return gaps_ != nullptr; }
    // Nothing more is to be recorded.
    void seal() { sealed_ = true; }
    bool sealed() const { return sealed_; }

    Arrival judge(std::uint32_t low_bits) const {
        const auto distance = static_cast<std::int64_t>(expand(low_bits, next_) - next_);
        if (distance == 0 && !has_gaps()) [[likely]]
            return Arrival::in_order;
        if (distance >= std::int64_t{max_span}) return Arrival::impossible;
        const bool seen = distance < 0 || (gaps_ && gaps_->arrived[(next_ + distance) % max_span]);
        return seen ? Arrival::duplicate : Arrival::out_of_order;
    }

    // Counts how many packets of a new datagram have been taken, over all its tries. Null while another has
    // the only count. But the first that is missing has its own, since the rest may be of no use without it.
    std::uint16_t* packets_taken(std::uint32_t low_bits) {
        const Sequence sequence = expand(low_bits, next_);
        if (sequence == next_) [[likely]]
            return &taken_;
        Gaps& gaps = widen_gaps(sequence);
        if (gaps.taken == 0) gaps.begun = sequence;
        return gaps.begun == sequence ? &gaps.taken : nullptr;
    }

    // As in Reassembly, for a new datagram.
    std::vector<std::byte> add_piece(std::uint32_t low_bits, const Piece& piece, Bytes bytes) {
        const Sequence sequence = expand(low_bits, next_);
        return widen_gaps(sequence).pieces.add(sequence, piece, bytes);
    }

    // After packets_taken(), it needs no memory.
    Arrival record(std::uint32_t low_bits) {
        const Arrival arrival = judge(low_bits);
        if (arrival == Arrival::in_order) {
            ++next_;
            taken_ = 0;
        }
        if (arrival == Arrival::out_of_order) fill_gap(expand(low_bits, next_));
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
        Sequence end = 0;    // one past the highest seen
        Sequence begun = 0;  // the datagram that `taken` counts for, if that is not 0
        std::uint16_t taken = 0;
        Reassembly pieces;
    };

    Gaps& widen_gaps(Sequence seen) {
        if (!gaps_) gaps_ = std::make_unique<Gaps>();
        gaps_->end = std::max(gaps_->end, seen + 1);
        return *gaps_;
    }

    void fill_gap(Sequence sequence) {
        Gaps& gaps = widen_gaps(sequence);
        gaps.arrived[sequence % max_span] = true;
        gaps.pieces.forget(sequence);
        if (sequence == gaps.begun) gaps.taken = 0;
        if (sequence != next_) return;
        while (gaps.arrived[next_ % max_span]) gaps.arrived[next_++ % max_span] = false;
        taken_ = next_ == gaps.begun ? std::exchange(gaps.taken, 0) : 0;
        if (next_ == gaps.end) gaps_.reset();
    }

    Sequence next_ = first_sequence;  // the first that is missing
    std::unique_ptr<Gaps> gaps_;
    std::uint16_t taken_ = 0;  // of its packets
    bool sealed_ = false;
};

}  // namespace srd::udp
