#include "api/wait_set.hpp"

#include <sys/epoll.h>

#include "api/completion_queue.hpp"
#include "api/counter.hpp"
#include "api/event_queue.hpp"

namespace srd::api {
namespace {

int wait_on_set(fid_wait* set, int timeout_ms) { return WaitSet::from(set).wait(timeout_ms); }

constinit fi_ops_wait wait_set_ops{.size = sizeof(fi_ops_wait), .wait = guarded<wait_on_set>};

}  // namespace

bool may_block_on(fid* object) {
    if (QueueHandle* queue = QueueHandle::try_from(object)) return queue->try_wait();
    if (CounterHandle* counter = CounterHandle::try_from(object)) return counter->try_wait();
    if (WaitSet* set = WaitSet::try_from(object)) return set->try_wait();
    return EventQueue::checked_from(object, "a queue, a counter or a wait set").try_wait();
}

WaitSet::Membership::Membership(fi_wait_obj kind, fid_wait* set, ::fid& member, std::optional<int> descriptor)
    : member_(member), descriptor_(descriptor.value_or(-1)) {
    if (kind != FI_WAIT_SET) return;
    WaitSet& joined = checked_from(&required(set, "wait_set").fid, "a wait set");
    const std::lock_guard lock(joined.mutex_);
    joined.members_.reserve(std::bit_ceil(joined.members_.size() + 1));
    epoll_event interest{.events = EPOLLIN};
    checked(::epoll_ctl(joined.epoll_.get(), EPOLL_CTL_ADD, descriptor_, &interest), "epoll_ctl");
    joined.members_.push_back(&member);
    set_ = Use(joined);
}

WaitSet::Membership::~Membership() {
    if (!set_) return;
    const std::lock_guard lock(set_->mutex_);
    ::epoll_ctl(set_->epoll_.get(), EPOLL_CTL_DEL, descriptor_, nullptr);
    std::erase(set_->members_, &member_);
}

WaitSet::WaitSet(Fabric& fabric, const fi_wait_attr& attributes)
    : Object(nullptr),
      fabric_(fabric),
      kind_(attributes.wait_obj == FI_WAIT_UNSPEC ? FI_WAIT_FD : attributes.wait_obj),
      epoll_(checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create")) {
    allow_only(attributes.flags, 0);
    if (kind_ != FI_WAIT_FD && kind_ != FI_WAIT_POLLFD && kind_ != FI_WAIT_YIELD)
        refuse(FI_ENOSYS, "a wait set's object must be FI_WAIT_UNSPEC, FD, POLLFD or YIELD");
    ops = &wait_set_ops;
}

bool WaitSet::try_wait() {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(members_, may_block_on);
}

int WaitSet::wait(int timeout_ms) {
    for (const Time deadline = deadline_after(timeout_ms); try_wait();
         wait_readable(epoll_.get(), deadline)) {
        if (Clock::now() >= deadline) return -FI_ETIMEDOUT;
    }
    return 0;
}

void WaitSet::control(int command, void* argument) {
    if (command == FI_GETWAITOBJ) {
        required(static_cast<fi_wait_obj*>(argument), "arg") = kind_;
    } else if (command != FI_GETWAIT) {
        Object::control(command, argument);
    } else if (kind_ == FI_WAIT_FD) {
        required(static_cast<int*>(argument), "arg") = epoll_.get();
    } else if (kind_ == FI_WAIT_POLLFD) {
        auto& list = required(static_cast<fi_wait_pollfd*>(argument), "arg");
        list.change_index = 1;  // the list never changes
        if (std::exchange(list.nfds, 1) == 0) refuse(FI_ETOOSMALL, "the wait set has one descriptor");
        required(list.fd, "fd") = {epoll_.get(), POLLIN, 0};
    } else {
        refuse(FI_ENODATA, "the wait set has no descriptor; open it with FI_WAIT_FD");
    }
}

}  // namespace srd::api
