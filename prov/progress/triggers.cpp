#include "progress/triggers.hpp"

#include <forward_list>

namespace srd::progress {
namespace {

using rdm::Counter, rdm::Trigger;

// A trigger that can be found for as long as it waits or fires.
class ListedTrigger : public Trigger {
public:
    ListedTrigger(TriggerIndex& index, const Triggers::Condition& condition, const void* work)
        : Trigger(condition.counter.rank_for(condition.threshold), work),
          index_(index),
          counter_(condition.counter) {
        list_under(work);
    }

    void list_under(const void* key) {
        if (key) listings_.emplace_front(index_, TriggerIndex::Entry{key, &counter_, rank});
    }

private:
    TriggerIndex& index_;
    Counter& counter_;
    std::forward_list<TriggerIndex::Listing> listings_;
};

struct TriggeredTransfer final : ListedTrigger {
    TriggeredTransfer(TriggerIndex& index, const Triggers::Condition& condition, const void* work,
                      const WorkerRef& worker, rdm::Endpoint& endpoint, const rdm::RemoteRequest& request,
                      std::unique_ptr<rdm::Relay> relay)
        : ListedTrigger(index, condition, work),
          worker(worker),
          endpoint(endpoint),
          request(request),
          relay(std::move(relay)) {
        list_under(&endpoint);
        if (!work) list_under(request.context);
        for (const Buffers* buffers : {&request.buffers, &request.compares, &request.results}) {
            for (const Slice& part : buffers->parts()) list_under(part.owner);
        }
    }

    bool fire() noexcept override {
        const WorkerLock lock(worker, WorkerLock::ForJob{});
        if (lock) endpoint.post_unattended(start());
        return static_cast<bool>(lock);
    }
    void report_cancelled() noexcept override {
        const WorkerLock lock(worker);
        endpoint.report_cancelled(start());
    }
    const rdm::RemoteRequest& start() {
        if (relay) {
            request.counter = relay.get();
            endpoint.retain(std::move(relay));
        }
        return request;
    }

    WorkerRef worker;
    rdm::Endpoint& endpoint;
    rdm::RemoteRequest request;
    std::unique_ptr<rdm::Relay> relay;
    // So that its completion has room, whenever it fires.
    rdm::Endpoint::Admission admission = [this] {
        const WorkerLock lock(worker);
        return endpoint.admit_unattended();
    }();
};

struct TriggeredChange final : ListedTrigger {
    TriggeredChange(TriggerIndex& index, const Triggers::Condition& condition, const void* work,
                    const WorkerRef& worker, std::weak_ptr<Counter> target, CounterChange change,
                    std::uint64_t value)
        : ListedTrigger(index, condition, work),
          worker(worker),
          target(std::move(target)),
          change(change),
          value(value) {}

    bool fire() noexcept override {
        const WorkerLock lock(worker, WorkerLock::ForJob{});
        if (!lock) return false;
        if (const std::shared_ptr<Counter> open = target.lock()) (*open.*change)(value);
        return true;
    }

    WorkerRef worker;
    std::weak_ptr<Counter> target;
    CounterChange change;
    std::uint64_t value;
};

void arm_on(const Triggers::Condition& condition, std::unique_ptr<Trigger> trigger) {
    const WorkerLock lock(condition.home);
    condition.counter.arm(std::move(trigger));
}

// Picks the triggered transfers that are `wanted`.
auto transfers(auto& wanted) {
    return [&wanted](const Trigger& trigger) {
        const auto* transfer = dynamic_cast<const TriggeredTransfer*>(&trigger);
        return transfer && wanted(*transfer);
    };
}

}  // namespace

void Triggers::add(Counter& counter) {
    const std::lock_guard lock(mutex_);
    counters_.push_back(counter);
}

void Triggers::remove(Counter& counter) {
    counter.fire_due();
    if (counter.has_triggers()) refuse(FI_EBUSY, "triggers wait on the counter; cancel them first");
    const std::lock_guard lock(mutex_);
    counter.unlink();
}

void Triggers::arm_transfer(const Condition& condition, const void* work, const WorkerRef& worker,
                            rdm::Endpoint& endpoint, const rdm::RemoteRequest& request,
                            std::unique_ptr<rdm::Relay> relay) {
    arm_on(condition, std::make_unique<TriggeredTransfer>(index_, condition, work, worker, endpoint, request,
                                                          std::move(relay)));
}

void Triggers::arm_change(const Condition& condition, const void* work, const WorkerRef& worker,
                          std::weak_ptr<Counter> target, CounterChange change, std::uint64_t value) {
    arm_on(condition, std::make_unique<TriggeredChange>(index_, condition, work, worker, std::move(target),
                                                        change, value));
}

bool Triggers::cancel(const rdm::Endpoint& endpoint, const void* context) {
    const auto matches = [&](const TriggeredTransfer& transfer) {
        return &transfer.endpoint == &endpoint && !transfer.work && transfer.request.context == context;
    };
    return disarm(context, transfers(matches), OnDisarm::cancelled, 1) > 0;
}

void Triggers::cancel_users_of(const MemoryOwner& region) {
    const auto uses = [&](const TriggeredTransfer& transfer) { return transfer.request.uses(region); };
    disarm(&region, transfers(uses), OnDisarm::cancelled);
}

void Triggers::drop_transfers_on(const rdm::Endpoint& endpoint, std::uint64_t directions) {
    const auto on_it = [&](const TriggeredTransfer& transfer) {
        return &transfer.endpoint == &endpoint && (transfer.request.kind & directions);
    };
    disarm(&endpoint, transfers(on_it), OnDisarm::nothing);
}

bool Triggers::drop_work(const void* work) {
    return disarm(
               work, [&](const Trigger& trigger) { return trigger.work == work; }, OnDisarm::nothing) > 0;
}

void Triggers::drop_all_work(Counter* counter) {
    const Deferred::Runner runner;
    const std::lock_guard lock(mutex_);
    if (counter) return counter->drop_work();
    for (Counter& each : counters_) each.drop_work();
}

std::size_t Triggers::disarm(const void* key, const std::function<bool(const Trigger&)>& unwanted,
                             OnDisarm report, std::size_t most) {
    const Deferred::Runner runner;
    const std::lock_guard lock(mutex_);
    rdm::TriggerQueue disarmed;
    for (auto entry = index_.after({key}); entry && disarmed.size() < most; entry = index_.after(*entry))
        entry->counter->disarm_if(entry->rank, unwanted, disarmed);
    // Only now, since a cancellation is counted, and could make another of them due.
    if (report == OnDisarm::cancelled) {
        for (const auto& entry : disarmed) entry.second->report_cancelled();
    }
    return disarmed.size();
}

}  // namespace srd::progress
