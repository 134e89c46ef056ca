// A lock that costs its usual holder two plain stores.
//
// An atomic instruction waits for every earlier store to reach the cache, which for a store to a peer's ring
// takes as long as the rest of a send. So the first thread to take the lock many times running becomes its
// owner, and enters by setting a flag. Any other thread takes the mutex, suspends that privilege, and has the
// kernel run the barrier that the owner left out. A new unbroken run restores the privilege.
#pragma once

#include <atomic>
#include <mutex>

namespace srd {

class BiasedLock {
public:
    // A helper never becomes the owner.
    enum class Caller { program, helper };

    class [[nodiscard]] Guard {
    public:
        explicit Guard(BiasedLock& lock) : lock_(lock), privileged_(lock.try_privilege()) {
            if (!privileged_) [[unlikely]]
                lock.lock_mutex(Caller::program);
        }
        Guard(BiasedLock& lock, Caller caller) : lock_(lock), privileged_(false) { lock.lock_mutex(caller); }
        Guard(const Guard&) = delete;
        Guard& operator=(const Guard&) = delete;
        ~Guard() {
            if (privileged_) [[likely]]
                lock_.owner_inside_.store(false, std::memory_order_release);
            else
                lock_.mutex_.unlock();
        }

    private:
        BiasedLock& lock_;
        bool privileged_;
    };

    BiasedLock();

    // Whether some thread is waiting for the mutex, which is not fair.
    bool wanted() const { return waiting_.load(std::memory_order_relaxed) > 0; }

private:
    bool try_privilege() {
        if (owner_.load(std::memory_order_relaxed) != __builtin_thread_pointer()) return false;
        owner_inside_.store(true, std::memory_order_relaxed);
        std::atomic_signal_fence(std::memory_order_seq_cst);
        if (biased_.load(std::memory_order_acquire)) return true;
        owner_inside_.store(false, std::memory_order_release);
        return false;
    }
    void lock_mutex(Caller caller);
    void suspend_privilege();

    std::atomic<void*> owner_ = nullptr;  // set once: a former owner could still be writing owner_inside_
    std::atomic<bool> owner_inside_ = false;
    std::atomic<bool> biased_ = false;
    std::atomic<int> waiting_ = 0;
    std::mutex mutex_;
    void* last_holder_ = nullptr;
    unsigned run_length_ = 0;
    bool kernel_has_barrier_;
};

}  // namespace srd
