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
    if (from.size() == sizeof(std::uint64_t) && store_front(std::uint64_t{})) return;
    while (!from.empty()) {
        if (!store_front(std::uint64_t{}) && !store_front(std::uint32_t{}) && !store_front(std::uint16_t{}))
            store_front(std::uint8_t{});
    }
}

// What small transfers inline goes by index and takes no address, so that the compiler can keep it in
// registers.
class Buffers {
public:
    static constexpr std::size_t max_parts = 4;

    Buffers() { parts_[0] = {}; }
    Buffers(const Buffers& other)
        : size_(other.size_),
          accelerator_(other.accelerator_),
          count_(other.count_),
          trusted_(other.trusted_) {
        parts_[0] = {other.parts_[0].start, other.parts_[0].size, other.parts_[0].owner};
        for (std::size_t index = 1; index < count_; ++index) parts_[index] = other.parts_[index];
    }
    Buffers& operator=(const Buffers&) = default;
    Buffers(const void* start, std::size_t size) {
        add({static_cast<std::byte*>(const_cast<void*>(start)), size, nullptr});
    }

    void add(const Slice& part) {
        assert(count_ < max_parts);
        parts_[count_++] = {part.start, part.size, part.owner};
        size_ += part.size;
    }
    // Older programs may leave a descriptor unset, so until it is trusted an owner is only ever compared.
    void trust_owners(bool trusted) { trusted_ = trusted; }
    // For buffers whose owners are all valid or null: trusts them, and looks at what they say.
    void find_accelerator() {
        trusted_ = true;
        for (std::size_t index = 0; index < count_; ++index) {
            const MemoryOwner* const owner = parts_[index].owner;
            if (owner && owner->accelerator) accelerator_ = owner->accelerator;
        }
    }

    std::size_t size() const { return size_; }
    std::size_t count() const { return count_; }
    std::span<const Slice> parts() const { return {parts_, count_}; }
    // Of the first part, if there is one.
    std::byte* start() const { return parts_[0].start; }
    // At most one range of host memory, as nearly all are. Only then is plain() valid.
    bool is_plain() const { return count_ <= 1 && !accelerator_; }
    MutableBytes plain() const { return {start(), size_}; }
    Slice plain_slice() const { return {start(), size_, trusted_ ? parts_[0].owner : nullptr}; }
    // One that holds some part; null if all is host memory.
    Accelerator* accelerator() const { return accelerator_; }
    // That of one such part.
    CopyEngine* engine() const;
    // Whether some part cannot be copied without a call of its accelerator's driver.
    bool need_driver() const;
    bool belongs_to(const MemoryOwner& owner) const {
        return std::any_of(parts_, parts_ + count_,
                           [&](const Slice& part) { return part.owner == &owner && part.size > 0; });
    }
    // The address of their one owner, or one of these.
    static constexpr std::uint64_t no_region = 0, several_regions = 1;
    std::uint64_t region_key() const {
        const MemoryOwner* owner = parts_[0].owner;
        for (std::size_t index = 1; index < count_; ++index) {
            if (!owner) owner = parts_[index].owner;
            if (parts_[index].owner && parts_[index].owner != owner) return several_regions;
        }
        return reinterpret_cast<std::uintptr_t>(owner);
    }

    // Of buffers in one part.
    Buffers part(std::size_t offset, std::size_t size) const {
        Buffers part = *this;
        part.parts_[0] = parts_[0].from(offset).first(size);
        part.size_ = size;
        return part;
    }

    // The rest of the part that holds byte `offset`; empty past the end.
    Slice slice_at(std::size_t offset) const {
        for (const Slice& part : parts()) {
            if (offset < part.size)
                return {part.start + offset, part.size - offset, trusted_ ? part.owner : nullptr};
            offset -= part.size;
        }
        return {};
    }

    // These fail only if an accelerator's copy does. Bytes past the end are dropped.
    [[nodiscard]] bool read(std::size_t offset, MutableBytes into) const;
    [[nodiscard]] bool write(std::size_t offset, Bytes from) const {
        if (!is_plain() || !fits_within(offset, from.size(), size_)) return scatter(offset, from);
        copy_bytes(start() + offset, from.data(), from.size());
        return true;
    }
    // In host memory, as copy_ascending().
    [[nodiscard]] bool write_ascending(Bytes from) const;

    Accelerator* holder_of(const Slice& part) const { return accelerator_ ? part.accelerator() : nullptr; }

private:
    bool scatter(std::size_t offset, Bytes from) const;

    std::size_t size_ = 0;
    Accelerator* accelerator_ = nullptr;
    std::uint32_t count_ = 0;
    bool trusted_ = false;
    Slice parts_[max_parts];  // the first is always set, and unused others never
};

}  // namespace srd
