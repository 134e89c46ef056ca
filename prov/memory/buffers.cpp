#include "memory/buffers.hpp"

namespace srd {
namespace {

template <class Visit>
bool for_each_run(const Buffers& buffers, std::size_t offset, std::size_t length, Visit visit) {
    for (std::size_t done = 0; done < length;) {
        Slice run = buffers.slice_at(offset + done);
        if (run.size == 0) break;
        run.size = std::min(run.size, length - done);
        if (!buffers.accelerator()) run.owner = nullptr;  // so that it is not looked at
        if (!visit(run, done)) return false;
        done += run.size;
    }
    return true;
}

// A message that has come is not lost with the device that was to copy it.
bool copy_by_engine(const Slice& memory, auto copy) {
    CopyEngine& engine = *memory.engine();
    return memory.size == 0 || copy(engine) ||
           (&engine != memory.accelerator() && engine.has_fallback() && copy(*memory.accelerator()));
}

}  // namespace

CopyEngine* Slice::engine() const {
    if (!accelerator()) return nullptr;
    return owner->device && is_registered() ? owner->device : owner->accelerator;
}

bool Slice::read(MutableBytes into) const {
    if (accelerator()) [[unlikely]]
        return copy_by_engine(*this,
                              [&](CopyEngine& engine) { return engine.read(*this, into.first(size)); });
    copy_bytes(into.data(), start, size);
    return true;
}

bool Slice::write(Bytes from) const {
    if (accelerator()) [[unlikely]]
        return copy_by_engine(*this,
                              [&](CopyEngine& engine) { return engine.write(*this, from.first(size)); });
    copy_bytes(start, from.data(), size);
    return true;
}

CopyEngine* Buffers::engine() const {
    for (const Slice& part : parts()) {
        if (holder_of(part)) return part.engine();
    }
    return nullptr;
}

bool Buffers::need_driver() const {
    return std::ranges::any_of(parts(), [&](const Slice& part) {
        return part.size > 0 && holder_of(part) && part.engine()->calls_driver();
    });
}

bool Buffers::read(std::size_t offset, MutableBytes into) const {
    return for_each_run(*this, offset, into.size(),
                        [&](const Slice& run, std::size_t done) { return run.read(into.subspan(done)); });
}

bool Buffers::scatter(std::size_t offset, Bytes from) const {
    return for_each_run(*this, offset, from.size(),
                        [&](const Slice& run, std::size_t done) { return run.write(from.subspan(done)); });
}

bool Buffers::write_ascending(Bytes from) const {
    if (accelerator_) return write(0, from);
    return for_each_run(*this, 0, from.size(), [&](const Slice& run, std::size_t done) {
        copy_ascending(run.start, from.subspan(done, run.size));
        return true;
    });
}

}  // namespace srd
