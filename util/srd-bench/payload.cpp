#include "payload.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace bench {
namespace {

constexpr std::size_t cache_line = 64;
constexpr std::size_t distinct_bytes = 8 * MiB;  // above this, messages of a window share slots
constexpr std::size_t word = sizeof(std::uint64_t);

Side source_of(Test stream) {
    return stream == Test::read || stream == Test::cross_memory ? Side::follower : Side::leader;
}

// Differs from word to word, so that a segment in the wrong place shows.
std::uint64_t word_at(std::uint64_t pattern, std::size_t offset) {
    const std::uint64_t spread = (pattern + offset) * 0x9e3779b97f4a7c15;
    return spread ^ (spread >> 32);
}

void fill(std::span<std::byte> buffer, std::uint64_t pattern, std::uint64_t flipped_bits) {
    std::size_t offset = 0;
    for (; offset + word <= buffer.size(); offset += word) {
        const std::uint64_t value = word_at(pattern, offset) ^ flipped_bits;
        std::memcpy(buffer.data() + offset, &value, word);
    }
    const std::uint64_t tail = word_at(pattern, offset) ^ flipped_bits;
    std::memcpy(buffer.data() + offset, &tail, buffer.size() - offset);
}

bool holds(std::span<const std::byte> buffer, std::uint64_t pattern) {
    std::size_t offset = 0;
    for (; offset + word <= buffer.size(); offset += word) {
        const std::uint64_t value = word_at(pattern, offset);
        if (std::memcmp(buffer.data() + offset, &value, word) != 0) return false;
    }
    const std::uint64_t tail = word_at(pattern, offset);
    return std::memcmp(buffer.data() + offset, &tail, buffer.size() - offset) == 0;
}

}  // namespace

Payload::Payload(Side side, const Job& job)
    : side_(side),
      sends_(is_round_trip(job.test) || side == source_of(job.test)),
      receives_(is_round_trip(job.test) || !sends_),
      messages_per_iteration_(is_round_trip(job.test) ? 1 : window),
      size_(job.size),
      stride_((std::max<std::size_t>(size_, 1) + cache_line - 1) / cache_line * cache_line),
      timed_slots_(std::bit_ceil(job.cold_bytes / stride_)),
      distinct_slots_(std::bit_floor(std::clamp<std::size_t>(distinct_bytes / stride_, 1, window))),
      half_((timed_slots_ + distinct_slots_) * stride_),
      memory_(static_cast<std::byte*>(std::malloc(2 * half_))),
      slot_mask_(timed_slots_ - 1) {
    if (!memory_) throw ExitError(Exit::failed, "cannot allocate " + format_size(2 * half_));
    lay(timed_slots_);
}

std::uint64_t Payload::pattern_of(Side sender, std::uint64_t message) const {
    const std::uint64_t slot = seed_ == 0 ? 0 : message;
    return ((seed_ * window + slot) * 2 + (sender == Side::leader ? 1 : 0) + 1) * 2 * max_size;
}

void Payload::lay(std::uint64_t messages) {
    for (std::uint64_t message = 0; message < messages; ++message) {
        if (sends_) fill(outgoing(message), pattern_of(side_, message), 0);
        if (receives_)
            fill(incoming(message), pattern_of(opposite(side_), message), ~0ULL);  // every bit starts wrong
    }
}

// Timed batches have slots of their own and never change their pattern. Writes are unordered and injected
// ones unconfirmed, so a late one could otherwise spoil the next batch's check. Those slots are laid again
// after their use and not before it, which would warm them.
void Payload::prepare(const Batch& batch) {
    if (seed_ == 0) lay(slots_used_);
    seed_ = batch.seed;
    if (seed_ == 0) {
        const std::uint64_t messages = batch.iterations * messages_per_iteration_;
        first_slot_ = 0;
        slot_mask_ = timed_slots_ - 1;
        cursor_ = std::exchange(timed_messages_, timed_messages_ + messages);
        slots_used_ = std::clamp<std::uint64_t>(messages, 1, timed_slots_);
    } else {
        first_slot_ = timed_slots_;
        slot_mask_ = distinct_slots_ - 1;
        cursor_ = 0;
        lay(slots_used_ = distinct_slots_);
    }
}

bool Payload::arrived_intact() const {
    for (std::uint64_t message = 0; receives_ && message < slots_used_; ++message)
        if (!holds(incoming(message), pattern_of(opposite(side_), message))) return false;
    return true;
}

}  // namespace bench
