#include "memory/staging.hpp"

namespace srd {

void Staging::borrow(const Buffers& buffers) {
    if (bounce_) return;
    lender_ = buffers.accelerator();
    bounce_ = lender_->borrow_bounce_buffer();
    start_ = size_ = 0;
}

bool Staging::read_staged(const Buffers& buffers, std::size_t offset, MutableBytes into, std::size_t end) {
    const bool last = offset + into.size() == end;
    if (last && !bounce_) return buffers.read(offset, into);
    borrow(buffers);
    if (offset < start_ || offset + into.size() > start_ + size_) {
        start_ = offset;
        size_ = std::min(Accelerator::bounce_size, end - offset);
        if (!buffers.read(start_, {bounce_, size_})) return false;
    }
    copy_bytes(into.data(), bounce_ + (offset - start_), into.size());
    if (last) release();
    return true;
}

bool Staging::write_staged(const Buffers& buffers, std::size_t offset, Bytes from) {
    borrow(buffers);
    if (offset != start_ + size_ || size_ + from.size() > Accelerator::bounce_size) {
        if (!flush(buffers)) return false;
        start_ = offset;
    }
    copy_bytes(bounce_ + size_, from.data(), from.size());
    size_ += from.size();
    return true;
}

}  // namespace srd
