#pragma once

#include "api/domain.hpp"
#include "api/wait_object.hpp"
#include "progress/poll_set.hpp"

namespace srd::api {

class alignas(cache_line) CounterHandle final : public DomainObject<CounterHandle, fid_cntr, FI_CLASS_CNTR> {
public:
    CounterHandle(Domain& domain, const fi_cntr_attr& attributes, void* context);

    using DomainObject::within;
    static CounterHandle& within(const Domain& domain, fid_cntr* counter) {
        return within(domain, counter ? &counter->fid : nullptr, "a counter");
    }

    // Shared, since deferred work may be counting on it just as the handle closes.
    const std::shared_ptr<rdm::Counter>& core() const { return core_; }
    progress::PollSet& poll_set() { return poll_set_; }

    using Reading = std::uint64_t (rdm::Counter::*)() const;
    std::uint64_t read(Reading reading);
    void change(progress::CounterChange how, std::uint64_t value);
    int wait(std::uint64_t threshold, int timeout_ms);
    // Whether the program may block on the descriptor: only if it has seen the counter's present state.
    bool try_wait();
    progress::Triggers::Condition reaching(std::uint64_t threshold) const {
        return {poll_set_.worker(), *core_, threshold};
    }
    void allow_remote_writes();

    void control(int command, void* argument);
    void close() { domain().workers().triggers().remove(*core_); }

private:
    WaitObject wait_object_;
    progress::PollSet poll_set_;
    std::shared_ptr<rdm::Counter> core_;
    // What the program was last told.
    std::atomic<std::uint64_t> seen_successes_ = 0;
    std::atomic<std::uint64_t> seen_errors_ = 0;
    WaitSet::Membership membership_;
};

}  // namespace srd::api
