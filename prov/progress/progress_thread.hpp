// Stands in for the NIC that keeps working while a program computes or sleeps.
//
// While the program polls an endpoint, the thread only looks in now and then, without the lock, and watches
// the descriptors that quick polls skip. Once the polls stop it runs the whole protocol, and sleeps on the
// devices' descriptors when there is nothing to do. An idle endpoint costs no CPU, even while others are
// busy. A worker that a thread holds for long is passed over, so that the others are still served.
//
// It also answers srd-stat, whatever the program is doing.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/activity.hpp"
#include "diag/stat_server.hpp"
#include "progress/idle_endpoints.hpp"
#include "progress/worker.hpp"

namespace srd::progress {

// All but hand_over() are called under no worker's lock.
class ProgressThread {
public:
    // An `eager` thread, for FI_PROGRESS_AUTO, takes over sooner from a program that polls only briefly.
    explicit ProgressThread(bool eager);
    ProgressThread(const ProgressThread&) = delete;
    ProgressThread& operator=(const ProgressThread&) = delete;
    ~ProgressThread();

    Alarm& alarm() { return alarm_; }
    void add(const WorkerRef& worker, rdm::Endpoint& endpoint);
    // Afterwards the thread holds none of the endpoint's descriptors.
    void remove(rdm::Endpoint& endpoint);
    // The program is going to sleep until this endpoint has done something.
    void hand_over(rdm::Endpoint& endpoint);

    // Has the thread run `last_job` and end. It waits only while that makes headway, since a program may exit
    // from a signal handler that interrupted the lock's holder.
    void stop(std::function<void()> last_job);
    void note_headway() { made_headway_ = true; }

private:
    // It is in `watched_`, or else among the idle ones.
    struct Schedule : IdleEndpoints::Entry, Hook<> {
        Schedule(const WorkerRef& worker, rdm::Endpoint& endpoint, Duration patience)
            : Entry(endpoint), worker(worker), patience(patience) {}

        WorkerRef worker;
        std::uint64_t number = 0;  // in the order of adding
        std::uint64_t polls = 0;   // as last seen
        Time attended_until{};
        Duration patience;
        Time tick_at{};
        bool ticking = true;
        Time sweep_at = never;
        Time wake_at{};   // while it is parked
        Time retry_at{};  // after its worker could not be had
        bool readable = false;
        unsigned idle_looks = 0;                // in a row
        std::optional<rdm::Snapshot> snapshot;  // for a report that waits for other workers
    };

    template <class Change>
    void visit(Change change);
    void start();
    void run();
    void look_and_sleep();
    void watch_again(Schedule& schedule);
    Time retry_postponed();
    Time look_after(Schedule& schedule, std::vector<pollfd>& fds);
    [[nodiscard]] bool serve(Schedule& schedule, bool attended);
    std::string report();

    Duration least_patience_;
    Duration most_patience_;
    alignas(cache_line) Alarm alarm_;
    EventDescriptor interrupt_;
    std::optional<rdm::StatServer> stat_server_;  // while the thread is there to answer

    // The thread holds this even as it sleeps, and lets go only for visitors.
    std::mutex mutex_;
    std::condition_variable visitors_gone_;
    std::atomic<int> visitors_ = 0;
    std::unordered_map<const Activity*, Schedule> schedules_;
    std::uint64_t added_ = 0;
    List<Schedule> watched_;
    IdleEndpoints idle_{alarm_};
    Deferred::Jobs postponed_;  // for want of a lock
    Time retry_postponed_at_{};
    Time report_by_{};  // while srd-stat waits
    std::vector<pollfd> fds_;

    std::atomic<bool> stopping_ = false;
    std::atomic<bool> made_headway_ = false;
    std::function<void()> last_job_;
    std::promise<void> ended_;
    std::thread thread_;
};

}  // namespace srd::progress
