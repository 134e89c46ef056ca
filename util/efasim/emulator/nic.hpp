// The emulated devices of one process, whose work is done by the threads that call them or by one of their
// own.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "context.hpp"
#include "pace.hpp"

namespace efasim {

class EmulatedNic {
public:
    // A forked child gets a new one.
    static EmulatedNic& instance();
    // The device that a descriptor stands for. It takes no lock, so that any close() may ask.
    static std::optional<unsigned> device_behind(int descriptor);
    // The same, or it did so in the process from which this one was forked.
    static bool is_device(int descriptor);

    // For the program's threads.
    int open(unsigned device, bool close_on_exec);
    void execute(int descriptor, std::uint64_t ioctl_argument);
    void close(int descriptor);

    // Around the program's calls on the data path. Those of libfabric name no object.
    struct Call {
        int descriptor = -1;
        std::uint32_t object = 0;  // a queue pair's number, or a completion queue's handle
    };
    void after_post(Call call) noexcept;
    void before_poll(Call call) noexcept;
    void after_draining(Call call) noexcept;
    void after_arming(Call call) noexcept;
    // Runs `action` under the lock, with the devices up to date.
    void inspect(const std::function<void()>& action) noexcept;

    // For contexts, which run under the lock.
    std::size_t locked_bytes() const;
    Poller& poller();
    void drain(std::unique_ptr<Wire> wire) { departing_.push_back(std::move(wire)); }

private:
    // Exists from the first queue pair until the last context is closed.
    struct Engine {
        Poller poller;
        Pace pace;
        std::jthread thread;
    };
    class Visit;

    EmulatedNic() = default;

    void run(Engine& engine);
    // Says whether there was anything to do.
    bool work(Time now);
    // The same on a thread of the program.
    void attend(Time now);
    void catch_up();
    Time arm();
    UserContext* context_of(Call call, const char* name, const char* object);
    EmulatedCq* queue_of(Call call, const char* name);
    void for_each_queue_pair(auto action);
    void forget_closed_contexts();
    void await_departures(Visit& visit);

    static void before_exit();
    static const bool handles_forks;
    static void before_fork();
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
