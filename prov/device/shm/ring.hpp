// A ring of variable-length records with one writer and one reader, in different processes.
//
// A record starts on a cache line with a word that holds its size and a stamp of its position. The reader
// polls that word, so a small packet crosses in one line, and a writer that dies mid-record has published
// nothing. Neither side trusts the other: every position and size is private or checked.
//
// The word may also say that the packet starts some bytes late. That skew gives a long payload the same place
// in its cache lines as its source has, and the CPU then writes whole lines without first fetching them from
// the reader's core, which can be four times as fast.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "base/bytes.hpp"

namespace srd::shm {

inline constexpr std::size_t ring_capacity = 256 * KiB;
// A writer that turns back here never touches the rest, which then takes no memory.
inline constexpr std::size_t narrow_ring_capacity = 32 * KiB;

struct RingControl {
    // Two lines apart, since CPUs fetch lines in pairs.
    alignas(2 * cache_line) std::atomic<std::uint64_t> consumed;
};

namespace record {

using Word = std::uint64_t;
inline constexpr std::size_t header_size = sizeof(Word);
inline constexpr unsigned skew_shift = 24;                  // within the size's half of the word
inline constexpr std::uint32_t skip_to_start = UINT32_MAX;  // in place of a size

constexpr std::uint32_t stamp(std::uint64_t position) {
    return static_cast<std::uint32_t>(position / cache_line) | 1U << 31;
}
constexpr bool published(Word word, std::uint64_t position) { return word >> 32 == stamp(position); }
constexpr std::size_t footprint(std::size_t size) { return round_up(header_size + size, cache_line); }

inline std::atomic_ref<Word> word_at(std::byte* ring, std::uint64_t position) {
    return std::atomic_ref(*reinterpret_cast<Word*>(ring + position % ring_capacity));
}

}  // namespace record

class RingWriter {
public:
    // Several fit in the ring, so that the two sides can copy at the same time.
    static constexpr std::size_t largest_narrow_packet = narrow_ring_capacity / 4 - record::header_size;
    static constexpr std::size_t largest_wide_packet = 32 * KiB - record::header_size;

    RingWriter() = default;
    RingWriter(std::byte* ring, const RingControl& control) : ring_(ring), control_(&control) {}

    bool wide() const { return limit_ == ring_capacity; }
    void widen() { limit_ = ring_capacity; }
    // Once all is consumed. Gives the memory that is no longer needed, which may be zeroed.
    MutableBytes narrow() {
        limit_ = narrow_ring_capacity;
        return {ring_ + limit_, ring_capacity - limit_};
    }

    // The skew that starts a packet where `address` lies in its cache line.
    static std::size_t skew_to_match(std::uintptr_t address) {
        return (address - record::header_size) % cache_line;
    }

    MutableBytes reserve(std::size_t least, std::size_t most, std::size_t skew = 0) {
        const std::size_t largest = wide() ? largest_wide_packet : largest_narrow_packet;
        const std::size_t size = std::max(least, std::min(most, largest - skew));
        const std::size_t footprint = record::footprint(skew + size);
        if (position_ % ring_capacity + footprint >= limit_ && !skip_to_start()) return {};
        if (!has_room(footprint)) return {};
        clear_until_ = std::min(position_ - position_ % ring_capacity + limit_, consumed_ + ring_capacity);
        skew_ = skew;
        return {next_packet() + skew, size};
    }

    // After a commit: room that is known to be free from what reserve() last found, and need not be reserved.
    MutableBytes clear_room() const {
        const auto clear =
            static_cast<std::int64_t>(clear_until_ - position_ - cache_line - record::header_size);
        return {next_packet(),
                static_cast<std::size_t>(std::clamp<std::int64_t>(clear, 0, largest_narrow_packet))};
    }

    void commit(std::size_t size) {
        const std::size_t skew = std::exchange(skew_, 0);
        publish(static_cast<std::uint32_t>(skew << record::skew_shift | size),
                position_ + record::footprint(skew + size));
    }

    // In a burst, owning the lines ahead keeps the CPU's store queue from filling behind each record. After a
    // lone record it would only make the reader's next look a miss.
    void prefetch_ahead() const {
        __builtin_prefetch(ring_ + (position_ + 6 * cache_line) % ring_capacity, 1);
    }

