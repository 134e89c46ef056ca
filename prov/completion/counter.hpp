// A count of successes and one of errors, and the triggers that wait for them.
//
// A counter's home worker moves it with plain stores. Only while somebody waits for it, or regions let every
// worker move it, does a move take the counter's own mutex. That is also when triggers become due, so none
// misses a value that the counter has only passed through. They fire once the mover has let go of its worker.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>

#include "base/list.hpp"
#include "completion/tally.hpp"
#include "completion/waiter.hpp"
#include "memory/regions.hpp"

namespace srd::rdm {

// Triggers fire by threshold, and equal ones in the order in which they came.
struct TriggerRank {
    std::uint64_t threshold = 0;
    std::uint64_t arrival = 0;

    auto operator<=>(const TriggerRank&) const = default;
};

class Trigger {
public:
    // `work` is the program's fi_deferred_work, whose threshold also counts errors. Null for FI_TRIGGER.
    Trigger(TriggerRank rank, const void* work) : rank(rank), work(work) {}
    virtual ~Trigger() = default;

    // These are called under no worker's lock. The first gives false if it was hurried, and did nothing.
    [[nodiscard]] virtual bool fire() noexcept = 0;
    virtual void report_cancelled() noexcept {}

    const TriggerRank rank;
    const void* const work;

private:
    friend class Counter;
    Deferred::Jobs firing_job_;  // made when it is armed, since becoming due must not fail
};

using TriggerQueue = std::multimap<TriggerRank, std::unique_ptr<Trigger>>;

class alignas(cache_line) Counter final : public Tally,
                                          public WriteObserver,
                                          public Hook<>,
                                          public std::enable_shared_from_this<Counter> {
public:
    // `home` gives the jobs of the home worker, which changes when workers join.
    Counter(std::function<Deferred&()> home, bool with_descriptor);

    // For any thread.
    std::uint64_t successes() const { return successes_.load(std::memory_order_acquire); }
    std::uint64_t errors() const { return errors_.load(std::memory_order_acquire); }
    void on_remote_write(Deferred& deferred) override { move(successes_, 1, Move::add, deferred); }
    bool has_triggers() const { return triggers_ > 0; }
    Waiter& waiter() { return waiter_; }  // to sleep on, and for its descriptor
    TriggerRank rank_for(std::uint64_t threshold) { return {threshold, arrivals_++}; }

    // Under the home worker's lock.
    void add_errors(std::uint64_t count) override { move_at_home(errors_, count, Move::add); }
    void set_successes(std::uint64_t value) { move_at_home(successes_, value, Move::set); }
    void set_errors(std::uint64_t value) { move_at_home(errors_, value, Move::set); }
    void allow_remote_writes();
    void arm(std::unique_ptr<Trigger> trigger);
    // As in Waiter. Look at the counts once more afterwards.
    Waiter::Generation prepare_to_sleep();
    void rearm_descriptor();

    // Under no worker's lock. Afterwards every trigger has fired that was due at a value which was read
    // before, unless this is a job that was hurried, which gives false.
    bool fire_due();
    // The same, and then moves the trigger of that rank to `disarmed`, if it still waits and is unwanted.
    void disarm_if(TriggerRank rank, const std::function<bool(const Trigger&)>& unwanted,
                   TriggerQueue& disarmed);
    // The same, and then drops all deferred work.
    void drop_work();

private:
    enum class Move { add, set };

    void add_successes_slowly(std::uint64_t count) override { move_at_home(successes_, count, Move::add); }
    [[gnu::noinline]] void move_at_home(std::atomic<std::uint64_t>& count, std::uint64_t value, Move how);
    void move(std::atomic<std::uint64_t>& count, std::uint64_t value, Move how, Deferred& deferred);
    void collect_due(std::uint64_t successes, std::uint64_t errors, Deferred& deferred);
    std::unique_lock<std::mutex> drain_due();

    std::atomic<std::uint64_t> errors_ = 0;
    std::atomic<std::uint64_t> arrivals_ = 0;
    std::function<Deferred&()> home_;

    std::mutex firing_;  // keeps triggers in order, and is taken before any worker's lock
    std::mutex mutex_;   // guards what follows, and is taken after
    bool remote_writes_ = false;
    Waiter waiter_;
    TriggerQueue armed_;
    TriggerQueue armed_work_;
    TriggerQueue due_;
    // Each counts a trigger until it has fired.
    std::atomic<std::size_t> triggers_ = 0;
    std::atomic<std::size_t> due_triggers_ = 0;
};

}  // namespace srd::rdm
