// A program's scattered memory, seen as one run of bytes. Every access to such memory goes through here,
// since any part of it may be an accelerator's.
#pragma once

#include <algorithm>
#include <atomic>
#include <cassert>

#include "base/bytes.hpp"
#include "memory/accelerator.hpp"

namespace srd {

// Another thread that sees a byte also sees those before it, which memcpy does not promise. Each aligned word
// is stored whole, so a program that polls one never sees half of it.
inline void copy_ascending(std::byte* to, Bytes from) {
    const auto store_front = [&]<class Word>(Word word) {
        if (from.size() < sizeof word || reinterpret_cast<std::uintptr_t>(to) % sizeof word != 0)
            return false;
        std::atomic_ref(*reinterpret_cast<Word*>(to)).store(*take<Word>(from), std::memory_order_release);
        to += sizeof word;
        return true;
    };
    while (!from.empty()) {
        if (!store_front(std::uint64_t{}) && !store_front(std::uint32_t{}) && !store_front(std::uint16_t{}))
            store_front(std::uint8_t{});
    }
}

class Buffers {
public:
    static constexpr std::size_t max_parts = 4;

    struct Part {
        std::byte* start;
        std::size_t size;
        const MemoryOwner* owner;  // its descriptor, which need be valid only if some part is accelerated
    };

    Buffers() { parts_[0] = {}; }
    Buffers(const Buffers& other)
        : size_(other.size_), accelerator_(other.accelerator_), count_(other.count_) {
        parts_[0] = {other.parts_[0].start, other.parts_[0].size, other.parts_[0].owner};
        if (count_ > 1) [[unlikely]]
            std::copy_n(other.parts_ + 1, count_ - 1, parts_ + 1);
    }
    Buffers& operator=(const Buffers&) = default;
    Buffers(const void* start, std::size_t size) { add(start, size); }

    void add(const void* start, std::size_t size, const MemoryOwner* owner = nullptr) {
        assert(count_ < max_parts);
        parts_[count_++] = {static_cast<std::byte*>(const_cast<void*>(start)), size, owner};
        size_ += size;
    }
    // For buffers whose descriptors are all valid or null: looks at what they say.
    void find_accelerator() {
        for (const Part& part : parts()) {
            if (part.owner && part.owner->accelerator) accelerator_ = part.owner->accelerator;
        }
    }

    std::size_t size() const { return size_; }
    std::span<const Part> parts() const { return {parts_, count_}; }
    // Of the first part, if there is one.
    std::byte* start() const { return parts_[0].start; }
    const MemoryOwner* owner() const { return parts_[0].owner; }
    // At most one range of host memory, as nearly all are. Only then is plain() valid.
    bool is_plain() const { return count_ <= 1 && !accelerator_; }
    MutableBytes plain() const { return {start(), size_}; }
    // One that holds some part; null if all is host memory.
    Accelerator* accelerator() const { return accelerator_; }
    bool belongs_to(const MemoryOwner& owner) const {
        return std::any_of(parts_, parts_ + count_,
                           [&](const Part& part) { return part.owner == &owner && part.size > 0; });
    }

    // Of buffers in one part.
    Buffers slice(std::size_t offset, std::size_t size) const {
        Buffers slice;
        slice.add(parts_[0].start + offset, size, parts_[0].owner);
        slice.accelerator_ = accelerator_;
        return slice;
    }

    // The addresses that are contiguous from `offset` on; empty past the end.
    MutableBytes contiguous_at(std::size_t offset) const {
        const Part run = run_at(offset);
        return {run.start, run.size};
    }

    // These fail only if an accelerator's copy does. Bytes past the end are dropped.
    [[nodiscard]] bool read(std::size_t offset, MutableBytes into) const;
    [[nodiscard]] bool write(std::size_t offset, Bytes from) const;
    // In host memory, as copy_ascending().
    [[nodiscard]] bool write_ascending(Bytes from) const;

    Accelerator* holder_of(const Part& part) const {
        return accelerator_ && part.owner ? part.owner->accelerator : nullptr;
    }

    // The rest of the part that holds byte `offset`; empty past the end.
    Part run_at(std::size_t offset) const {
        for (const Part& part : parts()) {
            if (offset < part.size) return {part.start + offset, part.size - offset, part.owner};
            offset -= part.size;
        }
        return {};
    }

private:
    std::size_t size_ = 0;
    Accelerator* accelerator_ = nullptr;
    std::size_t count_ = 0;
    Part parts_[max_parts];  // the first is always set, and unused others never
};

}  // namespace srd
