// A queue in one circular array. Unlike std::deque it allocates only to grow, and nothing while unused.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <type_traits>

#include "base/likelihood.hpp"

namespace srd {

template <class T, std::size_t alignment = alignof(T)>
class Fifo {
    static_assert(std::is_trivially_copyable_v<T>);

public:
    bool empty() const { return head_ == tail_; }
    std::size_t size() const { return tail_ - head_; }
    bool full() const { return tail_ == full_at_; }
    T& operator[](std::size_t index) { return slots_[(head_ + index) & mask_]; }
    const T& operator[](std::size_t index) const { return slots_[(head_ + index) & mask_]; }
    T& front() { return (*this)[0]; }
    T& back() { return (*this)[size() - 1]; }
    // The first `count` elements, as far as they lie in a row. The rest then do too.
    std::span<T> front_run(std::size_t count) {
        const std::size_t start = head_ & mask_;
        return {slots_.get() + start, std::min(count, mask_ + 1 - start)};
    }
    void pop_front(std::size_t count = 1) {
        head_ += count;
        full_at_ += count;
    }

    void push_back(const T& element) { grow_back() = element; }
    // Adds an element for the caller to assign.
    T& grow_back() {
        make_room();
        return use_room();
    }
    // The same for one that is not full.
    T& use_room() { return slots_[tail_++ & mask_]; }
    // Afterwards adding one element cannot fail.
    void make_room() {
        if (rarely(full())) grow();
    }

    // Allocates for `count` elements now. The queue still circles in no more of that than it has needed.
    void reserve(std::size_t count) {
        if (count <= allocated_) return;
        count = std::bit_ceil(count);
        // NOLINTNEXTLINE(bugprone-sizeof-expression): T may be a pointer
        Slots slots(static_cast<T*>(::operator new (count * sizeof(T), std::align_val_t{alignment})));
        std::copy_n(slots_.get(), mask_ + 1, slots.get());
        slots_ = std::move(slots);
        allocated_ = count;
    }

    std::size_t allocated() const { return allocated_; }
    // Keeps memory for `count` elements, or for those that it has, and gives the bytes that it freed. It may
    // have no memory to move to, and then does nothing.
    std::size_t trim(std::size_t count) try {
        count = std::bit_ceil(std::max(count, size()));
        if (count >= allocated_) return 0;
        Fifo smaller;
        smaller.reserve(count);
        for (std::size_t index = 0; index < size(); ++index) smaller.push_back((*this)[index]);
        const std::size_t freed = (allocated_ - smaller.allocated_) * sizeof(T);
        *this = std::move(smaller);
        return freed;
    } catch (const std::bad_alloc&) {
        return 0;
    }

private:
    struct Free {
        void operator()(T* slots) const { ::operator delete (slots, std::align_val_t{alignment}); }
    };
    using Slots = std::unique_ptr<T[], Free>;

    // The elements that had wrapped around move to just past the old end.
    [[gnu::noinline]] void grow() {
        const std::size_t old_capacity = mask_ + 1, capacity = std::max<std::size_t>(4, 2 * old_capacity);
        reserve(capacity);
        head_ &= mask_;
        tail_ = head_ + old_capacity;
        full_at_ = head_ + capacity;
        std::copy_n(slots_.get(), head_, slots_.get() + old_capacity);
        mask_ = capacity - 1;
    }

    Slots slots_;
    std::size_t allocated_ = 0;
    std::size_t mask_ = SIZE_MAX;  // one less than the slots that it circles in
    std::size_t head_ = 0;
    std::size_t tail_ = 0;
    std::size_t full_at_ = 0;
};

}  // namespace srd
