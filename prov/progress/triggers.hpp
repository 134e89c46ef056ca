// What triggers do, and finding them again among a domain's counters: FI_TRIGGER, and the deferred work
// queue.
#pragma once

#include <mutex>

#include "completion/counter.hpp"
#include "progress/worker.hpp"

namespace srd::progress {

// `work` is as in Trigger. Each takes the lock of its own target, whichever worker moved the counter.
std::unique_ptr<rdm::Trigger> trigger_transfer(const WorkerRef& worker, rdm::Endpoint& endpoint,
                                               const rdm::RemoteRequest& request, const void* work);
using CounterChange = void (rdm::Counter::*)(std::uint64_t);
std::unique_ptr<rdm::Trigger> trigger_change(const WorkerRef& worker, std::shared_ptr<rdm::Counter> counter,
                                             CounterChange change, std::uint64_t value, const void* work);

// It is called under no worker's lock, and is not on the way of a trigger that is armed or fires.
class Triggers {
public:
    void add(rdm::Counter& counter);
    // Throws if triggers wait on it.
    void remove(rdm::Counter& counter);

    // These report what they disarm as cancelled. The first says whether it found one.
    bool cancel(const rdm::Endpoint& endpoint, const void* context);
    void cancel_users_of(const MemoryOwner& region);

    // These report nothing.
    void drop_transfers_on(const rdm::Endpoint& endpoint);
    // False if it has started, or was never queued.
    bool drop_work(const void* work);
    // With null, on any counter.
    void drop_all_work(rdm::Counter* counter);

private:
    enum class OnDisarm { nothing, cancelled };

    std::size_t disarm_if(const std::function<bool(const rdm::Trigger&)>& unwanted, OnDisarm report);

    std::mutex mutex_;
    List<rdm::Counter> counters_;
};

}  // namespace srd::progress
