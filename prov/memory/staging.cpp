#include "memory/staging.hpp"

namespace srd {

bool Staging::read_staged(const Buffers& buffers, std::size_t offset, MutableBytes into,
                          std::size_t end) try {
    const bool last = offset + into.size() == end;
    if (last && chunks_.empty()) return buffers.read(offset, into);
    if (chunks_.empty() ||
        !fits_within(offset - chunks_.front().start, into.size(), chunks_.front().bytes.size())) {
        chunks_.clear();
        if (!buffers.read(offset, chunks_.emplace_front(*buffers.engine(), offset, end).bytes)) return false;
    }
    const Chunk& chunk = chunks_.front();
    copy_bytes(into.data(), chunk.bytes.data() + (offset - chunk.start), into.size());
    if (last) chunks_.clear();
    return true;
} catch (const std::exception&) {
    return false;
}

// Null without the memory, and from then on: a chunk must see all of its bytes.
Staging::Chunk* Staging::add_chunk(const Buffers& buffers, std::size_t start, std::size_t end) try {
    return unbuffered_ ? nullptr : &chunks_.emplace_front(*buffers.engine(), start, end);
} catch (const std::exception&) {
    unbuffered_ = true;
    return nullptr;
}

bool Staging::write_staged(const Buffers& buffers, std::size_t offset, Bytes from, std::size_t end) try {
    if (offset < begin_) return false;
    if (offset == begin_ && offset + from.size() >= end) return buffers.write(offset, from);
    bool landed = true;
    while (!from.empty() && offset < end) {
        const std::size_t start = offset - (offset - begin_) % CopyEngine::bounce_size;
        const auto is_wanted = [start](const Chunk& other) { return other.start == start; };
        const auto found = std::find_if(chunks_.begin(), chunks_.end(), is_wanted);
        Chunk* const chunk = found != chunks_.end() ? &*found : add_chunk(buffers, start, end);

        const std::size_t size =
            std::min(from.size(), std::min(start + CopyEngine::bounce_size, end) - offset);
        if (chunk)
            copy_bytes(chunk->bytes.data() + (offset - start), from.data(), size);
        else
            landed &= buffers.write(offset, from.first(size));
        from = from.subspan(size);
        offset += size;
        if (!chunk || (chunk->filled += size) < chunk->bytes.size()) continue;
        landed &= buffers.write(start, chunk->bytes);
        chunks_.remove_if(is_wanted);
    }
    return landed;
} catch (const std::exception&) {
    return false;
}

}  // namespace srd
