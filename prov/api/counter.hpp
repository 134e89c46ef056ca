#pragma once

#include "api/domain.hpp"
#include "api/progress_set.hpp"
#include "api/wait_object.hpp"

namespace srd::api {

class Counter final : public DomainObject<Counter, fid_cntr, FI_CLASS_CNTR> {
public:
    Counter(Domain& domain, const fi_cntr_attr& attributes, void* context);

    using DomainObject::within;
    static Counter& within(const Domain& domain, fid_cntr* counter) {
        return within(domain, counter ? &counter->fid : nullptr, "a counter");
    }

    // Shared, since deferred work that is under way may outlive the handle.
    const std::shared_ptr<rdm::Counter>& core() const { return core_; }
    ProgressSet& drivers() { return drivers_; }

    using Reading = std::uint64_t (rdm::Counter::*)() const;
    using Change = void (rdm::Counter::*)(std::uint64_t);
    std::uint64_t read(Reading reading);
    void change(Change how, std::uint64_t value);
    int wait(std::uint64_t threshold, int timeout_ms);
    // Whether the program may block on the descriptor: only if it has seen the counter's present state.
    bool try_wait();

    void control(int command, void* argument) { wait_object_.control(command, argument, core_->waiter()); }
    void close();

private:
    WaitObject wait_object_;
    std::shared_ptr<rdm::Counter> core_;
    ProgressSet drivers_;
    std::uint64_t seen_successes_ = 0;
    std::uint64_t seen_errors_ = 0;
};

}  // namespace srd::api