    std::uint64_t position() const { return position_; }

    // Reading `consumed` pulls a line from the other core, so it is done only when the old value will not do.
    bool consumed(std::uint64_t position) {
        if (consumed_ < position) read_consumed();
        return consumed_ >= position;
    }
    // Whether the reader has moved since its last move was noted.
    bool reader_moved() {
        read_consumed();
        return reported_ != consumed_;
    }
    void note_move() { reported_ = consumed_; }

private:
    std::byte* next_packet() const { return ring_ + position_ % ring_capacity + record::header_size; }

    void read_consumed() {
        consumed_ = std::clamp(control_->consumed.load(std::memory_order_acquire), consumed_, position_);
    }

    // One line more than the record, since publish() may write the word that follows it.
    bool has_room(std::size_t footprint) {
        const std::uint64_t end = position_ + footprint + cache_line;
        return end <= ring_capacity || consumed(end - ring_capacity);
    }

    bool skip_to_start() {
        const std::size_t rest = ring_capacity - position_ % ring_capacity;
        if (!has_room(rest)) return false;
        publish(record::skip_to_start, position_ + rest);
        return true;
    }

    void publish(std::uint32_t size, std::uint64_t next) {
        // An old payload could pass for the next record. Clearing only then leaves that line in the reader's
        // cache.
        const auto next_word = record::word_at(ring_, next);
        if (record::published(next_word.load(std::memory_order_relaxed), next)) [[unlikely]]
            next_word.store(0, std::memory_order_relaxed);
        const record::Word word = record::Word{record::stamp(position_)} << 32 | size;
        record::word_at(ring_, position_).store(word, std::memory_order_release);
        position_ = next;
    }

    std::byte* ring_ = nullptr;
    const RingControl* control_ = nullptr;
    std::uint64_t position_ = 0;
    std::uint64_t clear_until_ = 0;
    std::size_t skew_ = 0;  // of what was last reserved
    std::uint64_t consumed_ = 0;
    std::uint64_t reported_ = 0;
    std::size_t limit_ = narrow_ring_capacity;
};

class RingReader {
public:
    enum class Found { nothing, packet, skip, corruption };

    RingReader() = default;
    RingReader(std::byte* ring, RingControl& control) : ring_(ring), control_(&control) {}

    bool ready() const {
        return record::published(record::word_at(ring_, position_).load(std::memory_order_relaxed),
                                 position_);
    }

    // Moves past the next record. A packet stays valid until release().
    Found next(Bytes& packet) {
        const std::uint64_t position = position_;
        const std::size_t offset = position % ring_capacity;
        std::byte* const start = ring_ + offset;
        const record::Word word = record::word_at(ring_, position).load(std::memory_order_acquire);
        if (!record::published(word, position)) return Found::nothing;
        const auto extent = static_cast<std::uint32_t>(word);
        const std::size_t size = extent % (1U << record::skew_shift), skew = extent >> record::skew_shift;
        const std::size_t footprint = record::footprint(skew + size);
        if (offset + footprint > ring_capacity) [[unlikely]] {
            if (extent != record::skip_to_start) return Found::corruption;
            position_ = position + ring_capacity - offset;
            return Found::skip;
        }
        packet = {start + record::header_size + skew, size};
        position_ = position + footprint;
        return Found::packet;
    }

    void prefetch_ahead() const { __builtin_prefetch(ring_ + (position_ + 2 * cache_line) % ring_capacity); }

    void release() { control_->consumed.store(position_, std::memory_order_release); }
    // In place of release(), to have the record come again. A writer that forges the place harms only itself.
    void put_back() {
        const std::uint64_t released = control_->consumed.load(std::memory_order_relaxed);
        position_ -= std::min(position_ - released, ring_capacity) / cache_line * cache_line;
    }

    // From now on it finds nothing, which costs next() no test.
    void stop() {
        static constinit record::Word unpublished = 0;
        ring_ = reinterpret_cast<std::byte*>(&unpublished);
        position_ = 0;
    }

    std::uint64_t position() const { return position_; }

private:
    std::byte* ring_ = nullptr;
    RingControl* control_ = nullptr;
    std::uint64_t position_ = 0;
};

}  // namespace srd::shm
