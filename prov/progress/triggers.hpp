// Work that waits for a counter to reach a threshold: FI_TRIGGER, and the deferred work queue.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <variant>

#include "completion/counter.hpp"
#include "rdm/request.hpp"

namespace srd::rdm {

class Endpoint;

struct Trigger {
    struct Transfer {
        Endpoint* endpoint;
        RemoteRequest request;
    };
    struct CounterUpdate {
        std::shared_ptr<Counter> counter;
        std::uint64_t value;
        bool add;
    };

    std::variant<Transfer, CounterUpdate> work;
    // The program's fi_deferred_work, whose threshold also counts errors. Null for FI_TRIGGER.
    const void* deferred = nullptr;

    const Transfer* transfer_on(const Endpoint& endpoint) const {
        const auto* transfer = std::get_if<Transfer>(&work);
        return transfer && transfer->endpoint == &endpoint ? transfer : nullptr;
    }
};

class Triggers {
public:
    List<Counter>& changed_counters() { return changed_; }

    void arm(Counter& counter, std::uint64_t threshold, Trigger trigger);

    // Counters move deep inside the protocol, where nothing can be posted. So callers run this on their way
    // out.
    void fire_due() {
        if (!changed_.empty()) [[unlikely]]
            fire();
    }

    // Removes up to `limit` triggers, and says how many.
    std::size_t remove_if(const std::function<bool(const Counter&, const Trigger&)>& unwanted,
                          std::size_t limit = SIZE_MAX);

private:
    void fire();

    // Equal thresholds keep the order in which they were armed.
    std::multimap<std::pair<Counter*, std::uint64_t>, Trigger> armed_;
    List<Counter> changed_;
};

}  // namespace srd::rdm
