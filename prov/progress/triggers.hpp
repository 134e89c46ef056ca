// What triggers do, and finding them again among a domain's counters: FI_TRIGGER, and the deferred work
// queue.
#pragma once

#include <mutex>

#include "completion/relay.hpp"
#include "progress/trigger_index.hpp"
#include "progress/worker.hpp"

namespace srd::progress {

using CounterChange = void (rdm::Counter::*)(std::uint64_t);

// It is called under no worker's lock, and is not on the way of a trigger that fires.
class Triggers {
public:
    struct Condition {
        const WorkerRef& home;  // of the counter
        rdm::Counter& counter;
        std::uint64_t threshold;
    };

    void add(rdm::Counter& counter);
    // Throws if triggers wait on it.
    void remove(rdm::Counter& counter);

    // `work` is as in Trigger. Each takes the lock of its target's `worker`, whichever moved the counter.
    // With a relay, the transfer counts on that.
    void arm_transfer(const Condition& condition, const void* work, const WorkerRef& worker,
                      rdm::Endpoint& endpoint, const rdm::RemoteRequest& request,
                      std::unique_ptr<rdm::Relay> relay);
    void arm_change(const Condition& condition, const void* work, const WorkerRef& worker,
                    std::weak_ptr<rdm::Counter> target, CounterChange change, std::uint64_t value);

    // These report what they disarm as cancelled. The first says whether it found one.
    bool cancel(const rdm::Endpoint& endpoint, const void* context);
    void cancel_users_of(const MemoryOwner& region);

    // These report nothing.
    void drop_transfers_on(const rdm::Endpoint& endpoint, std::uint64_t directions = UINT64_MAX);
    // False if it has started, or was never queued.
    bool drop_work(const void* work);
    // With null, on any counter.
    void drop_all_work(rdm::Counter* counter);

private:
    enum class OnDisarm { nothing, cancelled };

    std::size_t disarm(const void* key, const std::function<bool(const rdm::Trigger&)>& unwanted,
                       OnDisarm report, std::size_t most = SIZE_MAX);

    TriggerIndex index_;
    std::mutex mutex_;  // keeps a counter that the index names from closing
    List<rdm::Counter> counters_;
};

}  // namespace srd::progress
