#include "nic.hpp"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "base/log.hpp"
#include "base/signals.hpp"

namespace efasim {
namespace {

using namespace std::chrono_literals;
using srd::Clock;

// A doorbell wakes nobody, so the thread naps for a fraction of the time since it last had work. Waking costs
// up to 25 µs, which the longest nap holds to a small part of 1% of a core.
constexpr srd::Duration shortest_nap = 20us, longest_nap = 16ms;
constexpr int idle_time_per_nap = 8;
// After work it rests for a little longer than the work took, deaf even to the wire. A thread that has had
// more than half of a core is left waiting behind a spinning program until the next tick, which takes
// milliseconds.
constexpr srd::Duration extra_rest = 10us, longest_rest = 200us;

// One more than the device behind each descriptor.
std::array<std::uint8_t, 1 << 20> devices_by_descriptor;
std::atomic_ref<std::uint8_t> entry_for(int descriptor) {
    return std::atomic_ref(devices_by_descriptor[descriptor]);
}

std::atomic<EmulatedNic*> current = nullptr;
thread_local bool visiting = false;

// The thread often shares a core with a program that spins, and has to get in front of it.
void ask_for_prompt_wakeups() {
    ::prctl(PR_SET_TIMERSLACK, 1UL);
    struct {
        std::uint32_t size, policy;
        std::uint64_t flags;
        std::int32_t nice;
        std::uint32_t priority;
        std::uint64_t slice_ns, deadline, period;
    } scheduling{};
    if (::syscall(SYS_sched_getattr, 0, &scheduling, sizeof scheduling, 0) != 0) return;
    scheduling.slice_ns = 100'000;  // from Linux 6.12, a thread with a shorter slice runs sooner
    ::syscall(SYS_sched_setattr, 0, &scheduling, 0);
}

}  // namespace

// Holds the lock for one of the program's threads, which a busy engine would otherwise starve.
class EmulatedNic::Visit {
public:
    explicit Visit(EmulatedNic& nic) : nic_(nic) { enter(nic); }
    ~Visit() { leave(nic_); }

    // Lets the engine run until `done` says so, or peers have had time enough.
    void wait_until(auto done) {
        for (const Time limit = Clock::now() + 2 * Wire::patience; !done() && Clock::now() < limit;) {
            nic_.engine_->wake_up.raise();
            leave(nic_);
            std::this_thread::sleep_for(50us);
            enter(nic_);
        }
    }

