// A queue in one circular array. Unlike std::deque it allocates only to grow, and nothing while unused.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>

namespace srd {

template <class T, std::size_t alignment = alignof(T)>
class Fifo {
    static_assert(std::is_trivially_copyable_v<T>);

public:
    bool empty() const { return head_ == tail_; }
    std::size_t size() const { return tail_ - head_; }
    bool full() const { return size() == capacity_; }
    T& operator[](std::size_t index) { return slots_[(head_ + index) & (capacity_ - 1)]; }
    const T& operator[](std::size_t index) const { return slots_[(head_ + index) & (capacity_ - 1)]; }
    T& front() { return (*this)[0]; }
    T& back() { return (*this)[size() - 1]; }
    void pop_front(std::size_t count = 1) { head_ += count; }

    void push_back(const T& element) { grow_back() = element; }
    // Adds an element for the caller to assign.
    T& grow_back() {
        make_room();
        return slots_[tail_++ & (capacity_ - 1)];
    }
    // Afterwards adding one element cannot fail.
    void make_room() {
        if (size() == capacity_) [[unlikely]]
            grow();
    }

    // Allocates for `count` elements now. The queue still circles in no more of that than it has needed.
    void reserve(std::size_t count) {
        if (count <= allocated_) return;
        count = std::bit_ceil(count);
        // NOLINTNEXTLINE(bugprone-sizeof-expression): T may be a pointer
        Slots slots(static_cast<T*>(::operator new (count * sizeof(T), std::align_val_t{alignment})));
        std::copy_n(slots_.get(), capacity_, slots.get());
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
        const std::size_t capacity = std::max<std::size_t>(4, 2 * capacity_);
        reserve(capacity);
        head_ &= capacity_ - 1;
        tail_ = head_ + capacity_;
        std::copy_n(slots_.get(), head_, slots_.get() + capacity_);
        capacity_ = capacity;
    }

    Slots slots_;
    std::size_t allocated_ = 0;
    std::size_t capacity_ = 0;
    std::size_t head_ = 0;
    std::size_t tail_ = 0;
};

}  // namespace srd
