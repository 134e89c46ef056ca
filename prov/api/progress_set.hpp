// The endpoints that reading a queue or a counter drives, and how to block until they have done something.
#pragma once

#include <bit>
#include <vector>

#include "progress/domain.hpp"

namespace srd::api {

// All but wait() are called under the domain's lock.
class ProgressSet {
public:
    explicit ProgressSet(rdm::Domain& domain) : domain_(domain) {}

    // So that the next add() cannot fail.
    void reserve() { bound_.reserve(std::bit_ceil(bound_.size() + 1)); }
    void add(rdm::Endpoint& endpoint) {
        if (std::find(bound_.begin(), bound_.end(), &endpoint) == bound_.end()) bound_.push_back(&endpoint);
    }
    void remove(rdm::Endpoint& endpoint) { std::erase(bound_, &endpoint); }

    void progress() {
        for (rdm::Endpoint* endpoint : endpoints()) {
            if (endpoint->progress()) std::this_thread::yield();
        }
        domain_.triggers().fire_due();
    }

    // The program is going to sleep, and the progress thread must carry on at once.
    void hand_over() {
        for (rdm::Endpoint* endpoint : endpoints()) domain_.hand_over(*endpoint);
    }

    // Runs `ready` under the lock until it holds, which gives true, or the deadline passes.
    template <class Ready>
    bool wait(rdm::Waiter& waiter, Time deadline, Ready ready) {
        for (const Time sleep_at = Clock::now() + spin_time;;) {
            std::optional<rdm::Waiter::Generation> generation;
            {
                const auto guard = domain_.lock();
                progress();
                if (ready()) return true;
                const Time now = Clock::now();
                if (now >= deadline) return false;
                if (now >= sleep_at) {
                    generation = waiter.prepare_to_sleep();
                    hand_over();
                }
            }
            if (generation) waiter.sleep(*generation, deadline);
        }
    }

private:
    // About what sleeping and being woken would cost.
    static constexpr Duration spin_time = 30us;

    // A counter that only regions or triggers use can be moved by any endpoint.
    const std::vector<rdm::Endpoint*>& endpoints() const {
        return bound_.empty() ? domain_.endpoints() : bound_;
    }

    rdm::Domain& domain_;
    std::vector<rdm::Endpoint*> bound_;
};

}  // namespace srd::api
