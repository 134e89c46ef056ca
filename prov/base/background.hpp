// For rare calls that may block for long. Each gets a thread, so none waits for another.
#pragma once

#include <future>
#include <list>
#include <mutex>

#include "base/cancellation.hpp"
#include "base/clock.hpp"
#include "base/signals.hpp"

namespace srd {

// Any thread may call it. Its destructor waits for the jobs.
class Background {
public:
    // Throws if there is no thread to be had.
    template <class Job>
    void run(Job job) {
        const Uncancellable uncancellable;
        const SignalsBlocked blocked;
        std::list<std::future<void>> started(1);
        started.front() = std::async(std::launch::async, std::move(job));
        const std::lock_guard lock(mutex_);
        jobs_.remove_if([](const auto& other) { return other.wait_for(0s) == std::future_status::ready; });
        jobs_.splice(jobs_.end(), started);
    }

private:
    std::mutex mutex_;
    std::list<std::future<void>> jobs_;
};

}  // namespace srd
