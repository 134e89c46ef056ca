// Timers by their time. Setting one never allocates, so it can always be done.
#pragma once

#include <vector>

#include "base/clock.hpp"

namespace srd {

// A base class of the element, which must be cancelled before it is destroyed.
class Timer {
    template <class>
    friend class TimerHeap;

    Time time_ = never;
    std::uint32_t position_ = 0;
};

template <class T>
class TimerHeap {
public:
    void reserve(std::size_t count) {
        if (count > heap_.capacity()) heap_.reserve(count + count / 4);
    }
    // Gives back room that is far more than `count` timers need.
    void shrink_to(std::size_t count) try {
        if (heap_.capacity() <= 8 * count + 16) return;
        std::vector<Timer*> smaller;
        smaller.reserve(2 * count);
        smaller.assign(heap_.begin(), heap_.end());
        heap_.swap(smaller);
    } catch (const std::bad_alloc&) {
        return;  // the larger one will do
    }
    std::size_t size() const { return heap_.size(); }
    bool empty() const { return heap_.empty(); }
    Time next() const { return empty() ? never : heap_[0]->time_; }

    // A timer that is set for earlier stays so: deadlines mostly recede, and an early look is cheaper.
    void ring_by(Timer& timer, Time time) {
        if (time >= timer.time_) return;
        if (timer.time_ == never) {
            timer.position_ = static_cast<std::uint32_t>(heap_.size());
            heap_.push_back(&timer);
        }
        timer.time_ = time;
        settle(timer, timer.position_);
    }

    void cancel(Timer& timer) {
        if (timer.time_ == never) return;
        timer.time_ = never;
        Timer& last = *heap_.back();
        heap_.pop_back();
        if (&last != &timer) settle(last, timer.position_);
    }

    T* pop_due(Time now) {
        if (next() > now) return nullptr;
        Timer& first = *heap_[0];
        cancel(first);
        return static_cast<T*>(&first);
    }

private:
    // Moves the hole up or down to where the timer belongs.
    void settle(Timer& timer, std::size_t hole) {
        for (; hole > 0 && timer.time_ < heap_[(hole - 1) / 2]->time_; hole = (hole - 1) / 2)
            place(*heap_[(hole - 1) / 2], hole);
        for (std::size_t child = 2 * hole + 1; child < heap_.size(); hole = child, child = 2 * hole + 1) {
            if (child + 1 < heap_.size() && heap_[child + 1]->time_ < heap_[child]->time_) ++child;
            if (timer.time_ <= heap_[child]->time_) break;
            place(*heap_[child], hole);
        }
        place(timer, hole);
    }

    void place(Timer& timer, std::size_t position) {
        heap_[position] = &timer;
        timer.position_ = static_cast<std::uint32_t>(position);
    }

    std::vector<Timer*> heap_;
};

}  // namespace srd
