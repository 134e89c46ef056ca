// The emulated devices of one process, and the thread that does their work.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "context.hpp"

namespace efasim {

class EmulatedNic {
public:
    // A forked child gets a new one.
    static EmulatedNic& instance();
    // The device that a descriptor stands for. It takes no lock, so that any close() may ask.
    static std::optional<unsigned> device_behind(int descriptor);

    // For the program's threads.
    int open(unsigned device, bool close_on_exec);
    void execute(int descriptor, std::uint64_t ioctl_argument);
    void close(int descriptor);

    // For contexts, which run under the lock.
    Usage usage(unsigned device) const;
    std::size_t locked_bytes() const;
    bool has_failed() const { return engine_ && engine_->poller.has_failed(); }
    Poller& poller();
    void drain(std::unique_ptr<Wire> wire) { departing_.push_back(std::move(wire)); }

private:
    // Exists from the first queue pair until the last context is closed.
    struct Engine {
        Poller poller;
        srd::EventDescriptor wake_up;
        std::jthread thread;
    };
    class Visit;

    EmulatedNic() = default;

    void run(Engine& engine);
    // Gives the time at which to look again.
    Time work(Time start);
    void for_each_queue_pair(auto action);
    void await_departures(Visit& visit);

    static void before_exit();
    static const bool handles_forks;
    static void in_forking_parent();
    static void in_forked_child();

    std::mutex mutex_;
    std::atomic<unsigned> visitors_waiting_ = 0;
    pid_t process_ = ::getpid();
    std::unique_ptr<Engine> engine_;
    std::vector<std::unique_ptr<Wire>> departing_;
    std::map<int, UserContext> contexts_;
    Time last_busy_{};
    EmulatedNic* inherited_ =
        nullptr;  // the parent's, which a child cannot destroy; kept for leak checkers to find
};

}  // namespace efasim
