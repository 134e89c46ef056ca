// The endpoints that the progress thread has set aside. However many they are, they cost it one descriptor
// and one deadline, until something happens to one of them.
#pragma once

#include <sys/epoll.h>

#include "base/timer_heap.hpp"
#include "rdm/endpoint.hpp"

namespace srd::progress {

class IdleEndpoints {
public:
    struct Entry : Timer {
        explicit Entry(rdm::Endpoint& endpoint) : endpoint(endpoint) {}
        rdm::Endpoint& endpoint;
    };

    explicit IdleEndpoints(Alarm& alarm)
        : alarm_(alarm), poller_(checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1")) {}

    void reserve(std::size_t count) { timers_.reserve(count); }

    // For an endpoint that is parked. False if it no longer is, or if the kernel has no room.
    bool add(Entry& entry, Time wake_at) {
        Activity& activity = entry.endpoint.activity();
        bool added = activity.set_aside();
        for (const auto& device : entry.endpoint.queue_pairs()) {
            epoll_event event{.events = EPOLLIN, .data = {.ptr = &activity}};
            added = added && ::epoll_ctl(poller_.get(), EPOLL_CTL_ADD, device->descriptor(), &event) == 0;
        }
        if (added)
            timers_.ring_by(entry, wake_at);
        else
            remove(entry);
        return added;
    }
    void remove(Entry& entry) {
        for (const auto& device : entry.endpoint.queue_pairs())
            ::epoll_ctl(poller_.get(), EPOLL_CTL_DEL, device->descriptor(), nullptr);
        timers_.cancel(entry);
        entry.endpoint.activity().take_back();
    }

    // Sleep on this until no later than deadline(), and on the alarm.
    int descriptor() const { return poller_.get(); }
    Time deadline() const { return timers_.next(); }

    // Calls `wake`, perhaps twice, with the activity of each that needs a look. That must remove() it.
    void find_woken(bool readable, auto wake) {
        while (Activity* activity = alarm_.pop_stirred()) wake(*activity);
        while (Entry* entry = timers_.pop_due(Clock::now())) wake(entry->endpoint.activity());
        std::array<epoll_event, 64> events;
        const int count =
            readable ? uncancelled(::epoll_wait, poller_.get(), events.data(), events.size(), 0) : 0;
        for (int index = 0; index < count; ++index) wake(*static_cast<Activity*>(events[index].data.ptr));
    }

private:
    Alarm& alarm_;
    Descriptor poller_;
    TimerHeap<Entry> timers_;
};

}  // namespace srd::progress
