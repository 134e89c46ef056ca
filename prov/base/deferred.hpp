// Jobs that may block or take other locks, such as registering memory or firing a trigger. They are queued
// under a worker's lock, and run by its holder once that has let go of it, who then polls again.
#pragma once

#include <functional>
#include <list>
#include <utility>

#include "base/cancellation.hpp"
#include "base/log.hpp"

namespace srd {

class Deferred {
public:
    // It touches only what it holds and what lasts as long as the domain. What it throws is only logged.
    using Job = std::function<void()>;
    using Jobs = std::list<Job>;

    // The outermost of these on a thread runs the jobs of them all when it ends. So no job runs inside
    // another, or under a lock that was taken after it began.
    class Runner {
    public:
        Runner() {
            if (!outermost) outermost = this;
        }
        Runner(const Runner&) = delete;
        ~Runner() {
            if (outermost != this) return;
            for (; !jobs_.empty(); jobs_.pop_front(), ++jobs_run_) {
                const Uncancellable uncancellable;
                try {
                    jobs_.front()();
                } catch (const std::exception& error) {
                    log::warn(error.what());
                }
            }
            outermost = nullptr;
        }

        void add(Jobs jobs) { outermost->jobs_.splice(outermost->jobs_.end(), jobs); }
        // Then no poll is to follow, for its own jobs could keep the thread here for as long as peers send.
        bool has_run_long() const { return outermost->jobs_run_ >= 64; }

    private:
        static inline thread_local Runner* outermost = nullptr;
        Jobs jobs_;
        std::size_t jobs_run_ = 0;
    };

    bool empty() const { return jobs_.empty(); }
    void add(Job job) { jobs_.push_back(std::move(job)); }
    // For jobs that were made beforehand, so that this cannot fail.
    void splice(Jobs& jobs) { jobs_.splice(jobs_.end(), jobs); }
    Jobs take() { return std::exchange(jobs_, {}); }

private:
    Jobs jobs_;
};

}  // namespace srd
