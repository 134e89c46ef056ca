#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>

namespace srd {

// The process's one T, which is never destroyed. A forked child gets a fresh one, since a thread that it
// lacks may have held the parent's mutex. That takes a system call, but works within any fork handler.
template <class T>
T& per_process() {
    struct Instance {
        pid_t process;
        Instance* inherited;
        T value{};
    };
    alignas(Instance) static std::byte first[sizeof(Instance)];
    static std::atomic<Instance*> latest = new (first) Instance{::getpid(), nullptr};
    const pid_t process = ::getpid();
    Instance* seen = latest;
    while (seen->process != process) {
        std::unique_ptr<Instance> fresh(new Instance{process, seen});
        if (latest.compare_exchange_strong(seen, fresh.get())) return fresh.release()->value;
    }
    return seen->value;
}

}  // namespace srd
