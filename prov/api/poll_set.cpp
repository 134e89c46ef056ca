#include "api/poll_set.hpp"

namespace srd::api {
namespace {

int poll_members(fid_poll* set, void** contexts, int count) {
    if (count < 0) refuse(FI_EINVAL, "the count is negative");
    if (count > 0) required(contexts, "context");
    return PollSetHandle::from(set).poll({contexts, static_cast<std::size_t>(count)});
}

template <auto change>
int change_members(fid_poll* set, fid* object, std::uint64_t flags) {
    allow_only(flags, 0);
    (PollSetHandle::from(set).*change)(object);
    return 0;
}

constinit fi_ops_poll poll_set_ops{
    .size = sizeof(fi_ops_poll),
    .poll = guarded<poll_members>,
    .poll_add = guarded<change_members<&PollSetHandle::add>>,
    .poll_del = guarded<change_members<&PollSetHandle::remove>>,
};

}  // namespace

PollSetHandle::PollSetHandle(Domain& domain, const fi_poll_attr& attributes) : DomainObject(domain, nullptr) {
    allow_only(attributes.flags, 0);
    ops = &poll_set_ops;
}

void PollSetHandle::add(::fid* object) {
    Member member{object};
    if (QueueHandle::try_from(object)) {
        member.queue = Use(QueueHandle::within(domain(), object, "a completion queue"));
    } else {
        member.counter = Use(CounterHandle::within(domain(), object, "a completion queue or a counter"));
    }
    const std::lock_guard lock(mutex_);
    if (std::ranges::count(members_, object, &Member::object) > 0)
        refuse(FI_EALREADY, "the object is in the poll set already");
    members_.push_back(std::move(member));
}

void PollSetHandle::remove(::fid* object) {
    const std::lock_guard lock(mutex_);
    if (members_.remove_if([&](const Member& member) { return member.object == object; }) == 0)
        refuse(FI_EINVAL, "the object is not in the poll set");
}

bool PollSetHandle::Member::has_news() {
    progress::PollSet& endpoints = queue ? queue->poll_set() : counter->poll_set();
    const auto worker = endpoints.lock();
    endpoints.progress(*worker);
    if (queue) return !queue->core().empty();
    const std::pair now(counter->core()->successes(), counter->core()->errors());
    return std::exchange(counts, now) != now;
}

// Those that it has looked at go to the back, so that a short array keeps none waiting.
int PollSetHandle::poll(std::span<void*> contexts) {
    const std::lock_guard lock(mutex_);
    std::size_t found = 0;
    auto member = members_.begin();
    for (; member != members_.end() && found < contexts.size(); ++member) {
        if (member->has_news()) contexts[found++] = member->object->context;
    }
    members_.splice(members_.end(), members_, members_.begin(), member);
    return static_cast<int>(found);
}

void PollSetHandle::close() {
    if (!members_.empty())
        refuse(FI_EBUSY, "the poll set still has queues or counters; fi_poll_del them first");
}

}  // namespace srd::api
