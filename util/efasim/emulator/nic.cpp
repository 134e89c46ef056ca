#include "nic.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "base/signals.hpp"
#include "report.hpp"

namespace efasim {
namespace {

// After this long with nothing to do, a poll lets others have the core. Its peer may be one of them.
constexpr srd::Duration spinning_time = 100us;

// One more than the device behind each descriptor.
constexpr std::uint8_t inherited_device = UINT8_MAX;
std::array<std::uint8_t, 1 << 20> devices_by_descriptor;
std::atomic_ref<std::uint8_t> entry_for(int descriptor) {
    return std::atomic_ref(devices_by_descriptor[descriptor]);
}

std::atomic<EmulatedNic*> current = nullptr;
// Set from before a thread takes the lock until it has given it back. One that comes again meanwhile is in a
// signal handler, and must not wait for itself.
constinit thread_local std::atomic<bool> visiting [[gnu::tls_model("initial-exec")]] = false;

constinit thread_local bool forking = false;

void refuse_in_handler() {
    if (visiting) srd::refuse(EINTR, "a signal handler has interrupted the device");
}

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
    // For a lock that has been entered.
    Visit(EmulatedNic& nic, std::adopt_lock_t /*held*/) : nic_(nic) {}
    ~Visit() {
        leave(nic_);
        errno = programs_errno_;
    }

    // Runs the devices until `done` says so, or peers have had time enough.
    void wait_until(auto done) {
        if (done()) return;
        for (const Time limit = Clock::now() + 2 * Wire::patience; Clock::now() < limit;) {
            nic_.catch_up();
            if (done()) return;
            leave(nic_);
            srd::pause_for(50us);
            enter(nic_);
        }
    }

