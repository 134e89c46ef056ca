#include "completion/counter.hpp"

namespace srd::rdm {

Counter::Counter(std::function<Deferred&()> home, bool with_descriptor)
    : home_(std::move(home)), waiter_(with_descriptor) {}

void Counter::move_at_home(std::atomic<std::uint64_t>& count, std::uint64_t value, Move how) {
    move(count, value, how, home_());
}

void Counter::move(std::atomic<std::uint64_t>& count, std::uint64_t value, Move how, Deferred& deferred) {
    const std::lock_guard lock(mutex_);
    if (how == Move::add) value += count.load(std::memory_order_relaxed);
    // First, so that whoever sees the new value also sees that triggers are due.
    collect_due(&count == &successes_ ? value : successes(), &count == &errors_ ? value : errors(), deferred);
    count.store(value, std::memory_order_release);
    waiter_.notify();
    if (!remote_writes_) plain_ = armed_.empty() && armed_work_.empty();
}

void Counter::collect_due(std::uint64_t successes, std::uint64_t errors, Deferred& deferred) {
    const std::uint64_t total = std::max(successes, successes + errors);
    const auto reached = [](const TriggerQueue& queue, std::uint64_t value) {
        return !queue.empty() && queue.begin()->first.threshold <= value;
    };
    for (;;) {
        const bool other = reached(armed_, successes), work = reached(armed_work_, total);
        if (!other && !work) return;
        TriggerQueue& first =
            !other || (work && armed_work_.begin()->first < armed_.begin()->first) ? armed_work_ : armed_;
        auto node = first.extract(first.begin());
        deferred.splice(node.mapped()->firing_job_);
        node.key() = {};
        due_.insert(due_.end(), std::move(node));
        ++due_triggers_;
    }
}

void Counter::allow_remote_writes() {
    const std::lock_guard lock(mutex_);
    remote_writes_ = true;
    plain_ = false;
}

void Counter::arm(std::unique_ptr<Trigger> trigger) {
    trigger->firing_job_.emplace_back([self = shared_from_this()] {
        if (!self->fire_due()) Deferred::Runner::postpone();
    });
    const TriggerRank rank = trigger->rank;
    TriggerQueue& queue = trigger->work ? armed_work_ : armed_;
    const std::lock_guard lock(mutex_);
    queue.emplace(rank, std::move(trigger));
    ++triggers_;
    plain_ = false;
    collect_due(successes(), errors(), home_());
}

Waiter::Generation Counter::prepare_to_sleep() {
    const std::lock_guard lock(mutex_);
    plain_ = false;
    return waiter_.prepare_to_sleep();
}

void Counter::rearm_descriptor() {
    const std::lock_guard lock(mutex_);
    plain_ = false;
    waiter_.rearm_descriptor();
}

bool Counter::fire_due() {
    if (due_triggers_ == 0) return true;
    const Deferred::Runner runner;
    const auto firing = Deferred::Runner::patience() ? std::unique_lock(firing_, std::try_to_lock)
                                                     : std::unique_lock(firing_);
    return firing && drain_due();
}

// Gives the mutex, at a moment when no trigger is due. It is not held if one was hurried.
std::unique_lock<std::mutex> Counter::drain_due() {
    std::unique_lock lock(mutex_);
    for (; !due_.empty(); --triggers_, --due_triggers_) {
        Trigger& trigger = *due_.begin()->second;
        lock.unlock();
        if (!trigger.fire()) break;
        lock.lock();
        due_.erase(due_.begin());
    }
    return lock;
}

void Counter::disarm_if(TriggerRank rank, const std::function<bool(const Trigger&)>& unwanted,
                        TriggerQueue& disarmed) {
    const Deferred::Runner runner;
    const std::lock_guard firing(firing_);
    const auto lock = drain_due();
    for (TriggerQueue* queue : {&armed_, &armed_work_}) {
        const auto position = queue->find(rank);
        if (position == queue->end() || !unwanted(*position->second)) continue;
        disarmed.insert(queue->extract(position));
        --triggers_;
    }
}

void Counter::drop_work() {
    if (!has_triggers()) return;
    const Deferred::Runner runner;
    const std::lock_guard firing(firing_);
    const auto lock = drain_due();
    const std::size_t dropped = armed_work_.size();
    armed_work_.clear();
    triggers_ -= dropped;
}

}  // namespace srd::rdm
