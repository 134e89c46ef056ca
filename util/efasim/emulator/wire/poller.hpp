// Tells which of the descriptors of a process's wires are readable.
#pragma once

#include <sys/epoll.h>

#include "base/activity.hpp"

namespace efasim {

using srd::Clock;
using srd::Time;
using namespace std::chrono_literals;

class Poller {
public:
    class Watch {
    public:
        Watch(const Poller& poller, int descriptor) : epoll_(poller.descriptor()), descriptor_(descriptor) {
            epoll_event event{.events = EPOLLIN, .data = {.ptr = this}};
            srd::checked(::epoll_ctl(epoll_, EPOLL_CTL_ADD, descriptor_, &event), "epoll_ctl");
        }
        Watch(const Watch&) = delete;
        ~Watch() { ::epoll_ctl(epoll_, EPOLL_CTL_DEL, descriptor_, nullptr); }

        bool take_readable() { return std::exchange(readable_, false); }

    private:
        friend Poller;
        int epoll_, descriptor_;
        bool readable_ = false;
    };

    int descriptor() const { return epoll_.get(); }
    srd::Activity& activity() { return activity_; }

    void look(Time now) {
        std::array<epoll_event, 64> events;
        const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
        for (int index = 0; index < count; ++index)
            static_cast<Watch*>(events[index].data.ptr)->readable_ = true;
        looked_at_ = now;
    }
    // Rings need no system call, so only traffic over sockets makes it worth one each time.
    void glance(Time now) {
        if (now < eager_until_ || now > looked_at_ + 50us) look(now);
    }
    void expect_more(Time now) { eager_until_ = now + 1ms; }

private:
    srd::Descriptor epoll_{srd::checked(::epoll_create1(EPOLL_CLOEXEC), "epoll")};
    srd::Alarm alarm_;
    srd::Activity activity_{alarm_};
    Time looked_at_{}, eager_until_{};
};

}  // namespace efasim
