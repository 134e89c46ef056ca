// A queue in one circular array. Unlike std::deque it allocates only to grow, and nothing while unused.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>

namespace srd {

template <class T>
class Fifo {
    static_assert(std::is_trivially_copyable_v<T>);

public:
    bool empty() const { return head_ == tail_; }
    std::size_t size() const { return tail_ - head_; }
    T& operator[](std::size_t index) { return slots_[(head_ + index) & (capacity_ - 1)]; }
    const T& operator[](std::size_t index) const { return slots_[(head_ + index) & (capacity_ - 1)]; }
    T& front() { return (*this)[0]; }
    T& back() { return (*this)[size() - 1]; }
    void pop_front() { ++head_; }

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

private:
    [[gnu::noinline]] void grow() {
        const std::size_t capacity = std::max<std::size_t>(4, 2 * capacity_);
        auto slots = std::make_unique<T[]>(capacity);
        for (std::size_t index = 0; index < size(); ++index) slots[index] = (*this)[index];
        tail_ = size();
        head_ = 0;
        slots_ = std::move(slots);
        capacity_ = capacity;
    }

    std::unique_ptr<T[]> slots_;
    std::size_t capacity_ = 0;
    std::size_t head_ = 0;
    std::size_t tail_ = 0;
};

}  // namespace srd
