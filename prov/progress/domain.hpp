// What the endpoints of a domain share: one lock, the registered memory, the triggers and the progress
// thread.
#pragma once

#include <sys/types.h>

#include <vector>

#include "base/biased_lock.hpp"
#include "base/settings.hpp"
#include "progress/progress_thread.hpp"
#include "progress/triggers.hpp"
#include "rdm/endpoint.hpp"

namespace srd::rdm {

class Domain : public Hook<> {
public:
    Domain(Settings settings, bool automatic_progress);
    ~Domain();

    // Guards everything in the domain, at every threading level: the progress thread is always there.
    BiasedLock::Guard lock() { return BiasedLock::Guard(lock_); }

    const Settings& settings() const { return settings_; }
    RegionTable& regions() { return regions_; }
    Triggers& triggers() { return triggers_; }
    const std::vector<Endpoint*>& endpoints() const { return endpoints_; }
    void hand_over(Endpoint& endpoint) { thread_.hand_over(endpoint); }
    // Once this returns, nothing touches the region's memory.
    void revoke(const MemoryOwner& region);

    // These take the lock themselves.
    std::unique_ptr<Endpoint> open(const Endpoint::Options& options);
    void start(Endpoint& endpoint, const Bindings& bindings);
    // For an endpoint that was started. Delivers, within a bound, what it has reported as sent.
    void stop(Endpoint& endpoint);

    // A forked child has no thread, and shares its parent's sockets and rings, which it must leave alone.
    bool inherited() const;
    // Stops every endpoint that the exiting process left open.
    static void shut_down_all();

private:
    void wind_down(std::span<Endpoint* const> endpoints);

    BiasedLock lock_;
    Triggers triggers_;
    Settings settings_;
    RegionTable regions_;
    std::vector<Endpoint*> endpoints_;
    pid_t process_;
    ProgressThread thread_;
};

}  // namespace srd::rdm
