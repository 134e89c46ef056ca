#include "progress/triggers.hpp"

namespace srd::progress {
namespace {

using rdm::Counter, rdm::Trigger;

struct TriggeredTransfer final : Trigger {
    TriggeredTransfer(const WorkerRef& worker, rdm::Endpoint& endpoint, const rdm::RemoteRequest& request,
                      const void* work)
        : Trigger(work), worker(worker), endpoint(endpoint), request(request) {}

    void fire() noexcept override {
        const WorkerLock lock(worker);
        endpoint.post_unattended(request);
    }
    void report_cancelled() noexcept override {
        const WorkerLock lock(worker);
        endpoint.report_cancelled(request);
    }

    WorkerRef worker;
    rdm::Endpoint& endpoint;
    rdm::RemoteRequest request;
    // So that its completion has room, whenever it fires.
    rdm::Endpoint::Admission admission = [this] {
        const WorkerLock lock(worker);
        return endpoint.admit_unattended();
    }();
};

struct TriggeredChange final : Trigger {
    TriggeredChange(const WorkerRef& worker, std::shared_ptr<Counter> counter, CounterChange change,
                    std::uint64_t value, const void* work)
        : Trigger(work), worker(worker), counter(std::move(counter)), change(change), value(value) {}

    void fire() noexcept override {
        const WorkerLock lock(worker);
        (*counter.*change)(value);
    }

    WorkerRef worker;
    std::shared_ptr<Counter> counter;
    CounterChange change;
    std::uint64_t value;
};

// Picks the triggered transfers that are `wanted`.
auto transfers(auto& wanted) {
    return [&wanted](const Trigger& trigger) {
        const auto* transfer = dynamic_cast<const TriggeredTransfer*>(&trigger);
        return transfer && wanted(*transfer);
    };
}

}  // namespace

std::unique_ptr<Trigger> trigger_transfer(const WorkerRef& worker, rdm::Endpoint& endpoint,
                                          const rdm::RemoteRequest& request, const void* work) {
    return std::make_unique<TriggeredTransfer>(worker, endpoint, request, work);
}

std::unique_ptr<Trigger> trigger_change(const WorkerRef& worker, std::shared_ptr<Counter> counter,
                                        CounterChange change, std::uint64_t value, const void* work) {
    return std::make_unique<TriggeredChange>(worker, std::move(counter), change, value, work);
}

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

bool Triggers::cancel(const rdm::Endpoint& endpoint, const void* context) {
    bool found = false;
    const auto first_match = [&](const TriggeredTransfer& transfer) {
        return &transfer.endpoint == &endpoint && !transfer.work && transfer.request.context == context &&
               !std::exchange(found, true);
    };
    return disarm_if(transfers(first_match), OnDisarm::cancelled) > 0;
}

void Triggers::cancel_users_of(const MemoryOwner& region) {
    const auto uses = [&](const TriggeredTransfer& transfer) { return transfer.request.uses(region); };
    disarm_if(transfers(uses), OnDisarm::cancelled);
}

void Triggers::drop_transfers_on(const rdm::Endpoint& endpoint) {
    const auto on_it = [&](const TriggeredTransfer& transfer) { return &transfer.endpoint == &endpoint; };
    disarm_if(transfers(on_it), OnDisarm::nothing);
}

bool Triggers::drop_work(const void* work) {
    return disarm_if([&](const Trigger& trigger) { return trigger.work == work; }, OnDisarm::nothing) > 0;
}

void Triggers::drop_all_work(Counter* counter) {
    const auto is_work = [](const Trigger& trigger) { return trigger.work != nullptr; };
    if (!counter) return void(disarm_if(is_work, OnDisarm::nothing));
    rdm::TriggerQueue dropped;
    counter->disarm_if(is_work, dropped);
}

std::size_t Triggers::disarm_if(const std::function<bool(const Trigger&)>& unwanted, OnDisarm report) {
    const Deferred::Runner runner;
    const std::lock_guard lock(mutex_);
    rdm::TriggerQueue disarmed;
    for (Counter& counter : counters_) counter.disarm_if(unwanted, disarmed);
    // Only now, since a cancellation is counted, and could make another of them due.
    if (report == OnDisarm::cancelled) {
        for (const auto& entry : disarmed) entry.second->report_cancelled();
    }
    return disarmed.size();
}

}  // namespace srd::progress
