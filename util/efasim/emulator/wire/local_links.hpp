// One queue pair's local links, and the socket at which peers ask for them.
#pragma once

#include <list>

#include "local_link.hpp"

namespace efasim {

class LocalLinks {
public:
    // Throws EADDRINUSE if the place is taken.
    LocalLinks(const Poller& poller, const srd::Place& place);

    // Null if the peer has to be tried over the network.
    LocalLink* connect(const srd::Place& peer);
    bool poll(srd::LinkEvents& events, Time now);
    Time arm();
    void say_goodbye();
    void close_in_child() const;

    // 0 unless the link is one of these, and its peer's process is visible.
    pid_t process_at(const srd::Link& link) const;

private:
    struct Listener {
        Listener(const Poller& poller, const srd::Place& place);
        Listener(const Listener&) = delete;
        ~Listener();

        srd::Descriptor socket;
        Poller::Watch watch;
    };

    const Poller& poller_;
    srd::Place place_;
    std::optional<Listener> listener_;
    std::list<LocalLink> links_;
};

}  // namespace efasim
