// How processes of one user and network namespace find each other and hand over memory: an abstract Unix
// socket named for the queue pair's place, and sealed memfds. Nothing is left in the file system.
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <vector>

#include "base/local_socket.hpp"
#include "device/shm/layout.hpp"
#include "memory/sealed_memory.hpp"

namespace srd::shm {

Descriptor listen_at(const Place& place);

struct Call {
    Descriptor socket;
    bool busy = false;  // somebody is there, whose backlog is full
};

// These give no socket if there is nobody, or only another user. They throw when descriptors run out.
Call connect_to(const Place& place);
using local_socket::accept_from;

// 0 if the process at the other end is not visible in our PID namespace.
pid_t process_at(const Descriptor& socket);
// No descriptor if the process is gone, or the kernel has no pidfds; errno says which.
Descriptor open_pidfd(pid_t process);
// Empty if no descriptor is free.
Descriptor duplicate(const Descriptor& original);

// False while this user has more descriptors in flight, over all its processes, than `ulimit -n`.
[[nodiscard]] bool send_greeting(const Descriptor& socket, FirstMessage message,
                                 std::span<const int> descriptors);

struct ReceivedGreeting {
    ShmGreeting greeting;
    std::vector<Descriptor> descriptors;
};
// Nothing if no message has come yet. Throws if the peer hung up or sent something else.
std::optional<ReceivedGreeting> receive_greeting(const Descriptor& socket);

// Once a link is up, its socket carries single bytes that wake the peer, and grants.
[[nodiscard]] bool send_grant(const Descriptor& socket, Grant grant, const Descriptor& memory);

struct Notice {
    enum class Kind { none, wake_up, grant, hang_up };

    Kind kind = Kind::none;
    Grant grant;
    Descriptor memory;  // of a grant, if a descriptor was free
};
Notice receive_notice(const Descriptor& socket);

}  // namespace srd::shm
