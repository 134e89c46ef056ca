// A program's scattered memory, seen as one run of bytes. Every access to such memory goes through here.
#pragma once

#include <algorithm>

#include "base/bytes.hpp"
#include "base/inline_vector.hpp"

namespace srd {

class Buffers {
public:
    static constexpr std::size_t max_parts = 4;

    Buffers() {}
    Buffers(const void* start, std::size_t size) { add(start, size); }

    void add(const void* start, std::size_t size) {
        parts_.push_back({static_cast<std::byte*>(const_cast<void*>(start)), size});
        size_ += size;
    }

    std::size_t size() const { return size_; }
    std::size_t parts() const { return parts_.size(); }
    std::byte* start() const { return parts_.empty() ? nullptr : parts_[0].start; }

    // As much as is contiguous from `offset` on; empty past the end.
    MutableBytes contiguous_at(std::size_t offset) const {
        for (const Part& part : parts_) {
            if (offset < part.size) return {part.start + offset, part.size - offset};
            offset -= part.size;
        }
        return {};
    }

    void read(std::size_t offset, MutableBytes into) const {
        for_each_run(offset, into.size(), [&](MutableBytes run, std::size_t done) {
            copy_bytes(into.data() + done, run.data(), run.size());
        });
    }

    // Bytes past the end are dropped.
    void write(std::size_t offset, Bytes from) const {
        for_each_run(offset, from.size(), [&](MutableBytes run, std::size_t done) {
            copy_bytes(run.data(), from.data() + done, run.size());
        });
    }

    // Like write(), but another thread that sees a byte also sees those before it, which memcpy does not
    // promise.
    void write_ascending(std::size_t offset, Bytes from) const;

private:
    struct Part {
        std::byte* start;
        std::size_t size;
    };

    template <class Visit>
    void for_each_run(std::size_t offset, std::size_t length, Visit visit) const {
        for (std::size_t done = 0; done < length;) {
            const MutableBytes run = contiguous_at(offset + done);
            if (run.empty()) return;
            visit(run.first(std::min(run.size(), length - done)), done);
            done += run.size();
        }
    }

    std::size_t size_ = 0;
    InlineVector<Part, max_parts> parts_;
};

}  // namespace srd
