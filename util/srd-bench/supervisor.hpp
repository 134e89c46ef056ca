// Every measurement runs in fresh processes under a supervisor that never enters a provider. So a
// provider that crashes, or spins inside a call, ends in one line of error and spoils no later run.
#pragma once

#include <sys/types.h>

#include <array>
#include <functional>
#include <list>
#include <vector>

#include "control_socket.hpp"
#include "heartbeat.hpp"
#include "job.hpp"
#include "shared.hpp"

namespace bench {

class Supervisor {
public:
    using Body = std::function<Result(Heartbeat&)>;

    // Forks a process that runs `body`, and that passes a failure on to its partner as well as to us.
    void start(ControlSocket& partner, const Body& body) { processes_.emplace_back(partner, body); }

    // Gives the first worker's result. Throws once any has failed, or none has moved for `patience`.
    Result finish(Seconds patience);

private:
    class Process {
    public:
        Process(ControlSocket& partner, const Body& body,
                std::pair<ControlSocket, ControlSocket> report = ControlSocket::pair());
        Process(const Process&) = delete;
        Process& operator=(const Process&) = delete;
        ~Process();

        bool running() const { return pid_ != 0; }
        int fd() const { return report_.fd(); }
        std::uint64_t beats() const { return (*heartbeat_).beats(); }
        Result collect();

    private:
        int reap();

        Shared<Heartbeat> heartbeat_;
        pid_t pid_ = 0;
        ControlSocket report_;
    };

    std::list<Process> processes_;
};

// Binds this thread to a CPU.
void pin_to(int cpu);

// The CPUs that we may use, beginning with one of each core.
std::vector<int> allowed_cpus();
std::array<int, 2> default_cpus();

}  // namespace bench
