// A ring of variable-length records with one writer and one reader, in different processes.
//
// A record starts on a cache line with a word that holds its size and a stamp of its position. The reader
// polls that word, so a small packet crosses in one line, and a writer that dies mid-record has published
// nothing. Neither side trusts the other: every position and size is private or checked.
//
// The word may also say that the packet starts some bytes late. That skew lines a long payload up with the
// cache lines, so that it can be stored in whole ones (shm/copier.hpp).
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "base/bytes.hpp"

namespace srd {

// More than a core's own cache. A line has left the reader's by its next lap, so the writer need not take it
// from there, which on some CPUs halves its speed.
inline constexpr std::size_t ring_capacity = MiB;
// A writer that turns back at one of these never touches the rest, which then takes no memory.
inline constexpr std::size_t narrow_ring_capacity = 32 * KiB, wide_ring_capacity = 256 * KiB;

struct RingControl {
    // Two lines apart, since CPUs fetch lines in pairs.
    alignas(2 * cache_line) std::atomic<std::uint64_t> consumed;
};

namespace record {

using Word = std::uint64_t;
inline constexpr std::size_t header_size = sizeof(Word);
inline constexpr unsigned skew_shift = 24;                  // within the size's half of the word
inline constexpr std::uint32_t skip_to_start = UINT32_MAX;  // in place of a size

constexpr std::uint32_t stamp(std::uint64_t position) { return static_cast<std::uint32_t>(position) | 1; }
constexpr std::size_t footprint(std::size_t size) { return round_up(header_size + size, cache_line); }

inline std::atomic_ref<Word> word_at(std::byte* start) {
    return std::atomic_ref(*reinterpret_cast<Word*>(start));
}
inline std::atomic_ref<Word> word_at(std::byte* ring, std::uint64_t position) {
    return word_at(ring + position % ring_capacity);
}

// Where the next record starts. Its stamp is kept beside it, since each record and each poll needs that.
class Cursor {
public:
    Cursor() = default;
    explicit Cursor(std::byte* ring) : at_(ring), ring_(ring) {}

    std::byte* at() const { return at_; }
    std::byte* ring() const { return ring_; }
    std::size_t offset() const { return at_ - ring_; }
    std::uint64_t position() const { return lap_ + offset(); }
    bool is_published(Word word) const { return static_cast<std::uint32_t>(word >> 32) == stamp_; }
    Word stamped(std::uint32_t extent) const { return Word{stamp_} << 32 | extent; }

    // Within this lap.
    void advance(std::size_t footprint) {
        at_ += footprint;
        stamp_ += static_cast<std::uint32_t>(footprint);
    }
    void move_to(std::uint64_t position) {
        at_ = ring_ + position % ring_capacity;
        lap_ = position - position % ring_capacity;
        stamp_ = stamp(position);
    }

private:
    std::byte* at_ = nullptr;
    std::uint32_t stamp_ = stamp(0);
    std::byte* ring_ = nullptr;
    std::uint64_t lap_ = 0;  // the position at which it began
};

}  // namespace record

class RingWriter {
public:
    // A payload of a power of two fits with its headers and any skew.
    static constexpr std::size_t headroom = 3 * cache_line - record::header_size;
    static constexpr std::size_t largest_packet = 16 * KiB + headroom;
    // Unless it must be longer. Several then fit in the ring, so that the two sides can copy at the same
    // time.
    static constexpr std::size_t largest_narrow_packet = 4 * KiB + headroom;

    RingWriter() = default;
    RingWriter(std::byte* ring, const RingControl& control) : next_(ring), control_(&control) {}

    bool wide() const { return limit_ > narrow_ring_capacity; }
    void widen(std::size_t capacity) { limit_ = std::max(limit_, capacity); }
    // Once all is consumed. Gives the memory that is no longer needed, which may be zeroed.
    MutableBytes narrow() {
        limit_ = narrow_ring_capacity;
        forget_room();
        return {next_.ring() + limit_, ring_capacity - limit_};
    }

    // The skew that starts a packet where `address` lies in its cache line.
    static std::size_t skew_to_match(std::uintptr_t address) {
        return (address - record::header_size) % cache_line;
    }

    MutableBytes reserve(std::size_t least, std::size_t most, std::size_t skew = 0) {
        const std::size_t largest = wide() ? largest_packet : largest_narrow_packet;
        const std::size_t size = std::max(least, std::min(most, largest - skew));
        const std::size_t footprint = record::footprint(skew + size);
        forget_room();
        if (next_.offset() + footprint >= limit_ && !skip_to_start()) return {};
        if (!has_room(footprint)) return {};
        known_end_ = reinterpret_cast<std::uintptr_t>(next_.at()) +
                     std::min(limit_ - next_.offset(), consumed_ + ring_capacity - position());
        skew_ = skew;
        __builtin_prefetch(next_.at() + footprint);  // which publishing reads
        return {next_.at() + record::header_size + skew, size};
    }
    void commit(std::size_t size) {
        publish(static_cast<std::uint32_t>(skew_ << record::skew_shift | size),
                record::footprint(skew_ + size));
    }

    // The same for a short packet, within the room that reserve() last found to be free.
    [[gnu::always_inline]] MutableBytes reserve_known(std::size_t size) const {
        if (reinterpret_cast<std::uintptr_t>(next_.at()) + record::footprint(size) >= known_end_) [[unlikely]]
            return {};
        return {next_.at() + record::header_size, size};
    }
    [[gnu::always_inline]] void commit_known(std::size_t size) {
        publish(static_cast<std::uint32_t>(size), record::footprint(size));
    }
    void forget_room() { known_end_ = 0; }

