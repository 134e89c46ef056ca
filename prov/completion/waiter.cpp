#include "completion/waiter.hpp"

#include <semaphore.h>

namespace srd::rdm {

// Unlike a condition variable, a semaphore tells of signals. Each thread has its own, so that none takes
// another's wake-up.
class Waiter::Sleeper : public Hook<> {
public:
    Sleeper(Waiter& waiter, Generation seen) : mutex_(waiter.mutex_) {
        const std::lock_guard lock(mutex_);
        ::sem_init(&semaphore_, 0, Generation{waiter.generation_} != seen);
        waiter.sleepers_.push_back(*this);
    }
    ~Sleeper() {
        const std::lock_guard lock(mutex_);
        unlink();
        ::sem_destroy(&semaphore_);
    }

    void wake() { ::sem_post(&semaphore_); }

    // It has a time limit even for `never`, since SA_RESTART would restart a wait that has none.
    int wait_until(Time deadline) {
#if __GLIBC_PREREQ(2, 30)
        const timespec limit = to_timespec(deadline.time_since_epoch());
        return ::sem_clockwait(&semaphore_, CLOCK_MONOTONIC, &limit);
#else
        const Duration left = std::min<Duration>(deadline - Clock::now(), 1h);
        const timespec limit = to_timespec(std::chrono::system_clock::now().time_since_epoch() + left);
        return ::sem_timedwait(&semaphore_, &limit);
#endif
    }

private:
    std::mutex& mutex_;
    sem_t semaphore_{};
};

Waiter::Woken Waiter::sleep(Generation seen, Time deadline) {
    Sleeper sleeper(*this, seen);
    return sleeper.wait_until(deadline) != 0 && errno == EINTR ? Woken::by_signal : Woken::as_planned;
}

void Waiter::wake() {
    armed_ = false;
    if (descriptor_ && !std::exchange(raised_, true)) descriptor_->raise();
    const std::lock_guard lock(mutex_);
    ++generation_;
    while (Sleeper* sleeper = sleepers_.pop_front()) sleeper->wake();
}

}  // namespace srd::rdm
