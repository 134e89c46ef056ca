// When the device's own thread runs. It stands by while the program posts and polls, and naps while nothing
// happens.
#pragma once

#include <atomic>

#include "base/descriptor.hpp"
#include "wire/poller.hpp"

namespace efasim {

class Pace {
public:
    // For the program's threads, under the emulator's lock.
    void note_call() {
        calls_.store(calls_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
        if (calls_.load(std::memory_order_relaxed) == calls_of_spinning) stir();
    }
    // There may be timers that the thread does not know of.
    void stir() {
        if (napping_.load(std::memory_order_relaxed) && napping_.exchange(false)) wake_up_.raise();
    }
    // The program is about to wait, so its calls say nothing of the future.
    void hand_over() {
        calls_ = 0;
        wake_up_.raise();
    }

    // For the thread. It returns once the program no longer spins.
    void stand_by() {
        for (srd::Duration pause = shortest_stand_by; calls_.exchange(0) >= calls_of_spinning;
             pause = std::min(2 * pause, longest_stand_by))
            sleep(-1, Clock::now() + pause);
    }
    // Under the lock: gives the time until which to nap. Even an urgent timer waits a little, or a program on
    // the same core would never run.
    Time plan_nap(Time last_work, Time deadline) {
        napping_ = true;
        const Time now = Clock::now();
        const srd::Duration nap = std::min((now - last_work) / idle_time_per_nap, longest_nap);
        return std::max(now + shortest_nap, std::min(deadline, now + nap));
    }
    void sleep(int descriptor, Time until) {
        std::array<pollfd, 2> sources{{{wake_up_.get(), POLLIN}, {descriptor, POLLIN}}};
        srd::wait_for(sources, until);
        napping_ = false;
        if (sources[0].revents) wake_up_.clear();
    }
    // After work it rests for a little longer than the work took, deaf even to the wire. A thread that has
    // had more than half of a core is left waiting behind a spinning program until the next tick, which takes
    // milliseconds.
    static void rest_after(srd::Duration work) {
        srd::pause_for(std::min<srd::Duration>(work + 10us, 200us));
    }

private:
    static constexpr std::uint64_t calls_of_spinning = 8;
    static constexpr srd::Duration shortest_stand_by = 100us, longest_stand_by = 2ms;
    // A doorbell that the program rings itself wakes nobody, so a nap is a fraction of the time since the
    // last work. Waking costs up to 25 µs, which the longest nap holds to a small part of 1% of a core.
    static constexpr srd::Duration shortest_nap = 20us, longest_nap = 16ms;
    static constexpr int idle_time_per_nap = 8;

    srd::EventDescriptor wake_up_;
    std::atomic<std::uint64_t> calls_ = 0;
    std::atomic<bool> napping_ = false;
};

}  // namespace efasim