    // The next record may well be alone.
    void end_burst() { lookahead_ = 0; }

    std::uint64_t position() const { return next_.position(); }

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
    void read_consumed() {
        consumed_ = std::clamp(control_->consumed.load(std::memory_order_acquire), consumed_, position());
    }

    // One line more than the record, since publishing may write the word that follows it.
    bool has_room(std::size_t footprint) {
        const std::uint64_t end = position() + footprint + cache_line;
        return end <= ring_capacity || consumed(end - ring_capacity);
    }

    bool skip_to_start() {
        const std::size_t rest = ring_capacity - next_.offset();
        if (!has_room(rest)) return false;
        const record::Cursor skip = next_;
        next_.move_to(position() + rest);
        publish(skip.at(), skip.stamped(record::skip_to_start));
        return true;
    }

    [[gnu::always_inline]] void publish(std::uint32_t extent, std::size_t footprint) {
        std::byte* const start = next_.at();
        const record::Word word = next_.stamped(extent);
        next_.advance(footprint);
        publish(start, word);
        // In a burst, owning the lines ahead keeps the CPU's store queue from filling behind each record.
        // After a lone record it would only make the reader's next look a miss.
        const std::uintptr_t ahead =
            reinterpret_cast<std::uintptr_t>(start) + std::exchange(lookahead_, 6 * cache_line);
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 1);
    }

    [[gnu::always_inline]] void publish(std::byte* start, record::Word word) {
        // An old payload could pass for the next record. Clearing only then leaves that line in the reader's
        // cache.
        const record::Cursor next = next_;
        const auto next_word = record::word_at(next.at());
        if (rarely(next.is_published(next_word.load(std::memory_order_relaxed))))
            next_word.store(0, std::memory_order_relaxed);
        record::word_at(start).store(word, std::memory_order_release);
    }

    record::Cursor next_;
    std::uintptr_t known_end_ = 0;
    std::size_t lookahead_ = 0;
    const RingControl* control_ = nullptr;
    std::size_t skew_ = 0;  // of what was last reserved
    std::uint64_t consumed_ = 0;
    std::uint64_t reported_ = 0;
    std::size_t limit_ = narrow_ring_capacity;
};

class RingReader {
public:
    enum class Found { nothing, packet, skip, corruption };

    RingReader() = default;
    RingReader(std::byte* ring, RingControl& control) : next_(ring), control_(&control) {}

    bool ready() const {
        return next_.is_published(record::word_at(next_.at()).load(std::memory_order_relaxed));
    }

    // Moves past the next record. A packet stays valid until release().
    Found next(Bytes& packet) {
        const record::Word word = record::word_at(next_.at()).load(std::memory_order_acquire);
        if (!next_.is_published(word)) return Found::nothing;
        const auto extent = static_cast<std::uint32_t>(word);
        const std::size_t size = extent % (1U << record::skew_shift), skew = extent >> record::skew_shift;
        const std::size_t footprint = record::footprint(skew + size), rest = ring_capacity - next_.offset();
        if (footprint > rest) [[unlikely]] {
            if (extent != record::skip_to_start) return Found::corruption;
            next_.move_to(position() + rest);
            return Found::skip;
        }
        packet = {next_.at() + record::header_size + skew, size};
        // So that its first lines, and the next record's, cross while its headers are being read.
        for (std::size_t at = cache_line; at < std::min(footprint, 2 * KiB); at += cache_line)
            __builtin_prefetch(next_.at() + at);
        next_.move_to(position() + footprint);
        __builtin_prefetch(next_.at());
        return Found::packet;
    }

    // Gives `take` the packets that are ready, have no skew and lie within `span` bytes from here, for as
    // long as it takes them. It releases those.
    [[gnu::always_inline]] void take_plain(std::size_t span, auto take) {
        record::Cursor next = next_;
        // The last line is left to next(), which can turn back.
        const std::uintptr_t end = reinterpret_cast<std::uintptr_t>(next.at()) +
                                   std::min(span, ring_capacity - cache_line - next.offset());
        for (;;) {
            const record::Word word = record::word_at(next.at()).load(std::memory_order_acquire);
            const std::size_t size = static_cast<std::uint32_t>(word), footprint = record::footprint(size);
            if (!next.is_published(word) || reinterpret_cast<std::uintptr_t>(next.at()) + footprint > end)
                [[unlikely]]
                break;
            if (!take(Bytes(next.at() + record::header_size, size))) [[unlikely]]
                break;
            next.advance(footprint);
        }
        if (next.at() == next_.at()) return;
        next_.advance(next.at() - next_.at());
        release();
    }

    void release() { control_->consumed.store(position(), std::memory_order_release); }
    // In place of release(), to have the record come again. A writer that forges the place harms only itself.
    void put_back() {
        const std::uint64_t released = control_->consumed.load(std::memory_order_relaxed);
        next_.move_to(position() - std::min(position() - released, ring_capacity) / cache_line * cache_line);
    }

    // From now on it finds nothing, which costs next() no test.
    void stop() {
        static constinit record::Word unpublished = 0;
        next_ = record::Cursor(reinterpret_cast<std::byte*>(&unpublished));
    }

    std::uint64_t position() const { return next_.position(); }

private:
    record::Cursor next_;
    RingControl* control_ = nullptr;
};

}  // namespace srd
