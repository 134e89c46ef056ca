// A worker is what one thread drives: some endpoints, the queues and counters bound to them, and their lock.
//
// Every such object starts with a worker of its own, and those that are bound together join for good. One of
// two that join is retired and points to the other, so a thread that still comes to it is sent on. It is
// never biased again, which is why the fast way in needs no test for that.
#pragma once

#include <memory>
#include <vector>

#include "base/biased_lock.hpp"
#include "base/deferred.hpp"
#include "rdm/endpoint.hpp"

namespace srd::progress {

// It is reached through a WorkerLock.
class alignas(cache_line) Worker : public std::enable_shared_from_this<Worker> {
public:
    Deferred& deferred() { return deferred_; }
    // For a job that can be done without, if there is no memory for it.
    void try_defer(Deferred::Job job) noexcept;

    const std::vector<rdm::Endpoint*>& endpoints() const { return endpoints_; }
    bool has(const rdm::Endpoint& endpoint) const;
    void add(rdm::Endpoint& endpoint);
    void remove(rdm::Endpoint& endpoint) { std::erase(endpoints_, &endpoint); }

    // Polls an endpoint for the program.
    void progress(rdm::Endpoint& endpoint) {
        if (endpoint.progress()) [[unlikely]]
            defer_yield();
    }

private:
    friend class WorkerRef;
    friend class WorkerLock;
    friend class QuickLock;

    [[gnu::noinline]] void defer_yield();

    BiasedLock lock_;
    Deferred deferred_;
    std::vector<rdm::Endpoint*> endpoints_;
    std::size_t joined_ = 1;  // how many workers it stands for
    std::atomic<Worker*> successor_ = nullptr;
    std::shared_ptr<Worker> successor_keeper_;
};

// An object's way to its worker, whichever that has become.
class WorkerRef {
public:
    WorkerRef() : WorkerRef(std::make_shared<Worker>()) {}
    explicit WorkerRef(std::shared_ptr<Worker> worker) : latest_(worker.get()), first_(std::move(worker)) {}
    WorkerRef(const WorkerRef& other) : latest_(other.latest_.load()), first_(other.first_) {}
    WorkerRef& operator=(const WorkerRef&) = delete;

    // The answer holds only while its lock is held, or nothing joins.
    Worker& current() const;
    bool wanted() const { return current().lock_.wanted(); }
    void unbias(BiasedLock::Unbias& batch) const { batch.add(current().lock_); }

    // For one caller at a time among all the workers concerned, who holds none of their locks.
    void join(const WorkerRef& other) const;

private:
    friend class WorkerLock;
    friend class QuickLock;

    mutable std::atomic<Worker*> latest_;
    std::shared_ptr<Worker> first_;  // keeps all its successors
};

// Holds a worker. On the way out it lets go, runs the jobs that were deferred, and polls again.
//
// Whoever holds several takes them in the order of their addresses, inside a Deferred::Runner.
class [[nodiscard]] WorkerLock {
public:
    struct IfUndisturbed {};
    struct ForJob {};

    explicit WorkerLock(const WorkerRef& worker)
        : worker_(worker.latest_.load(std::memory_order_acquire)), seat_(worker_->lock_.enter()) {
        if (!seat_) [[unlikely]]
            worker_ = lock(worker);
    }
    // These may fail. The second leaves alone a worker that another thread is using, and the third fails only
    // in a job that is hurried.
    WorkerLock(const WorkerRef& worker, Duration patience);
    WorkerLock(const WorkerRef& worker, IfUndisturbed);
    WorkerLock(const WorkerRef& worker, ForJob);
    WorkerLock(const WorkerLock&) = delete;
    ~WorkerLock() {
        if (seat_ && worker_->deferred_.empty()) [[likely]]
            seat_->leave();
        else
            leave(worker_, seat_);
    }

    explicit operator bool() const { return worker_; }
    Worker& operator*() const { return *worker_; }
    Worker* operator->() const { return worker_; }

private:
    friend class QuickLock;

    static Worker* acquire(const WorkerRef& worker, auto attempt);
    [[gnu::noinline]] static Worker* lock(const WorkerRef& worker);
    static Worker* try_lock(const WorkerRef& worker, Duration patience);
    [[gnu::noinline]] static void leave(Worker* worker, BiasedLock::Seat* seat) noexcept;

    Worker* worker_;
    BiasedLock::Seat* seat_ = nullptr;
};

// Holds a worker if this thread has its bias, for an attempt that does not throw. One of the last two ends
// it.
class QuickLock {
public:
    [[gnu::always_inline]] explicit QuickLock(const WorkerRef& worker)
        : worker_(worker.latest_.load(std::memory_order_acquire)), seat_(worker_->lock_.enter()) {}

    explicit operator bool() const { return seat_; }
    void leave_with_no_job() { seat_->leave(); }
    [[gnu::always_inline]] void leave() {
        rarely(!worker_->deferred_.empty()) ? WorkerLock::leave(worker_, seat_) : seat_->leave();
    }

private:
    Worker* worker_;
    BiasedLock::Seat* seat_;
};

}  // namespace srd::progress