    static void enter(EmulatedNic& nic) {
        visiting = true;
        ++nic.visitors_waiting_;
        nic.mutex_.lock();
        --nic.visitors_waiting_;
    }
    static void leave(EmulatedNic& nic) {
        nic.mutex_.unlock();
        visiting = false;
    }

private:
    EmulatedNic& nic_;
};

// As the library is loaded, so that the program's own handlers find a device that works.
const bool EmulatedNic::handles_forks = ::pthread_atfork(
                                            [] {
                                                if (EmulatedNic* const nic = current) Visit::enter(*nic);
                                            },
                                            in_forking_parent,
                                            [] {
                                                if (current) in_forked_child();
                                            }) == 0;

// Never destroyed, since libraries close their devices from destructors of their own.
EmulatedNic& EmulatedNic::instance() {
    [[maybe_unused]] static const bool started = [] {
        current = new EmulatedNic;
        return std::atexit(before_exit) == 0;
    }();
    return *current;
}

std::optional<unsigned> EmulatedNic::device_behind(int descriptor) {
    if (descriptor < 0 || descriptor >= std::ssize(devices_by_descriptor)) return std::nullopt;
    const unsigned entry = entry_for(descriptor).load();
    return entry ? std::optional(entry - 1) : std::nullopt;
}

void EmulatedNic::for_each_queue_pair(auto action) {
    for (const auto& [descriptor, context] : contexts_) {
        for (const auto& [handle, queue_pair] : context.queue_pairs()) action(*queue_pair);
    }
}

int EmulatedNic::open(unsigned device, bool close_on_exec) {
    const Visit visit(*this);
    const int file = srd::checked(::memfd_create("efasim", close_on_exec ? MFD_CLOEXEC : 0), "memfd_create");
    if (file >= std::ssize(devices_by_descriptor)) {
        ::close(file);
        srd::refuse(EMFILE, "too many descriptors are open");
    }
    contexts_.erase(file);  // closed behind our back, as by close_range()
    contexts_.try_emplace(file, *this, device, file);
    entry_for(file) = static_cast<std::uint8_t>(device + 1);
    return file;
}

void EmulatedNic::execute(int descriptor, std::uint64_t ioctl_argument) {
    const Command command(ioctl_argument);
    Visit visit(*this);
    const auto found = contexts_.find(descriptor);
    if (found == contexts_.end()) srd::refuse(EBADF, "the device has been closed");
    // A device would have seen the doorbells that rang before this command.
    for (const auto& [handle, queue_pair] : found->second.queue_pairs()) queue_pair->poll_doorbells();
    last_busy_ = Clock::now();
    if (engine_) engine_->wake_up.raise();
    found->second.execute(command);
    await_departures(visit);
}

void EmulatedNic::close(int descriptor) {
    if (::getpid() != process_) return;  // the child of a vfork() shares our memory
    std::unique_ptr<Engine> stopped;     // joins its thread once the lock is free
    Visit visit(*this);
    entry_for(descriptor) = 0;
    contexts_.erase(descriptor);
    await_departures(visit);
    if (!contexts_.empty() || !engine_) return;
    departing_.clear();
    engine_->wake_up.raise();
    stopped = std::move(engine_);
}

// The program may exit as soon as we return, and a device would still deliver its verdicts.
void EmulatedNic::await_departures(Visit& visit) {
    visit.wait_until([&] { return departing_.empty(); });
}

// The sockets close with the process, and from then on the kernel refuses peers for us.
void EmulatedNic::before_exit() {
    if (visiting) return;  // exit() from a signal handler
    Visit visit(*current);
    visit.wait_until([] {
        bool settled = true;
        instance().for_each_queue_pair(
            [&](EmulatedQp& queue_pair) { settled &= queue_pair.wire().settled(); });
        return settled;
    });
}

void EmulatedNic::in_forking_parent() {
    if (!visiting) return;
    EmulatedNic& nic = *current;
    if (!Config::current().has(Feature::copy_on_fork)) {
        for (auto& [descriptor, context] : nic.contexts_) context.lose_pages_to_child();
    }
    Visit::leave(nic);
}

// If the child kept the sockets, the parent's queue pairs would seem to outlive it.
void EmulatedNic::in_forked_child() {
    EmulatedNic* const parent = current.exchange(new EmulatedNic);
    current.load()->inherited_ = parent;
    visiting = false;
    for (const auto& [descriptor, context] : parent->contexts_) entry_for(descriptor) = 0;
    parent->for_each_queue_pair([](EmulatedQp& queue_pair) { ::close(queue_pair.wire().descriptor()); });
    for (const auto& wire : parent->departing_) ::close(wire->descriptor());
}

Usage EmulatedNic::usage(unsigned device) const {
    Usage usage;
    for (const auto& [descriptor, context] : contexts_) {
        if (context.device() == device) context.add_to(usage);
    }
    return usage;
}

std::size_t EmulatedNic::locked_bytes() const {
    std::size_t bytes = 0;
    for (const auto& [descriptor, context] : contexts_) bytes += context.locked_bytes();
    return bytes;
}

Poller& EmulatedNic::poller() {
    if (!engine_) {
        auto engine = std::make_unique<Engine>();
        engine->poller.epoll = srd::Descriptor(srd::checked(::epoll_create1(EPOLL_CLOEXEC), "epoll"));
        const srd::SignalsBlocked blocked;
        engine->thread = std::jthread([this, &started = *engine] { run(started); });
        engine_ = std::move(engine);
    }
    return engine_->poller;
}

void EmulatedNic::run(Engine& engine) try {
    ::pthread_setname_np(::pthread_self(), "efasim");
    ask_for_prompt_wakeups();
    std::array<pollfd, 2> sources{{{engine.poller.epoll.get(), POLLIN}, {engine.wake_up.get(), POLLIN}}};
    for (;;) {
        while (visitors_waiting_ > 0) std::this_thread::sleep_for(shortest_nap);
        std::unique_lock lock(mutex_);
        if (engine_.get() != &engine) return;
        const Time start = Clock::now();
        if (std::exchange(sources[1].revents, 0)) engine.wake_up.clear();
        std::array<epoll_event, 64> events;
        const int count = ::epoll_wait(sources[0].fd, events.data(), events.size(), 0);
        for (int index = 0; index < count; ++index)
            static_cast<Wire*>(events[index].data.ptr)->note_readable();
        const Time next = work(start);
        const srd::Duration worked = last_busy_ - start;
        lock.unlock();
        if (worked > 0s)
            std::this_thread::sleep_for(std::min(worked + extra_rest, longest_rest));
        else
            srd::wait_for(sources, next);
    }
} catch (const std::exception& error) {
    srd::log::tell_user(srd::concat("efasim: the device has failed: ", error.what()));
    std::abort();
}

Time EmulatedNic::work(Time start) {
    Time next = srd::never;
    bool busy = false;
    const auto service = [&](Wire& wire) {
        busy |= wire.service(start);
        next = std::min(next, wire.deadline());
    };
    for_each_queue_pair([&](EmulatedQp& queue_pair) {
        busy |= queue_pair.poll_doorbells();
        service(queue_pair.wire());
    });
    for (const auto& wire : departing_) service(*wire);
    std::erase_if(departing_, [](const auto& wire) { return wire->gone(); });

    // Only now that the verdicts have left, since a program may exit as soon as it sees a completion.
    bool has_doorbells = !departing_.empty();
    for (const auto& [descriptor, context] : contexts_) {
        for (const auto& [handle, queue] : context.completion_queues()) queue->publish();
        has_doorbells |= !context.completion_queues().empty();
    }

    const Time now = Clock::now();
    if (busy) last_busy_ = now;
    if (!has_doorbells) return srd::never;
    // Even an urgent timer waits for a nap, or a program on the same core would never run.
    const srd::Duration nap = std::min((now - last_busy_) / idle_time_per_nap, longest_nap);
    return std::max(now + shortest_nap, std::min(next, now + nap));
}

}  // namespace efasim
