// A program's scattered memory, seen as one run of bytes. Every access to such memory goes through here,
// since any part of it may be an accelerator's.
#pragma once

#include <algorithm>

#include "base/bytes.hpp"
#include "base/inline_vector.hpp"
#include "memory/accelerator.hpp"

namespace srd {

class Buffers {
public:
    static constexpr std::size_t max_parts = 4;

    struct Part {
        std::byte* start;
        std::size_t size;
        const MemoryOwner* owner;  // its descriptor, which need be valid only if some part is accelerated
    };

    Buffers() {}
    Buffers(const Buffers& other) : accelerator_(other.accelerator_) {
        for (const Part& part : other.parts_) add(part.start, part.size, part.owner);
    }
    Buffers& operator=(const Buffers&) = default;
    Buffers(const void* start, std::size_t size) { add(start, size); }

    void add(const void* start, std::size_t size, const MemoryOwner* owner = nullptr) {
        parts_.push_back({static_cast<std::byte*>(const_cast<void*>(start)), size, owner});
        size_ += size;
    }
    // For buffers whose descriptors are all valid or null: looks at what they say.
    void find_accelerator() {
        for (const Part& part : parts_) {
            if (part.owner && part.owner->accelerator) accelerator_ = part.owner->accelerator;
        }
    }

    std::size_t size() const { return size_; }
    const InlineVector<Part, max_parts>& parts() const { return parts_; }
    std::byte* start() const { return parts_.empty() ? nullptr : parts_[0].start; }
    // One that holds some part; null if all is host memory.
    Accelerator* accelerator() const { return accelerator_; }
    bool belongs_to(const MemoryOwner& owner) const {
        return std::any_of(parts_.begin(), parts_.end(),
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
    [[nodiscard]] bool read(std::size_t offset, MutableBytes into) const {
        return for_each_run(offset, into.size(), [&](const Part& run, std::size_t done) {
            if (Accelerator* holder = holder_of(run)) [[unlikely]]
                return holder->copy_out(into.subspan(done, run.size), run.start);
            copy_bytes(into.data() + done, run.start, run.size);
            return true;
        });
    }
    [[nodiscard]] bool write(std::size_t offset, Bytes from) const {
        return for_each_run(offset, from.size(), [&](const Part& run, std::size_t done) {
            if (Accelerator* holder = holder_of(run)) [[unlikely]]
                return holder->copy_in(run.start, from.subspan(done, run.size));
            copy_bytes(run.start, from.data() + done, run.size);
            return true;
        });
    }
    // In host memory, another thread that sees a byte also sees those before it, which memcpy does not
    // promise.
    [[nodiscard]] bool write_ascending(Bytes from) const;

    Accelerator* holder_of(const Part& part) const {
        return accelerator_ && part.owner ? part.owner->accelerator : nullptr;
    }

    // The rest of the part that holds byte `offset`; empty past the end.
    Part run_at(std::size_t offset) const {
        for (const Part& part : parts_) {
            if (offset < part.size) return {part.start + offset, part.size - offset, part.owner};
            offset -= part.size;
        }
        return {};
    }

private:
    template <class Visit>
    bool for_each_run(std::size_t offset, std::size_t length, Visit visit) const {
        for (std::size_t done = 0; done < length;) {
            Part run = run_at(offset + done);
            if (run.size == 0) break;
            run.size = std::min(run.size, length - done);
            if (!visit(run, done)) return false;
            done += run.size;
        }
        return true;
    }

    std::size_t size_ = 0;
    Accelerator* accelerator_ = nullptr;
    InlineVector<Part, max_parts> parts_;
};

}  // namespace srd
