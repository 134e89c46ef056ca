#include "base/biased_lock.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "base/clock.hpp"

namespace srd {
namespace {

// Long enough that the barriers of a contended lock cost less than its mutex.
constexpr unsigned run_that_earns_privilege = 512;

bool membarrier(int command) { return ::syscall(SYS_membarrier, command, 0, 0) == 0; }

}  // namespace

BiasedLock::BiasedLock() : kernel_has_barrier_(membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) {}

void BiasedLock::lock_mutex(Caller caller) {
    if (!mutex_.try_lock()) {
        ++waiting_;
        mutex_.lock();
        --waiting_;
    }
    if (biased_.load(std::memory_order_relaxed)) suspend_privilege();

    void* const self = __builtin_thread_pointer();
    run_length_ = self == last_holder_ ? run_length_ + 1 : 0;
    last_holder_ = self;
    if (run_length_ < run_that_earns_privilege || caller == Caller::helper || !kernel_has_barrier_) return;
    if (!owner_.load(std::memory_order_relaxed)) owner_.store(self, std::memory_order_relaxed);
    if (owner_.load(std::memory_order_relaxed) == self) biased_.store(true, std::memory_order_release);
}

void BiasedLock::suspend_privilege() {
    biased_.store(false);
    membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    // Sleeping rather than spinning: the owner may be waiting for this very core.
    while (owner_inside_.load(std::memory_order_acquire)) std::this_thread::sleep_for(1us);
}

}  // namespace srd
