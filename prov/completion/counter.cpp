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
    if (!remote_writes_) plain_ = armed_.empty();
}

void Counter::collect_due(std::uint64_t successes, std::uint64_t errors, Deferred& deferred) {
    const std::uint64_t total = std::max(successes, successes + errors);
    for (auto next = armed_.begin(); next != armed_.end() && next->first <= total;) {
        const auto position = next++;
        if (!position->second->work && position->first > successes) continue;
        deferred.splice(position->second->firing_job_);
        auto node = armed_.extract(position);
        node.key() = 0;
        due_.insert(due_.end(), std::move(node));
        ++due_triggers_;
    }
}

void Counter::allow_remote_writes() {
    const std::lock_guard lock(mutex_);
    remote_writes_ = true;
    plain_ = false;
}

void Counter::arm(std::uint64_t threshold, std::unique_ptr<Trigger> trigger) {
    trigger->firing_job_.emplace_back([self = shared_from_this()] { self->fire_due(); });
    const std::lock_guard lock(mutex_);
    armed_.emplace(threshold, std::move(trigger));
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

void Counter::fire_due() {
    if (due_triggers_ == 0) return;
    const Deferred::Runner runner;
    const std::lock_guard firing(firing_);
    drain_due();
}

// Gives the mutex, at a moment when no trigger is due.
std::unique_lock<std::mutex> Counter::drain_due() {
    std::unique_lock lock(mutex_);
    for (; !due_.empty(); lock.lock()) {
        const auto node = due_.extract(due_.begin());
        lock.unlock();
        node.mapped()->fire();
        --triggers_;
        --due_triggers_;
    }
    return lock;
}

void Counter::disarm_if(const std::function<bool(const Trigger&)>& unwanted, TriggerQueue& disarmed) {
    if (!has_triggers()) return;
    const Deferred::Runner runner;
    const std::lock_guard firing(firing_);
    const auto lock = drain_due();
    for (auto next = armed_.begin(); next != armed_.end();) {
        const auto position = next++;
        if (!unwanted(*position->second)) continue;
        disarmed.insert(armed_.extract(position));
        --triggers_;
    }
}

}  // namespace srd::rdm
