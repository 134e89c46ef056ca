#include "api/counter.hpp"

namespace srd::api {
namespace {

template <Counter::Reading reading>
std::uint64_t read(fid_cntr* counter) {
    return Counter::from(counter).read(reading);
}

template <Counter::Change how>
int change(fid_cntr* counter, std::uint64_t value) {
    Counter::from(counter).change(how, value);
    return 0;
}

int wait(fid_cntr* counter, std::uint64_t threshold, int timeout_ms) {
    return Counter::from(counter).wait(threshold, timeout_ms);
}

constinit fi_ops_cntr counter_ops{
    .size = sizeof(fi_ops_cntr),
    .read = guarded<read<&rdm::Counter::successes>>,
    .readerr = guarded<read<&rdm::Counter::errors>>,
    .add = guarded<change<&rdm::Counter::add_successes>>,
    .set = guarded<change<&rdm::Counter::set_successes>>,
    .wait = guarded<wait>,
    .adderr = guarded<change<&rdm::Counter::add_errors>>,
    .seterr = guarded<change<&rdm::Counter::set_errors>>,
};

}  // namespace

Counter::Counter(Domain& domain, const fi_cntr_attr& attributes, void* context)
    : DomainObject(domain, context),
      wait_object_(attributes.wait_obj),
      core_(std::make_shared<rdm::Counter>(domain.core().triggers().changed_counters(),
                                           wait_object_.has_descriptor())),
      drivers_(domain.core()) {
    allow_only(attributes.flags, 0);
    if (attributes.events != FI_CNTR_EVENTS_COMP) refuse(FI_ENOSYS, "a counter can count only completions");
    ops = &counter_ops;
}

std::uint64_t Counter::read(Reading reading) {
    const auto guard = lock();
    drivers_.progress();
    return (reading == &rdm::Counter::errors ? seen_errors_ : seen_successes_) = (*core_.*reading)();
}

void Counter::change(Change how, std::uint64_t value) {
    const auto guard = lock();
    (*core_.*how)(value);
    if (how == &rdm::Counter::set_errors) seen_errors_ = value;
    domain().core().triggers().fire_due();
}

// It works with FI_WAIT_NONE too, which upstream's tests rely on.
// An error that the program has not heard of ends the wait even if it came first: the progress thread may
// have counted it just before the call, and then the threshold would never be reached.
int Counter::wait(std::uint64_t threshold, int timeout_ms) {
    const std::uint64_t errors_before = [&] {
        const auto guard = lock();
        return seen_errors_;
    }();
    int result = -FI_ETIMEDOUT;
    drivers_.wait(core_->waiter(), deadline_after(timeout_ms), [&] {
        seen_successes_ = core_->successes();
        if (seen_successes_ >= threshold) {
            result = 0;
        } else if (core_->errors() != errors_before) {
            seen_errors_ = core_->errors();
            result = -FI_EAVAIL;
        }
        return result != -FI_ETIMEDOUT;
    });
    return result;
}

bool Counter::try_wait() {
    wait_object_.require_descriptor();
    const auto guard = lock();
    drivers_.progress();
    const bool more_successes = std::exchange(seen_successes_, core_->successes()) != core_->successes();
    const bool more_errors = std::exchange(seen_errors_, core_->errors()) != core_->errors();
    if (more_successes || more_errors) return false;
    core_->waiter().rearm_descriptor();
    drivers_.hand_over();
    return true;
}

void Counter::close() {
    const auto guard = lock();
    if (core_->armed_triggers > 0) refuse(FI_EBUSY, "triggers wait on the counter; cancel them first");
    core_->unlink();
}

}  // namespace srd::api
