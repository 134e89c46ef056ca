// One side's buffers, and the patterns that prove what arrived in them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>

#include "job.hpp"

namespace bench {

// A stretch of work that the leader orders. Patterns are laid before it and checked after it.
struct Batch {
    std::uint64_t iterations = 0;  // round trips or windows; none means that the run is over
    // Zero for a timed batch, whose messages all use one buffer so that it stays in the cache, unless the job
    // is cold. Any other value gives each message a buffer and a pattern of its own.
    std::uint64_t seed = 0;
};

class Payload {
public:
    Payload(Side side, const Job& job);

    void prepare(const Batch& batch);
    bool arrived_intact() const;

    std::span<std::byte> memory() const { return {memory_.get(), 2 * half_}; }
    std::span<std::byte> outgoing(std::uint64_t message) const { return at(outgoing_offset(message)); }
    std::span<std::byte> incoming(std::uint64_t message) const { return at(incoming_offset(message)); }

    // Both sides have the same layout, so these also address the partner's memory.
    std::size_t outgoing_offset(std::uint64_t message) const {
        return (first_slot_ + ((cursor_ + message) & slot_mask_)) * stride_;
    }
    std::size_t incoming_offset(std::uint64_t message) const { return half_ + outgoing_offset(message); }

private:
    struct Free {
        void operator()(std::byte* memory) const { std::free(memory); }
    };

    std::span<std::byte> at(std::size_t offset) const { return {memory_.get() + offset, size_}; }
    std::uint64_t pattern_of(Side sender, std::uint64_t message) const;
    void lay(std::uint64_t messages);

    Side side_;
    bool sends_;
    bool receives_;
    std::uint64_t messages_per_iteration_;
    std::size_t size_;
    std::size_t stride_;
    std::size_t timed_slots_;  // these two are powers of two
    std::size_t distinct_slots_;
    std::size_t half_;
    std::unique_ptr<std::byte, Free> memory_;

    std::uint64_t seed_ = 0;
    std::size_t first_slot_ = 0;
    std::size_t slot_mask_ = 0;
    std::uint64_t cursor_ = 0;      // the slot of the batch's first message
    std::uint64_t slots_used_ = 0;  // by the batch
    std::uint64_t timed_messages_ = 0;
};

}  // namespace bench
