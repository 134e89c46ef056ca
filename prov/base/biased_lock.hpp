// A lock that costs its usual holder two plain stores.
//
// An atomic instruction waits for every earlier store to reach the cache, which for a store to a peer's ring
// takes as long as the rest of a send. So a thread that takes the mutex many times running earns the bias,
// and from then on enters by setting a flag. Any other thread takes the mutex, ends the bias, and has the
// kernel run the barrier that was left out. The next unbroken run earns it again, whichever thread makes it.
#pragma once

#include <atomic>
#include <forward_list>
#include <mutex>

#include "base/bytes.hpp"
#include "base/clock.hpp"
#include "base/inline_vector.hpp"

namespace srd {

class BiasedLock {
public:
    // Each thread has its own, since one that has lost the bias may still be about to write its flag.
    struct alignas(cache_line) Seat {
        explicit constexpr Seat(const void* thread) : thread(thread) {}
        void leave() { inside.store(false, std::memory_order_release); }

        const void* const thread;
        std::atomic<bool> inside = false;
    };

    // Ends other threads' bias of many locks with one barrier, so that taking them afterwards needs none.
    class Unbias {
    public:
        Unbias() = default;
        Unbias(const Unbias&) = delete;
        ~Unbias() { flush(); }

        void add(BiasedLock& lock);

    private:
        static constexpr std::size_t batch = 32;

        void flush();

        InlineVector<BiasedLock*, batch> held_;
    };

    BiasedLock();

    // Null unless this thread has the bias. Then it holds the lock until it leaves the seat.
    Seat* enter() {
        Seat* const seat = bias_.load(std::memory_order_acquire);
        if (seat->thread != __builtin_thread_pointer()) [[unlikely]]
            return nullptr;
        seat->inside.store(true, std::memory_order_relaxed);
        std::atomic_signal_fence(std::memory_order_seq_cst);
        if (bias_.load(std::memory_order_acquire) == seat) [[likely]]
            return seat;
        seat->leave();
        return nullptr;
    }

    // Each of these holds the lock until unlock(). Only the first can earn the bias.
    void lock();
    [[nodiscard]] bool try_lock_for(Duration patience);
    // Disturbs nobody: it fails if the lock is held or biased, and breaks no thread's run.
    [[nodiscard]] bool try_lock_unbiased();
    void unlock() { mutex_.unlock(); }

    // For the holder: from now on every enter() fails.
    void forbid_bias();

    // Whether some thread is waiting for the mutex, which is not fair.
    bool wanted() const { return waiting_.load(std::memory_order_relaxed) > 0; }

private:
    bool end_bias(Time deadline);
    void grant_bias(const void* thread);

    static Seat nobody;

    // Whenever the mutex is free and this is `nobody`, the last bias has had its barrier.
    std::atomic<Seat*> bias_ = &nobody;
    std::atomic<int> waiting_ = 0;
    std::timed_mutex mutex_;
    Seat* last_seated_ = nullptr;  // until it is known to have left
    const void* last_holder_ = nullptr;
    unsigned run_length_ = 0;
    std::atomic<bool> may_bias_;  // not if the kernel lacks the barrier
    std::forward_list<Seat> seats_;
};

}  // namespace srd
