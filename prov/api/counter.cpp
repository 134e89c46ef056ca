#include "api/counter.hpp"

namespace srd::api {
namespace {

template <CounterHandle::Reading reading>
std::uint64_t read(fid_cntr* counter) {
    return CounterHandle::from(counter).read(reading);
}

template <auto how>
int change(fid_cntr* counter, std::uint64_t value) {
    CounterHandle::from(counter).change(how, value);
    return 0;
}

int wait(fid_cntr* counter, std::uint64_t threshold, int timeout_ms) {
    return CounterHandle::from(counter).wait(threshold, timeout_ms);
}

constinit fi_ops_cntr counter_ops{
    .size = sizeof(fi_ops_cntr),
    .read = guarded_quick<read<&rdm::Counter::successes>>,
    .readerr = guarded_quick<read<&rdm::Counter::errors>>,
    .add = guarded_quick<change<&rdm::Counter::add_successes>>,
    .set = guarded_quick<change<&rdm::Counter::set_successes>>,
    .wait = guarded_blocking<wait>,
    .adderr = guarded_quick<change<&rdm::Counter::add_errors>>,
    .seterr = guarded_quick<change<&rdm::Counter::set_errors>>,
};

}  // namespace

CounterHandle::CounterHandle(Domain& domain, const fi_cntr_attr& attributes, void* context)
    : DomainObject(domain, context),
      wait_object_(attributes.wait_obj),
      poll_set_(domain.workers()),
      core_(std::make_shared<rdm::Counter>(
          [worker = poll_set_.worker()]() -> Deferred& { return worker.current().deferred(); },
          wait_object_.has_descriptor())),
      membership_(attributes.wait_obj, attributes.wait_set, fid, core_->waiter().descriptor()) {
    allow_only(attributes.flags, 0);
    if (attributes.events != FI_CNTR_EVENTS_COMP) refuse(FI_ENOSYS, "a counter can count only completions");
    ops = &counter_ops;
    domain.workers().triggers().add(*core_);
}

std::uint64_t CounterHandle::read(Reading reading) {
    poll_set_.progress(*poll_set_.lock());
    const std::uint64_t value = (*core_.*reading)();
    (reading == &rdm::Counter::errors ? seen_errors_ : seen_successes_)
        .store(value, std::memory_order_relaxed);
    core_->fire_due();  // or wait for the thread that does
    return value;
}

void CounterHandle::change(progress::CounterChange how, std::uint64_t value) {
    const auto worker = poll_set_.lock();
    (*core_.*how)(value);
    if (how == &rdm::Counter::set_errors) seen_errors_ = value;
}

// A counter has no operation flags.
void CounterHandle::control(int command, void* argument) {
    auto* const flags = static_cast<std::uint64_t*>(argument);
    if (command == FI_GETOPSFLAG)
        required(flags, "arg") = 0;
    else if (command == FI_SETOPSFLAG)
        allow_only(required(flags, "arg"), 0);
    else
        wait_object_.control(command, argument, core_->waiter());
}

void CounterHandle::allow_remote_writes() {
    const auto worker = poll_set_.lock();
    core_->allow_remote_writes();
}

// It works with FI_WAIT_NONE too, which upstream's tests rely on.
// An error that the program has not heard of ends the wait even if it came first: the progress thread may
// have counted it just before the call, and then the threshold would never be reached.
int CounterHandle::wait(std::uint64_t threshold, int timeout_ms) {
    const std::uint64_t errors_before = seen_errors_;
    int result = -FI_ETIMEDOUT;
    const auto prepare = [this] { return core_->prepare_to_sleep(); };
    const auto ready = [&] {
        const std::uint64_t errors = core_->errors(), successes = core_->successes();
        seen_successes_.store(successes, std::memory_order_relaxed);
        if (successes >= threshold) {
            result = 0;
        } else if (errors != errors_before) {
            seen_errors_ = errors;
            result = -FI_EAVAIL;
        }
        return result != -FI_ETIMEDOUT;
    };
    // The last poll may have moved it by a job, which ran only afterwards. fi_cntr(3) has no result for a
    // signal, so the wait goes on after one.
    const Time deadline = deadline_after(timeout_ms);
    while (!poll_set_.wait(core_->waiter(), prepare, deadline, ready) && !ready() && Clock::now() < deadline)
        continue;
    core_->fire_due();
    return result;
}

bool CounterHandle::try_wait() {
    wait_object_.require_descriptor();
    const auto moved = [this] {
        const std::uint64_t successes = core_->successes(), errors = core_->errors();
        const bool more_successes = seen_successes_.exchange(successes) != successes;
        return seen_errors_.exchange(errors) != errors || more_successes;
    };
    poll_set_.progress(*poll_set_.lock());
    const auto worker = poll_set_.lock();
    if (moved()) return false;
    core_->rearm_descriptor();
    if (moved()) return false;  // by another worker
    poll_set_.hand_over(*worker);
    return true;
}

}  // namespace srd::api
