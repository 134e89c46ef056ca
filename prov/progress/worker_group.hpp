// The workers of one domain, and all that must reach more than one of them. Nothing here is on the way of a
// message, and it is called under no worker's lock unless it says so.
#pragma once

#include <sys/types.h>

#include <list>
#include <set>
#include <unordered_map>

#include "progress/progress_thread.hpp"
#include "progress/triggers.hpp"
#include "progress/worker_list.hpp"

namespace srd::progress {

class WorkerGroup : public Hook<> {
public:
    WorkerGroup(bool automatic_progress, bool print_stats);
    ~WorkerGroup();

    Alarm& alarm() { return thread_.alarm(); }
    Triggers& triggers() { return triggers_; }

    void join(const WorkerRef& one, const WorkerRef& other);
    // The worker has joined those of the queues and counters in `bindings`.
    void start(const WorkerRef& worker, rdm::Endpoint& endpoint, const rdm::Bindings& bindings);
    // For endpoints that were started. The first delivers what they have reported as sent to the peers that
    // live, and ends their links. The second does so if need be, and then destroys it.
    void stop(std::span<rdm::Endpoint* const> endpoints);
    void close(std::unique_ptr<rdm::Endpoint>& endpoint);
    // Afterwards nothing touches the buffers of its operations in these directions.
    void abandon(const WorkerRef& worker, rdm::Endpoint& endpoint, std::uint64_t directions);

    // Runs `change` while it holds every worker that reads the table, or with null every worker.
    void pause(const rdm::AddressTable* readers_of, const std::function<void()>& change);
    // Keeps pause() out, and disturbs no worker.
    std::unique_lock<std::mutex> exclude_changes() { return std::unique_lock(mutex_); }

    // Afterwards nothing touches the region's memory. It holds each worker at least once, and one at a time.
    void revoke(const MemoryOwner& region);

    // Polls, for the program, the workers that no other thread is using.
    void progress_undisturbed();
    // The program is going to sleep until an endpoint has done something. The first may be under its lock.
    void hand_over(rdm::Endpoint& endpoint) { thread_.hand_over(endpoint); }
    void hand_over_all();

    // A forked child has no thread, and shares its parent's sockets and rings, which it must leave alone.
    bool inherited() const;
    // Stops every endpoint that the exiting process left open.
    static void shut_down_all();

private:
    struct Member {
        WorkerRef worker;
        rdm::Endpoint* endpoint;
        const rdm::AddressTable* addresses;
    };
    using Workers = WorkerList;

    Workers list_workers(const rdm::AddressTable* readers_of) const;
    Workers workers();
    void enlist(const Member& member);
    void dismiss(const rdm::Endpoint* endpoint);
    const Member& member_for(const rdm::Endpoint& endpoint);
    // Peers take the goodbye of one context of a scalable endpoint for that of all.
    enum class Goodbye { each_when_done, together };
    void wind_down(std::span<const Member> members, Goodbye goodbye = Goodbye::each_when_done);
    void wind_down_all();

    bool print_stats_;
    pid_t process_;
    Triggers triggers_;
    std::mutex mutex_;  // guards the next four, and joins; it is taken before any worker's lock
    std::list<Member> members_;
    std::unordered_map<const rdm::Endpoint*, std::list<Member>::iterator> by_endpoint_;
    std::unordered_map<const rdm::AddressTable*, std::set<const rdm::Endpoint*>> readers_;
    Workers workers_;  // at least those of the members, and at most about twice as many
    ProgressThread thread_;
};

}  // namespace srd::progress
