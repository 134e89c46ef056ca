#include "memory/buffers.hpp"

namespace srd {
namespace {

template <class Visit>
bool for_each_run(const Buffers& buffers, std::size_t offset, std::size_t length, Visit visit) {
    for (std::size_t done = 0; done < length;) {
        Slice run = buffers.slice_at(offset + done);
        if (run.size == 0) break;
        run.size = std::min(run.size, length - done);
        if (!visit(run, done)) return false;
        done += run.size;
    }
    return true;
}

}  // namespace

bool Buffers::read(std::size_t offset, MutableBytes into) const {
    return for_each_run(*this, offset, into.size(), [&](const Slice& run, std::size_t done) {
        if (Accelerator* holder = holder_of(run)) [[unlikely]]
            return holder->copy_out(into.subspan(done, run.size), run.start);
        copy_bytes(into.data() + done, run.start, run.size);
        return true;
    });
}

bool Buffers::scatter(std::size_t offset, Bytes from) const {
    return for_each_run(*this, offset, from.size(), [&](const Slice& run, std::size_t done) {
        if (Accelerator* holder = holder_of(run)) [[unlikely]]
            return holder->copy_in(run.start, from.subspan(done, run.size));
        copy_bytes(run.start, from.data() + done, run.size);
        return true;
    });
}

bool Buffers::write_ascending(Bytes from) const {
    if (accelerator_) return write(0, from);
    return for_each_run(*this, 0, from.size(), [&](const Slice& run, std::size_t done) {
        copy_ascending(run.start, from.subspan(done, run.size));
        return true;
    });
}

}  // namespace srd
