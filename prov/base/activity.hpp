// An endpoint's activity, as told to the thread that stands in for a program which has stopped polling.
#pragma once

#include <sys/timerfd.h>

#include <atomic>
#include <mutex>
#include <tuple>

#include "base/clock.hpp"
#include "base/descriptor.hpp"
#include "base/list.hpp"

#include "base/likelihood.hpp"

namespace srd {

class Activity;

// Wakes the thread no later than asked, with a system call only if it would otherwise oversleep.
class Alarm {
public:
    Alarm() : timer_(checked(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd")) {}

    int descriptor() const { return timer_.get(); }

    // Any thread may call it. One that has set the timer over an earlier request sets it again.
    void ring_by(Time time) {
        if (!bring_forward(time)) return;
        for (Time set = never; time < set; time = wakes_at_.load()) {
            set = time;
            const itimerspec setting{.it_value = to_timespec(set.time_since_epoch())};
            ::timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
        }
    }

    // The thread calls this before it looks for work, so that a request is either seen or rings.
    void awake(bool rang) {
        std::uint64_t expirations = 0;
        if (rang) std::ignore = uncancelled(::read, timer_.get(), &expirations, sizeof expirations);
        wakes_at_.store(never);
    }
    void sleeping_until(Time time) { bring_forward(time); }
    // One that was set aside, and has asked for the thread since. Null if there is no more.
    Activity* pop_stirred();

private:
    friend class Activity;

    bool bring_forward(Time time) {
        Time planned = wakes_at_.load();
        while (time < planned) {
            if (wakes_at_.compare_exchange_weak(planned, time)) return true;
        }
        return false;
    }

    Descriptor timer_;
    std::atomic<Time> wakes_at_ = never;
    std::mutex stirred_mutex_;
    List<Activity> stirred_;
};

class Activity : public Hook<> {
public:
    explicit Activity(Alarm& alarm) : alarm_(alarm) {}

    // The program is polling. It takes no lock: a count lost to a race only looks like fewer polls.
    void note_poll() { polls_.store(polls() + 1, std::memory_order_relaxed); }
    std::uint64_t polls() const { return polls_.load(std::memory_order_relaxed); }

    // The program is about to sleep, so its polls so far say nothing of the future.
    void note_leaving() { left_at_.store(polls()); }
    bool has_left() const { return left_at_.load() == polls(); }

    // There is work in flight, which the thread must come back to if the program does not.
    void wake_soon() {
        if (rarely(parked_.load(std::memory_order_relaxed))) {
            parked_.store(false);
            ring_by(Clock::now() + wake_delay);
        }
    }
    void set_parked(bool parked) { parked_.store(parked); }
    bool parked() const { return parked_.load(); }

    // Something must be done by `time`, unless a poll does it first.
    void wake_by(Time time) {
        if (time >= due()) return;
        due_.store(time);
        ring_by(time);
    }
    void satisfied() { due_.store(never, std::memory_order_relaxed); }
    Time due() const { return due_.load(); }

    // The thread stops looking at it, and so must be told who rings. False if it has just been asked for.
    bool set_aside() {
        aside_.store(true);
        return parked() && due() == never;
    }
    void take_back() {
        const std::lock_guard lock(alarm_.stirred_mutex_);
        aside_.store(false);
        unlink();
    }

private:
    static constexpr Duration wake_delay = 500us;

    [[gnu::noinline]] void ring_by(Time time) {
        if (aside_.load()) {
            const std::lock_guard lock(alarm_.stirred_mutex_);
            if (aside_.load()) alarm_.stirred_.push_back(*this);
        }
        alarm_.ring_by(time);
    }

    Alarm& alarm_;
    std::atomic<std::uint64_t> polls_ = 0;
    std::atomic<std::uint64_t> left_at_ = 0;
    std::atomic<bool> parked_ = false;  // the thread has left the endpoint to its descriptors and deadline
    std::atomic<bool> aside_ = false;
    std::atomic<Time> due_ = never;
};

inline Activity* Alarm::pop_stirred() {
    const std::lock_guard lock(stirred_mutex_);
    return stirred_.pop_front();
}

}  // namespace srd
