#include "payload.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace bench {
namespace {

constexpr std::size_t cache_line = 64;
constexpr std::size_t distinct_bytes = 8 * MiB;  // above this, messages of a window share slots
constexpr std::size_t word = sizeof(std::uint64_t);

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

Payload::Payload(Side side, std::size_t size)
    : side_(side),
      size_(size),
      stride_((std::max<std::size_t>(size, 1) + cache_line - 1) / cache_line * cache_line),
      distinct_slots_(std::bit_floor(std::clamp<std::size_t>(distinct_bytes / stride_, 1, window))),
      half_((1 + distinct_slots_) * stride_),
      memory_(static_cast<std::byte*>(std::malloc(2 * half_))) {
    if (!memory_) throw ExitError(Exit::failed, "cannot allocate " + format_size(2 * half_));
}

std::uint64_t Payload::pattern_of(Side sender, std::uint64_t slot) const {
    return ((seed_ * window + slot) * 2 + (sender == Side::leader ? 1 : 0) + 1) * 2 * max_size;
}

// Timed batches have slot 0 to themselves and never change its pattern. Writes are unordered and
// injected ones unconfirmed, so a late one could otherwise spoil the next batch's check.
void Payload::prepare(const Batch& batch) {
    seed_ = batch.seed;
    first_slot_ = seed_ == 0 ? 0 : 1;
    slot_mask_ = seed_ == 0 ? 0 : distinct_slots_ - 1;
    for (std::size_t slot = 0; slot <= slot_mask_; ++slot) {
        fill(outgoing(slot), pattern_of(side_, slot), 0);
        fill(incoming(slot), pattern_of(opposite(side_), slot), ~0ULL);  // every bit starts wrong
    }
}

bool Payload::arrived_intact() const {
    for (std::size_t slot = 0; slot <= slot_mask_; ++slot)
        if (!holds(incoming(slot), pattern_of(opposite(side_), slot))) return false;
    return true;
}

}  // namespace bench