    static void enter(EmulatedNic& nic) {
        visiting = true;
        ++nic.visitors_waiting_;
        nic.mutex_.lock();
        --nic.visitors_waiting_;
    }
    static bool try_enter(EmulatedNic& nic) {
        visiting = true;
        if (nic.visitors_waiting_ == 0 && nic.mutex_.try_lock()) return true;
        visiting = false;
        return false;
    }
    static void leave(EmulatedNic& nic) {
        nic.mutex_.unlock();
        visiting = false;
    }

private:
    EmulatedNic& nic_;
    srd::Uncancellable uncancellable_;
    int programs_errno_ = errno;
};

// As the library is loaded, so that the program's own handlers find a device that works.
const bool EmulatedNic::handles_forks =
    ::pthread_atfork(before_fork, in_forking_parent, in_forked_child) == 0;

// Never destroyed, since libraries close their devices from destructors of their own.
EmulatedNic& EmulatedNic::instance() {
    [[maybe_unused]] static const bool started = [] {
        current = new EmulatedNic;
        return std::atexit(before_exit) == 0;
    }();
    return *current;
}

bool EmulatedNic::is_device(int descriptor) {
    return descriptor >= 0 && descriptor < std::ssize(devices_by_descriptor) && entry_for(descriptor) != 0;
}

std::optional<unsigned> EmulatedNic::device_behind(int descriptor) {
    const unsigned entry = is_device(descriptor) ? entry_for(descriptor).load() : 0;
    return entry != 0 && entry != inherited_device ? std::optional(entry - 1) : std::nullopt;
}

void EmulatedNic::for_each_queue_pair(auto action) {
    for (const auto& [descriptor, context] : contexts_) {
        for (const auto& [handle, queue_pair] : context.queue_pairs()) action(*queue_pair);
    }
}

int EmulatedNic::open(unsigned device, bool close_on_exec) {
    refuse_in_handler();
    const Visit visit(*this);
    const int file = srd::checked(::memfd_create("efasim", close_on_exec ? MFD_CLOEXEC : 0), "memfd_create");
    if (file >= std::ssize(devices_by_descriptor)) {
        ::close(file);
        srd::refuse(EMFILE, "too many descriptors are open");
    }
    contexts_.erase(file);  // closed behind our back, as by close_range()
    try {
        contexts_.try_emplace(file, *this, device, file);
    } catch (...) {
        ::close(file);
        throw;
    }
    entry_for(file) = static_cast<std::uint8_t>(device + 1);
    return file;
}

void EmulatedNic::execute(int descriptor, std::uint64_t ioctl_argument) {
    refuse_in_handler();
    const Command command(ioctl_argument);
    if (const srd::Duration time = Config::current().command_time; time > 0s) srd::pause_for(time);
    Visit visit(*this);
    UserContext* const context = context_of({descriptor, 0}, "a command of libibverbs", nullptr);
    if (!context) srd::refuse(EACCES, "the device was opened by another process");
    catch_up();  // a device would have seen the doorbells that rang before this command
    context->execute(command);
    catch_up();
    last_busy_ = Clock::now();
    if (engine_) engine_->pace.stir();
    await_departures(visit);
}

void EmulatedNic::close(int descriptor) {
    if (::getpid() != process_) return;  // the child of a vfork() shares our memory
    entry_for(descriptor) = 0;
    if (visiting) return;             // the engine's thread does the rest
    std::unique_ptr<Engine> stopped;  // joins its thread once the lock is free
    Visit visit(*this);
    forget_closed_contexts();
    await_departures(visit);
    if (!contexts_.empty() || !engine_) return;
    departing_.clear();
    engine_->pace.hand_over();
    stopped = std::move(engine_);
}

void EmulatedNic::forget_closed_contexts() {
    std::erase_if(contexts_, [](const auto& entry) { return !is_device(entry.first); });
}

// The program may exit as soon as we return, and a device would still deliver its verdicts.
void EmulatedNic::await_departures(Visit& visit) {
    visit.wait_until([&] { return departing_.empty(); });
}

// The sockets close with the process, and from then on the kernel refuses peers for us.
void EmulatedNic::before_exit() {
    if (visiting) return;
    Visit visit(*current);
    instance().catch_up();
    visit.wait_until([] {
        bool settled = true;
        instance().for_each_queue_pair(
            [&](EmulatedQp& queue_pair) { settled &= queue_pair.wire().settled(); });
        return settled;
    });
}

void EmulatedNic::before_fork() {
    forking = current && !visiting;
    if (forking) Visit::enter(*current);
}

void EmulatedNic::in_forking_parent() {
    if (!forking) return;
    EmulatedNic& nic = *current;
    if (!Config::current().has(Feature::copy_on_fork)) {
        for (auto& [descriptor, context] : nic.contexts_) context.regions().lose_pages_to_child();
    }
    Visit::leave(nic);
}

void EmulatedNic::in_forked_child() {
    note_new_process();
    if (!current) return;
    if (const Ledger* const ledger = Ledger::current()) ledger->forget_parents_accounts();
    Opening::forget_parents_counts();
    Faults::forget_parents_requests();
    EmulatedNic* const parent = current.exchange(new EmulatedNic);
    current.load()->inherited_ = parent;
    visiting = false;
    for (const auto& [descriptor, context] : parent->contexts_) entry_for(descriptor) = inherited_device;
    parent->for_each_queue_pair([](EmulatedQp& queue_pair) { queue_pair.wire().close_in_child(); });
    for (const auto& wire : parent->departing_) wire->close_in_child();
}

std::size_t EmulatedNic::locked_bytes() const {
    std::size_t bytes = 0;
    for (const auto& [descriptor, context] : contexts_) bytes += context.regions().locked_bytes();
    return bytes;
}

Poller& EmulatedNic::poller() {
    if (!engine_) {
        auto engine = std::make_unique<Engine>();
        const srd::SignalsBlocked blocked;
        engine->thread = std::jthread([this, &started = *engine] { run(started); });
        engine_ = std::move(engine);
    }
    return engine_->poller;
}

void EmulatedNic::run(Engine& engine) try {
    ::pthread_setname_np(::pthread_self(), "efasim");
    ask_for_prompt_wakeups();
    for (;;) {
        engine.pace.stand_by();
        while (visitors_waiting_ > 0) srd::pause_for(20us);
        std::unique_lock lock(mutex_);
        if (engine_.get() != &engine) return;
        forget_closed_contexts();
        const Time start = Clock::now();
        engine.poller.look(start);
        if (work(start)) {
            lock.unlock();
            Pace::rest_after(Clock::now() - start);
            continue;
        }
        const Time until = engine.pace.plan_nap(last_busy_, arm());
        // A device whose link is down leaves its sockets unread.
        const bool listens =
            std::ranges::none_of(contexts_, [&](const auto& entry) { return entry.second.is_down(start); });
        lock.unlock();
        engine.pace.sleep(listens ? engine.poller.descriptor() : -1, until);
    }
} catch (const std::exception& error) {
    give_up(error);
}

bool EmulatedNic::work(Time now) {
    bool busy = false;
    for_each_queue_pair([&](EmulatedQp& queue_pair) {
        busy |= queue_pair.poll_doorbells();
        busy |= queue_pair.wire().service(now);
    });
    for (const auto& wire : departing_) busy |= wire->service(now);
    std::erase_if(departing_, [](const auto& wire) { return wire->gone(); });

    // Only now that the verdicts have left, since a program may exit as soon as it sees a completion.
    for (const auto& [descriptor, context] : contexts_) context.publish();
    if (busy) last_busy_ = now;
    return busy;
}

void EmulatedNic::attend(Time now) {
    engine_->poller.glance(now);
    if (work(now)) engine_->pace.stir();
    engine_->pace.note_call();
}

// Also sends what is being held back.
void EmulatedNic::catch_up() {
    if (!engine_) return;
    engine_->poller.glance(Clock::now());
    if (work(Clock::now() + Initiator::longest_hold)) work(Clock::now() + Initiator::longest_hold);
}

Time EmulatedNic::arm() {
    Time next = srd::never;
    for_each_queue_pair([&](EmulatedQp& queue_pair) { next = std::min(next, queue_pair.wire().arm()); });
    for (const auto& wire : departing_) next = std::min(next, wire->arm());
    return next;
}

UserContext* EmulatedNic::context_of(Call call, const char* name, const char* object) {
    // libfabric's objects are known to be inherited only while this process has opened no device.
    if (call.descriptor < 0 && (!inherited_ || !contexts_.empty())) return nullptr;
    if (const auto found = contexts_.find(call.descriptor); found != contexts_.end()) return &found->second;
    report(
        Misuse::after_fork, name, " on ",
        object && call.descriptor >= 0 ? srd::concat(object, ' ', call.object) : "a device",
        ": it belongs to a process from which this one was forked, and a child must open the device itself");
    return nullptr;
}

EmulatedCq* EmulatedNic::queue_of(Call call, const char* name) {
    const UserContext* const context = context_of(call, name, "completion queue");
    if (!context) return nullptr;
    const auto found = context->completion_queues().find(call.object);
    return found == context->completion_queues().end() ? nullptr : found->second.get();
}

void EmulatedNic::after_post(Call call) noexcept try {
    if (visiting) return;
    const Visit visit(*this);
    context_of(call, "posting", "queue pair");
    if (engine_) attend(Clock::now());
} catch (const std::exception& error) {
    give_up(error);
}

void EmulatedNic::before_poll(Call call) noexcept try {
    if (visiting) return;
    bool idle = true;
    // Whoever has the lock is doing the work, so a poll waits only if its queue may have to hear of it.
    const bool waits = call.descriptor >= 0 && EmulatedCq::awaits_polls();
    if (waits) Visit::enter(*this);
    if (waits || Visit::try_enter(*this)) {
        const Visit visit(*this, std::adopt_lock);
        if (EmulatedCq* const queue = queue_of(call, "polling")) queue->before_poll(call.object);
        if (!engine_) return;
        const Time now = Clock::now();
        attend(now);
        idle = now > last_busy_ + spinning_time;
    }
    if (idle) ::sched_yield();
} catch (const std::exception& error) {
    give_up(error);
}

void EmulatedNic::after_draining(Call call) noexcept try {
    if (visiting) return;
    const Visit visit(*this);
    if (EmulatedCq* const queue = queue_of(call, "polling")) queue->after_draining();
} catch (const std::exception& error) {
    give_up(error);
}

void EmulatedNic::after_arming(Call call) noexcept try {
    if (visiting) return;
    const Visit visit(*this);
    if (EmulatedCq* const queue = queue_of(call, "ibv_req_notify_cq")) queue->after_arming();
    if (!engine_) return;
    work(Clock::now());
    engine_->pace.hand_over();
} catch (const std::exception& error) {
    give_up(error);
}

void EmulatedNic::inspect(const std::function<void()>& action) noexcept try {
    const Visit visit(*this);
    catch_up();
    action();
} catch (const std::exception& error) {
    give_up(error);
}

}  // namespace efasim
