#include "progress/worker.hpp"

#include <algorithm>
#include <thread>

namespace srd::progress {
namespace {

void poll_again(const WorkerRef& ref) {
    const WorkerLock worker(ref, WorkerLock::ForJob{});
    if (!worker) return Deferred::Runner::postpone();
    for (rdm::Endpoint* endpoint : worker->endpoints()) {
        if (endpoint->poll(QueuePair::Depth::quick)) endpoint->activity().wake_soon();
    }
}

}  // namespace

void Worker::try_defer(Deferred::Job job) noexcept try {
    deferred_.add(std::move(job));
} catch (const std::bad_alloc&) {
}

void Worker::defer_yield() { try_defer(std::this_thread::yield); }

bool Worker::has(const rdm::Endpoint& endpoint) const {
    return std::ranges::find(endpoints_, &endpoint) != endpoints_.end();
}

void Worker::add(rdm::Endpoint& endpoint) {
    endpoints_.push_back(&endpoint);
    endpoint.defer_to(deferred_);
}

Worker& WorkerRef::current() const {
    Worker* worker = latest_.load(std::memory_order_acquire);
    while (Worker* const successor = worker->successor_.load(std::memory_order_acquire))
        latest_.store(worker = successor, std::memory_order_release);
    return *worker;
}

void WorkerRef::join(const WorkerRef& other) const {
    if (&current() == &other.current()) return;
    const bool ours_is_first = std::less<>()(&current(), &other.current());
    const Deferred::Runner runner;
    const WorkerLock first(ours_is_first ? *this : other), second(ours_is_first ? other : *this);

    // The one that stands for more goes on, which keeps the way to it short.
    Worker *kept = &*first, *retired = &*second;
    if (kept->joined_ < retired->joined_) std::swap(kept, retired);
    kept->endpoints_.reserve(kept->endpoints_.size() + retired->endpoints_.size());
    for (rdm::Endpoint* endpoint : std::exchange(retired->endpoints_, {})) kept->add(*endpoint);
    kept->joined_ += retired->joined_;
    retired->successor_keeper_ = kept->shared_from_this();
    retired->successor_.store(kept, std::memory_order_release);
    retired->lock_.forbid_bias();
}

// Null if an attempt on the lock fails.
Worker* WorkerLock::acquire(const WorkerRef& ref, auto attempt) {
    for (Worker* worker; attempt((worker = &ref.current())->lock_); worker->lock_.unlock()) {
        if (!worker->successor_.load(std::memory_order_relaxed)) return worker;
    }
    return nullptr;
}

Worker* WorkerLock::lock(const WorkerRef& worker) {
    return acquire(worker, [](BiasedLock& lock) {
        lock.lock();
        return true;
    });
}

Worker* WorkerLock::try_lock(const WorkerRef& worker, Duration patience) {
    return acquire(worker, [&](BiasedLock& lock) { return lock.try_lock_for(patience); });
}

WorkerLock::WorkerLock(const WorkerRef& worker, Duration patience) : worker_(try_lock(worker, patience)) {}

WorkerLock::WorkerLock(const WorkerRef& worker, ForJob)
    : worker_(&worker.current()), seat_(worker_->lock_.enter()) {
    if (seat_) return;
    const std::optional<Duration> patience = Deferred::Runner::patience();
    worker_ = patience ? try_lock(worker, *patience) : lock(worker);
}

WorkerLock::WorkerLock(const WorkerRef& worker, IfUndisturbed)
    : worker_(&worker.current()), seat_(worker_->lock_.enter()) {
    if (!seat_) worker_ = acquire(worker, std::mem_fn(&BiasedLock::try_lock_unbiased));
}

void WorkerLock::leave(Worker* worker, BiasedLock::Seat* seat) noexcept {
    if (!worker) return;
    const auto let_go = [&] { seat ? seat->leave() : worker->lock_.unlock(); };
    if (worker->deferred_.empty()) return let_go();
    Deferred::Runner runner;
    if (runner.has_run_long()) {
        for (rdm::Endpoint* endpoint : worker->endpoints_) endpoint->activity().wake_soon();
    } else if (!worker->endpoints_.empty()) {
        try {
            worker->deferred_.add([ref = WorkerRef(worker->shared_from_this())] { poll_again(ref); });
        } catch (const std::bad_alloc&) {  // the next poll will do
        }
    }
    runner.add(worker->deferred_.take());
    let_go();
}

}  // namespace srd::progress
