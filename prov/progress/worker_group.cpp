#include "progress/worker_group.hpp"

#include <unistd.h>

#include <algorithm>

#include "base/log.hpp"
#include "base/per_process.hpp"

namespace srd::progress {
namespace {

constexpr Duration goodbye_bound = 200ms;
constexpr Duration nap = 20us, longest_nap = 1ms;

struct OpenGroups {
    std::mutex mutex;
    List<WorkerGroup> list;
};

// libfabric's destructor calls us after static objects have gone.
OpenGroups& open_groups() { return per_process<OpenGroups>(); }

void print_stats(const Stats& stats) try {
    log::tell_user(concat("srd stats: pid=", ::getpid(), ' ', to_string(stats)));
} catch (const std::bad_alloc&) {
    log::warn("there is no memory to print an endpoint's counters");  // which must not stop it closing
}

void unbias(std::span<const WorkerRef> workers) {
    BiasedLock::Unbias batch;
    for (const WorkerRef& worker : workers) worker.unbias(batch);
}

void hold_all(std::span<const WorkerRef> workers, const std::function<void()>& action) {
    if (workers.empty()) return action();
    const WorkerLock lock(workers.front());
    hold_all(workers.subspan(1), action);
}

}  // namespace

WorkerGroup::WorkerGroup(bool automatic_progress, bool print_stats)
    : print_stats_(print_stats),
      process_(::getpid()),
      workers_(list_workers(nullptr)),
      thread_(automatic_progress) {
    const std::lock_guard lock(open_groups().mutex);
    open_groups().list.push_back(*this);
}

WorkerGroup::~WorkerGroup() {
    const std::lock_guard lock(open_groups().mutex);
    unlink();
}

bool WorkerGroup::inherited() const { return ::getpid() != process_; }

// Each once, and in the order in which to lock them.
WorkerGroup::Workers WorkerGroup::list_workers(const rdm::AddressTable* readers_of) const {
    std::vector<Worker*> found;
    if (!readers_of) {
        for (const Member& member : members_) found.push_back(&member.worker.current());
    } else if (const auto readers = readers_.find(readers_of); readers != readers_.end()) {
        for (const rdm::Endpoint* reader : readers->second)
            found.push_back(&by_endpoint_.at(reader)->worker.current());
    }
    const std::size_t capacity = 2 * found.size();
    std::sort(found.begin(), found.end(), std::less<>());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    Workers workers(capacity);
    for (Worker* worker : found) workers.append(WorkerRef(worker->shared_from_this()));
    return workers;
}

WorkerGroup::Workers WorkerGroup::workers() {
    const std::lock_guard lock(mutex_);
    return workers_;
}

void WorkerGroup::join(const WorkerRef& one, const WorkerRef& other) {
    if (&one.current() == &other.current()) return;
    const Deferred::Runner runner;
    const std::lock_guard lock(mutex_);
    one.join(other);
}

void WorkerGroup::enlist(const Member& member) {
    std::list<Member> one{member};
    by_endpoint_.emplace(member.endpoint, one.begin());
    members_.splice(members_.end(), one);
    readers_[member.addresses].insert(member.endpoint);
    if (workers_.full())
        workers_ = list_workers(nullptr);
    else if (WorkerLock(member.worker)->endpoints().empty())
        workers_.append(member.worker);
}

// Also undoes what part of enlist() was done.
void WorkerGroup::dismiss(const rdm::Endpoint* endpoint) {
    const auto found = by_endpoint_.extract(endpoint);
    if (!found) return;
    if (const auto readers = readers_.find(found.mapped()->addresses); readers != readers_.end()) {
        readers->second.erase(endpoint);
        if (readers->second.empty()) readers_.erase(readers);
    }
    members_.erase(found.mapped());
    try {
        if ((*workers_).size() > 2 * members_.size()) workers_ = list_workers(nullptr);
    } catch (const std::bad_alloc&) {  // a worker too many does no harm
    }
}

void WorkerGroup::start(const WorkerRef& worker, rdm::Endpoint& endpoint, const rdm::Bindings& bindings) {
    try {
        {
            const Deferred::Runner runner;
            const std::lock_guard lock(mutex_);
            enlist({worker, &endpoint, bindings.addresses});
            const WorkerLock held(worker);
            held->add(endpoint);
            endpoint.start(bindings);
        }
        thread_.add(worker, endpoint);
    } catch (...) {
        const Deferred::Runner runner;
        const std::lock_guard lock(mutex_);
        {
            const WorkerLock held(worker);
            held->remove(endpoint);
            endpoint.stop_sharing();
        }
        dismiss(&endpoint);
        throw;
    }
}

const WorkerGroup::Member& WorkerGroup::member_for(const rdm::Endpoint& endpoint) {
    const std::lock_guard lock(mutex_);
    return *by_endpoint_.at(&endpoint);
}

void WorkerGroup::stop(std::span<rdm::Endpoint* const> endpoints) {
    std::vector<Member> members;
    members.reserve(endpoints.size());
    for (rdm::Endpoint* endpoint : endpoints) {
        thread_.remove(*endpoint);
        members.push_back(member_for(*endpoint));
    }
    wind_down(members, Goodbye::together);
}

void WorkerGroup::abandon(const WorkerRef& worker, rdm::Endpoint& endpoint, std::uint64_t directions) {
    triggers_.drop_transfers_on(endpoint, directions);
    for (;; pause_for(nap)) {
        const WorkerLock held(worker);
        if (!held->has(endpoint)) return;  // the process is exiting
        endpoint.activity().wake_soon();
        if (endpoint.abandon(directions)) return;
        endpoint.poll(QueuePair::Depth::thorough);
    }
}

void WorkerGroup::close(std::unique_ptr<rdm::Endpoint>& endpoint) {
    thread_.remove(*endpoint);
    wind_down({&member_for(*endpoint), 1});

    Deferred last_jobs;
    Deferred::Runner runner;
    std::unique_lock lock(mutex_);  // the address table knows of the endpoint
    endpoint->defer_to(last_jobs);
    dismiss(endpoint.get());
    endpoint.reset();
    lock.unlock();
    runner.add(last_jobs.take());
}

void WorkerGroup::pause(const rdm::AddressTable* readers_of, const std::function<void()>& change) {
    const Deferred::Runner runner;
    const std::lock_guard lock(mutex_);
    const Workers readers = list_workers(readers_of);
    unbias(*readers);
    hold_all(*readers, change);
}

void WorkerGroup::revoke(const MemoryOwner& region) {
    triggers_.cancel_users_of(region);
    const Workers all = workers();
    for (bool done = false; !done;) {
        done = true;
        bool worked = false;
        unbias(*all);
        for (const WorkerRef& ref : *all) {
            const WorkerLock worker(ref);
            for (rdm::Endpoint* endpoint : worker->endpoints()) {
                if (endpoint->revoke(region)) continue;
                done = false;
                worked |= endpoint->poll(QueuePair::Depth::thorough);
                endpoint->activity().wake_soon();
            }
        }
        if (!done && !worked) pause_for(nap);
    }
}

void WorkerGroup::progress_undisturbed() {
    const Workers all = workers();
    for (const WorkerRef& ref : *all) {
        if (const WorkerLock worker(ref, WorkerLock::IfUndisturbed{}); worker) {
            for (rdm::Endpoint* endpoint : worker->endpoints()) worker->progress(*endpoint);
        }
    }
}

void WorkerGroup::hand_over_all() {
    const std::lock_guard lock(mutex_);
    for (const Member& member : members_) hand_over(*member.endpoint);
}

// At exit another thread may be closing the same endpoint, and whichever is first takes it from its worker.
void WorkerGroup::wind_down(std::span<const Member> members, Goodbye goodbye) {
    const auto for_each_locked = [&](auto action) {
        for (const Member& member : members) {
            if (const WorkerLock worker(member.worker); worker->has(*member.endpoint))
                action(*worker, *member.endpoint);
        }
    };
    Duration tick_interval{};
    for (const Member& member : members) triggers_.drop_transfers_on(*member.endpoint);
    for_each_locked([&](Worker&, rdm::Endpoint& endpoint) {
        tick_interval = endpoint.tick_interval();
        endpoint.begin_closing();
    });

    Duration pause = nap;
    for (Time now = Clock::now(), ticked_at = now, deadline = never; now < deadline; now = Clock::now()) {
        const bool ticks = now - ticked_at >= tick_interval;
        if (ticks) ticked_at = now;
        bool worked = false, owing = false, staying = false, held = false;
        if (goodbye == Goodbye::together) {
            for_each_locked([&](Worker&, rdm::Endpoint& endpoint) {
                held |= !endpoint.has_said_goodbye() && endpoint.owes_delivery();
            });
        }
        for_each_locked([&](Worker&, rdm::Endpoint& endpoint) {
            if (ticks) endpoint.tick();
            worked |= endpoint.poll(QueuePair::Depth::thorough);
            if (!held && !endpoint.has_said_goodbye() && !endpoint.owes_delivery()) {
                endpoint.say_goodbye();
                worked = true;
            }
            staying |= !endpoint.has_said_goodbye();
            owing |= endpoint.owes_delivery();
        });
        if (!owing && !staying) break;
        if (!staying) deadline = std::min(deadline, now + goodbye_bound);
        thread_.note_headway();
        pause = worked ? nap : std::min(pause + nap, longest_nap);
        if (!worked) pause_for(pause);
    }

    for_each_locked([&](Worker& worker, rdm::Endpoint& endpoint) {
        if (print_stats_) print_stats(endpoint.stats());
        worker.remove(endpoint);
    });
}

void WorkerGroup::wind_down_all() try {
    std::unique_lock lock(mutex_);
    const std::vector<Member> members(members_.begin(), members_.end());
    lock.unlock();
    wind_down(members);
} catch (const std::bad_alloc&) {
    // One by one, which needs no list. Those that have been wound down are passed over.
    for (std::size_t index = 0;; ++index) {
        std::unique_lock lock(mutex_);
        if (index >= members_.size()) return;
        const Member member = *std::next(members_.begin(), static_cast<std::ptrdiff_t>(index));
        lock.unlock();
        wind_down({&member, 1});
    }
}

void WorkerGroup::shut_down_all() {
    const std::lock_guard lock(open_groups().mutex);
    for (WorkerGroup& group : open_groups().list) {
        group.thread_.stop([&group] { group.wind_down_all(); });
    }
}

}  // namespace srd::progress
