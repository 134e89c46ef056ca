#include "base/biased_lock.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "base/cancellation.hpp"

namespace srd {
namespace {

// Long enough that the barriers of a contended lock cost less than its mutex.
constexpr unsigned run_that_earns_bias = 512;

bool membarrier(int command) { return ::syscall(SYS_membarrier, command, 0, 0) == 0; }

// The call can fail long after it first worked: for lack of memory, or under a later seccomp filter. Waiting
// then does the same, since no store takes nearly this long to leave its core. False says that it had to.
bool flush_other_threads() {
    if (membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return true;
    pause_for(10ms);
    return false;
}

}  // namespace

constinit BiasedLock::Seat BiasedLock::nobody(nullptr);

BiasedLock::BiasedLock() : may_bias_(membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) {}

void BiasedLock::lock() {
    if (!mutex_.try_lock()) {
        ++waiting_;
        mutex_.lock();
        --waiting_;
    }
    end_bias(never);
    const void* const self = __builtin_thread_pointer();
    run_length_ = std::exchange(last_holder_, self) == self ? run_length_ + 1 : 0;
    if (run_length_ >= run_that_earns_bias && may_bias_) grant_bias(self);
}

bool BiasedLock::try_lock_for(Duration patience) {
    // By the system's clock, since ThreadSanitizer does not know the call that takes the steady one.
    if (!mutex_.try_lock() && !mutex_.try_lock_until(std::chrono::system_clock::now() + patience))
        return false;
    last_holder_ = nullptr;
    if (!last_seated_ || end_bias(Clock::now() + patience)) return true;
    mutex_.unlock();
    return false;
}

bool BiasedLock::try_lock_unbiased() {
    if (bias_.load(std::memory_order_relaxed) != &nobody || !mutex_.try_lock()) return false;
    if (bias_.load(std::memory_order_relaxed) == &nobody && end_bias(Time{})) return true;
    mutex_.unlock();
    return false;
}

void BiasedLock::forbid_bias() {
    bias_.store(&nobody);
    may_bias_ = false;
}

// False if the thread that had it is still inside at the deadline.
bool BiasedLock::end_bias(Time deadline) {
    if (!last_seated_) return true;
    if (bias_.exchange(&nobody) != &nobody && last_seated_->thread != __builtin_thread_pointer() &&
        !flush_other_threads())
        may_bias_ = false;
    while (last_seated_->inside.load(std::memory_order_acquire)) {
        if (Clock::now() >= deadline) return false;
        pause_for(1us);  // rather than spin: it may be waiting for this very core
    }
    last_seated_ = nullptr;
    return true;
}

void BiasedLock::grant_bias(const void* thread) try {
    const auto found = std::ranges::find(seats_, thread, &Seat::thread);
    last_seated_ = found != seats_.end() ? &*found : &seats_.emplace_front(thread);
    bias_.store(last_seated_, std::memory_order_release);
} catch (const std::bad_alloc&) {  // the mutex still serves
}

void BiasedLock::Unbias::add(BiasedLock& lock) {
    const Seat* const seat = lock.bias_.load(std::memory_order_acquire);
    if (seat == &nobody || seat->thread == __builtin_thread_pointer() || !lock.mutex_.try_lock()) return;
    lock.bias_.store(&nobody);
    held_.push_back(&lock);
    if (held_.size() == batch) flush();
}

void BiasedLock::Unbias::flush() {
    const bool has_barrier = held_.empty() || flush_other_threads();
    for (BiasedLock* lock : held_) {
        if (!has_barrier) lock->may_bias_ = false;
        lock->unlock();
    }
    held_.clear();
}

}  // namespace srd
