// A queue's or a counter's worker, the endpoints that reading it drives, and how to block until they have
// done something.
#pragma once

#include <bit>
#include <vector>

#include "progress/worker_group.hpp"

namespace srd::progress {

// With no endpoint it drives the domain's, since any may move a counter that only regions or triggers use.
class PollSet {
public:
    explicit PollSet(WorkerGroup& group) : group_(group) {}

    const WorkerRef& worker() const { return worker_; }
    WorkerLock lock() const { return WorkerLock(worker_); }

    // All that follow but wait() are called under that lock.

    // So that the next add() cannot fail.
    void reserve() { bound_.reserve(std::bit_ceil(bound_.size() + 1)); }
    void add(rdm::Endpoint& endpoint) {
        if (std::find(bound_.begin(), bound_.end(), &endpoint) == bound_.end()) bound_.push_back(&endpoint);
    }
    void remove(rdm::Endpoint& endpoint) { std::erase(bound_, &endpoint); }

    void progress(Worker& worker) {
        if (bound_.empty()) [[unlikely]]
            return defer<&WorkerGroup::progress_undisturbed>(worker);
        for (rdm::Endpoint* endpoint : bound_) worker.progress(*endpoint);
    }

    // The program is going to sleep, and the progress thread must carry on at once.
    void hand_over(Worker& worker) {
        if (bound_.empty()) defer<&WorkerGroup::hand_over_all>(worker);
        for (rdm::Endpoint* endpoint : bound_) {
            endpoint->note_time(Clock::now());
            group_.hand_over(*endpoint);
        }
    }

    // Runs `ready` under the lock until it holds, which gives true, the deadline passes or a signal is
    // handled. `prepare_to_sleep` is the waiter's, or that of the counter which has it.
    bool wait(rdm::Waiter& waiter, auto prepare_to_sleep, Time deadline, auto ready) {
        for (const Time sleep_at = Clock::now() + spin_time;;) {
            std::optional<rdm::Waiter::Generation> generation;
            {
                const WorkerLock worker = lock();
                progress(*worker);
                if (ready()) return true;
                const Time now = Clock::now();
                if (now >= deadline) return false;
                if (now >= sleep_at) {
                    generation = prepare_to_sleep();
                    if (ready()) return true;  // another worker may have moved a counter
                    hand_over(*worker);
                }
            }
            if (generation && waiter.sleep(*generation, deadline) == rdm::Waiter::Woken::by_signal)
                return false;
        }
    }

private:
    // About what sleeping and being woken would cost.
    static constexpr Duration spin_time = 30us;

    template <auto call>
    [[gnu::noinline]] void defer(Worker& worker) {
        worker.try_defer([&group = group_] { (group.*call)(); });
    }

    WorkerRef worker_;
    std::vector<rdm::Endpoint*> bound_;
    WorkerGroup& group_;
};

}  // namespace srd::progress
