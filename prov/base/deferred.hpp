// Jobs that may block or take other locks, such as registering memory or firing a trigger. They are queued
// under a worker's lock, and run by its holder once that has let go of it, who then polls again.
#pragma once

#include <functional>
#include <list>
#include <optional>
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
        // For a thread that others depend on, which hurries its jobs. Those that give up go to `postponed`.
        explicit Runner(Jobs& postponed) : Runner() { postponed_ = &postponed; }
        Runner(const Runner&) = delete;
        ~Runner() {
            if (outermost != this) return;
            for (; !jobs_.empty(); ++jobs_run_) run_first();
            outermost = nullptr;
        }

        // How long a job that is hurried may wait for a lock. Nothing if it is not.
        static std::optional<Duration> patience() {
            if (!outermost || !outermost->postponed_) return std::nullopt;
            return outermost->gave_up_ ? 0ms : 1ms;
        }
        // For a job that was hurried: it is to run again later.
        static void postpone() { outermost->gave_up_ = outermost->postponing_ = true; }

        void add(Jobs jobs) { outermost->jobs_.splice(outermost->jobs_.end(), jobs); }
        // Then no poll is to follow, for its own jobs could keep the thread here for as long as peers send.
        bool has_run_long() const { return outermost->jobs_run_ >= 64; }

    private:
        void run_first() {
            const Uncancellable uncancellable;
            try {
                jobs_.front()();
            } catch (const std::exception& error) {
                log::warn(error.what());
            }
            if (std::exchange(postponing_, false))
                postponed_->splice(postponed_->end(), jobs_, jobs_.begin());
            else
                jobs_.pop_front();
        }

        static inline thread_local Runner* outermost = nullptr;
        Jobs jobs_;
        std::size_t jobs_run_ = 0;
        Jobs* postponed_ = nullptr;
        bool postponing_ = false;  // the job that is running
        bool gave_up_ = false;     // any so far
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
