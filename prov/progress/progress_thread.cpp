#include "progress/progress_thread.hpp"

#include <pthread.h>

#include <algorithm>
#include <map>

#include "base/log.hpp"
#include "base/signals.hpp"
#include "diag/snapshot_format.hpp"

namespace srd::progress {
namespace {

// How long after the last poll that it saw the thread takes over. Each look costs a polling program a few
// microseconds of its core, so patience grows for as long as the polls go on.
constexpr Duration eager_patience = 100us;
constexpr Duration usual_patience = 1ms;
constexpr Duration most_eager_patience = 2ms;
constexpr Duration most_usual_patience = 8ms;

// How long it waits for a worker, and then how long it leaves that one alone.
constexpr Duration lock_patience = 1ms;

constexpr Duration exit_patience = 2s;

// How long a report waits for workers. Of those that it has not had by then, it has only the names.
constexpr Duration report_patience = 300ms;

// About as many as it costs to set an endpoint aside and take it back.
constexpr unsigned idle_looks_before_aside = 16;

constexpr std::size_t own_descriptors = 4;
constexpr std::size_t oldest_reported = 16;

// A thread's share of a loaded library's thread-local storage is allocated at its first use, and glibc ends
// the process if that fails. So the first use must not be the throwing of std::bad_alloc.
void claim_thread_storage() {
    [[maybe_unused]] const volatile int exceptions = std::uncaught_exceptions();
    const Deferred::Runner runner;
}

// Held for a new thread until then, or its stack might take the last of the address space.
constexpr std::size_t room_for_thread_storage = MiB;

}  // namespace

ProgressThread::ProgressThread(bool eager)
    : least_patience_(eager ? eager_patience : usual_patience),
      most_patience_(eager ? most_eager_patience : most_usual_patience) {}

ProgressThread::~ProgressThread() { stop({}); }

template <class Change>
void ProgressThread::visit(Change change) {
    ++visitors_;
    interrupt_.raise();
    const std::lock_guard lock(mutex_);
    --visitors_;
    visitors_gone_.notify_one();
    change();
}

void ProgressThread::start() try {
    Mapping room(room_for_thread_storage);
    const SignalsBlocked blocked;
    stat_server_.emplace();
    thread_ = std::thread([this, room = std::move(room)]() mutable {
        room = {};
        claim_thread_storage();
        run();
    });
} catch (const std::system_error&) {
    stat_server_.reset();
    refuse(FI_ENOMEM,
           "cannot start the domain's progress thread: there is no room for its stack, or there are too "
           "many threads; see ulimit -v, ulimit -u and the cgroup's pids.max");
}

void ProgressThread::add(const WorkerRef& worker, rdm::Endpoint& endpoint) {
    claim_thread_storage();
    visit([&] {
        if (stopping_) refuse(FI_EOPBADSTATE, "the process is exiting");
        if (!thread_.joinable()) start();
        idle_.reserve(schedules_.size() + 1);
        Schedule& schedule =
            schedules_.try_emplace(&endpoint.activity(), worker, endpoint, least_patience_).first->second;
        schedule.number = added_++;
        watched_.push_back(schedule);
    });
}

void ProgressThread::remove(rdm::Endpoint& endpoint) {
    visit([&] {
        const auto position = schedules_.find(&endpoint.activity());
        if (position == schedules_.end()) return;
        watch_again(position->second);
        schedules_.erase(position);
    });
}

void ProgressThread::hand_over(rdm::Endpoint& endpoint) {
    endpoint.activity().note_leaving();
    if (!endpoint.activity().parked()) interrupt_.raise();
}

void ProgressThread::stop(std::function<void()> last_job) {
    if (!thread_.joinable()) return;
    const bool may_be_stuck = bool(last_job);
    last_job_ = std::move(last_job);
    stopping_ = true;
    interrupt_.raise();
    const std::future<void> ended = ended_.get_future();
    while (may_be_stuck && ended.wait_for(exit_patience) != std::future_status::ready) {
        if (!made_headway_.exchange(false)) return thread_.detach();
    }
    thread_.join();
}

void ProgressThread::run() {
    pthread_setname_np(pthread_self(), "srd-progress");
    for (bool last = false; !last;) {
        try {
            std::unique_lock lock(mutex_);
            visitors_gone_.wait(lock, [this] { return visitors_ == 0; });
            last = stopping_;
            if (!last)
                look_and_sleep();
            else if (last_job_)
                last_job_();
        } catch (const std::exception& error) {
            log::write(log::Level::warning, error.what());
            pause_for(usual_patience);
        }
    }
    stat_server_.reset();
    ended_.set_value();
}

void ProgressThread::look_and_sleep() {
    fds_ = {{interrupt_.get(), POLLIN, 0},
            {alarm_.descriptor(), POLLIN, 0},
            stat_server_->interest(),
            {idle_.descriptor(), POLLIN, 0}};
    Time deadline = stat_server_->deadline();
    bool wanted = false;
    for (Schedule& schedule : watched_) {
        if (schedule.idle_looks >= idle_looks_before_aside) {
            schedule.idle_looks = 0;
            if (idle_.add(schedule, schedule.wake_at)) {
                schedule.unlink();
                continue;
            }
        }
        deadline = std::min(deadline, look_after(schedule, fds_));
        wanted |= schedule.worker.wanted();
    }
    deadline = std::min({deadline, idle_.deadline(), retry_postponed()});

    alarm_.sleeping_until(deadline);
    if (wanted) std::this_thread::yield();
    wait_for(fds_, deadline);

    if (fds_[0].revents) interrupt_.clear();
    alarm_.awake(fds_[1].revents != 0);
    const pollfd* fd = fds_.data() + own_descriptors;
    for (Schedule& schedule : watched_) {
        for (std::size_t index = 0; index < schedule.endpoint.queue_pairs().size(); ++index)
            schedule.readable |= fd++->revents != 0;
        if (schedule.readable) schedule.idle_looks = 0;
    }
    idle_.find_woken(fds_[3].revents != 0,
                     [this](Activity& activity) { watch_again(schedules_.at(&activity)); });
    stat_server_->serve(fds_[2].revents != 0, [this] { return report(); });
}

void ProgressThread::watch_again(Schedule& schedule) {
    if (schedule.linked()) return;
    idle_.remove(schedule);
    schedule.readable = true;
    watched_.push_back(schedule);
}

// Gives the time at which to call it again.
Time ProgressThread::retry_postponed() {
    if (!postponed_.empty() && Clock::now() >= retry_postponed_at_) {
        Deferred::Runner(postponed_).add(std::exchange(postponed_, {}));
        retry_postponed_at_ = Clock::now() + lock_patience;
    }
    return postponed_.empty() ? never : retry_postponed_at_;
}

// Empty while it waits for a worker.
std::string ProgressThread::report() {
    if (Clock::now() > report_by_ + report_patience) {  // a new one, even if the last was abandoned
        report_by_ = Clock::now() + report_patience;
        for (auto& [activity, schedule] : schedules_) schedule.snapshot.reset();
    }
    Duration patience = lock_patience;
    for (auto& [activity, schedule] : schedules_) {
        if (schedule.snapshot) continue;
        const Deferred::Runner runner(postponed_);
        if (const WorkerLock worker(schedule.worker, patience); worker)
            schedule.snapshot = schedule.endpoint.snapshot(oldest_reported);
        else
            patience = {};
    }
    const Time now = Clock::now();
    if (patience != lock_patience && now < report_by_) return {};

    report_by_ = {};
    std::map<std::uint64_t, rdm::Snapshot> in_order;
    for (auto& [activity, schedule] : schedules_) {
        in_order[schedule.number] =
            std::exchange(schedule.snapshot, std::nullopt)
                .value_or(rdm::Snapshot{to_string(schedule.endpoint.address().place()),
                                        static_cast<std::uint64_t>(now.time_since_epoch() / 1ns),
                                        activity->polls()});
    }
    std::vector<rdm::Snapshot> snapshots;
    snapshots.reserve(in_order.size());
    for (auto& [number, snapshot] : in_order) snapshots.push_back(std::move(snapshot));
    return rdm::snapshot_format::encode(std::move(snapshots));
}

// Adds a descriptor for each device, and gives the time at which to look again.
Time ProgressThread::look_after(Schedule& schedule, std::vector<pollfd>& fds) {
    Activity& activity = schedule.endpoint.activity();
    const Time now = Clock::now();
    if (const std::uint64_t polls = activity.polls(); polls != std::exchange(schedule.polls, polls)) {
        schedule.attended_until = now + schedule.patience;
        schedule.patience = std::min(2 * schedule.patience, most_patience_);
    }
    const bool attended = now < schedule.attended_until && !activity.has_left();
    if (attended)
        activity.set_parked(false);
    else
        schedule.patience = least_patience_;

    const bool time_is_up =
        attended ? schedule.tick_at <= now : !activity.parked() || schedule.wake_at <= now;
    if (now >= schedule.retry_at && (schedule.readable || time_is_up || activity.due() <= now)) {
        schedule.readable = !serve(schedule, attended);
        if (schedule.readable) schedule.retry_at = Clock::now() + lock_patience;
    }

    const bool passed_over = now < schedule.retry_at;
    schedule.idle_looks = passed_over || !activity.parked() ? 0 : schedule.idle_looks + 1;
    for (const auto& device : schedule.endpoint.queue_pairs()) {
        const bool watched = !passed_over && !(attended && device->polls_descriptor());
        fds.push_back({watched ? device->descriptor() : -1, POLLIN, 0});
    }
    if (passed_over) return schedule.retry_at;
    return std::min(attended ? schedule.attended_until : schedule.wake_at, activity.due());
}

// False if its worker could not be had.
bool ProgressThread::serve(Schedule& schedule, bool attended) {
    rdm::Endpoint& endpoint = schedule.endpoint;
    const Deferred::Runner runner(postponed_);
    const WorkerLock worker(schedule.worker, lock_patience);
    if (!worker) return false;
    schedule.idle_looks = 0;
    const Time now = Clock::now();
    endpoint.note_time(now);
    const bool stirred = !endpoint.activity().parked();
    if (schedule.sweep_at <= now) {
        schedule.sweep_at = endpoint.sweep(now);
        schedule.ticking = true;
    }
    if (schedule.tick_at <= now) {
        endpoint.tick();
        schedule.tick_at = now + endpoint.tick_interval();
        schedule.ticking = attended || endpoint.depends_on_peers();
    }
    bool worked = endpoint.poll(QueuePair::Depth::thorough);
    Time wanted = now;
    if (!worked && !attended) {
        wanted = endpoint.arm();
        worked = endpoint.poll(QueuePair::Depth::quick);
    }
    // Only a tick looks at every peer, to see whether more are needed.
    if (stirred || worked) {
        schedule.ticking = true;
        schedule.sweep_at = std::min(schedule.sweep_at, now + rdm::Housekeeping::interval);
    }
    schedule.wake_at =
        worked ? now : std::min({wanted, schedule.sweep_at, schedule.ticking ? schedule.tick_at : never});
    if (!worker->deferred().empty()) {  // the poll that follows them may change what was armed
        worked = true;
        schedule.wake_at = now;
    }
    endpoint.activity().set_parked(!worked && !attended);
    return true;
}

}  // namespace srd::progress
