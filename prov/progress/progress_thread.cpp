#include "progress/progress_thread.hpp"

#include <pthread.h>

#include "base/log.hpp"
#include "base/signals.hpp"
#include "diag/snapshot_format.hpp"
#include "progress/triggers.hpp"
#include "rdm/endpoint.hpp"

namespace srd::rdm {
namespace {

// How long after the last poll that it saw the thread takes over. Each look costs a polling program a few
// microseconds of its core, so patience grows for as long as the polls go on.
constexpr Duration eager_patience = 100us;
constexpr Duration usual_patience = 1ms;
constexpr Duration most_eager_patience = 2ms;
constexpr Duration most_usual_patience = 8ms;

constexpr std::size_t own_descriptors = 3;
constexpr std::size_t oldest_reported = 16;

}  // namespace

ProgressThread::ProgressThread(BiasedLock& lock, Triggers& triggers, bool eager)
    : lock_(lock),
      triggers_(triggers),
      least_patience_(eager ? eager_patience : usual_patience),
      most_patience_(eager ? most_eager_patience : most_usual_patience) {}

ProgressThread::~ProgressThread() { stop({}, never); }

template <class Change>
void ProgressThread::visit(Change change) {
    ++visitors_;
    interrupt_.raise();
    const std::lock_guard lock(mutex_);
    --visitors_;
    visitors_gone_.notify_one();
    change();
}

void ProgressThread::add(Endpoint& endpoint) {
    visit([&] {
        if (stopping_) refuse(FI_EOPBADSTATE, "the process is exiting");
        if (!thread_.joinable()) {
            const SignalsBlocked blocked;
            stat_server_.emplace();
            thread_ = std::thread([this] { run(); });
        }
        charges_.push_back({.endpoint = &endpoint, .patience = least_patience_});
    });
}

void ProgressThread::remove(Endpoint& endpoint) {
    visit(
        [&] { std::erase_if(charges_, [&](const Charge& charge) { return charge.endpoint == &endpoint; }); });
}

void ProgressThread::hand_over(Endpoint& endpoint) {
    endpoint.note_time(Clock::now());
    endpoint.attention().note_leaving();
    if (!endpoint.attention().parked()) interrupt_.raise();
}

void ProgressThread::stop(std::function<void()> last_job, Time deadline) {
    if (!thread_.joinable()) return;
    last_job_ = std::move(last_job);
    stopping_ = true;
    interrupt_.raise();
    if (deadline == never || ended_.get_future().wait_until(deadline) == std::future_status::ready)
        thread_.join();
    else
        thread_.detach();
}

void ProgressThread::run() {
    pthread_setname_np(pthread_self(), "srd-progress");
    for (bool last = false; !last;) {
        try {
            std::unique_lock lock(mutex_);
            visitors_gone_.wait(lock, [this] { return visitors_ == 0; });
            last = stopping_;
            if (!last)
                take_turn();
            else if (last_job_)
                last_job_();
        } catch (const std::exception& error) {
            log::write(log::Level::warning, error.what());
            std::this_thread::sleep_for(usual_patience);
        }
    }
    stat_server_.reset();
    ended_.set_value();
}

void ProgressThread::take_turn() {
    fds_ = {{interrupt_.get(), POLLIN, 0}, {alarm_.descriptor(), POLLIN, 0}, stat_server_->interest()};
    Time deadline = stat_server_->deadline();
    for (Charge& charge : charges_) deadline = std::min(deadline, look_after(charge, fds_));

    alarm_.sleeping_until(deadline);
    if (lock_.wanted()) std::this_thread::yield();
    wait_for(fds_, deadline);

    if (fds_[0].revents) interrupt_.clear();
    alarm_.awake(fds_[1].revents != 0);
    const pollfd* fd = fds_.data() + own_descriptors;
    for (Charge& charge : charges_) {
        for (std::size_t index = 0; index < charge.endpoint->queue_pairs().size(); ++index)
            charge.readable |= fd++->revents != 0;
    }
    stat_server_->serve(fds_[2].revents != 0, [this] { return report(); });
}

std::string ProgressThread::report() {
    std::vector<Snapshot> snapshots;
    for (const Charge& charge : charges_) {
        const BiasedLock::Guard guard(lock_, BiasedLock::Caller::helper);
        snapshots.push_back(charge.endpoint->snapshot(oldest_reported));
    }
    return snapshot_format::encode(std::move(snapshots));
}

// Adds a descriptor for each device, and gives the time at which to look again.
Time ProgressThread::look_after(Charge& charge, std::vector<pollfd>& fds) {
    Attention& attention = charge.endpoint->attention();
    const Time now = Clock::now();
    if (const std::uint64_t polls = attention.polls(); polls != std::exchange(charge.polls, polls)) {
        charge.attended_until = now + charge.patience;
        charge.patience = std::min(2 * charge.patience, most_patience_);
    }
    const bool attended = now < charge.attended_until && !attention.has_left();
    if (attended)
        attention.set_parked(false);
    else
        charge.patience = least_patience_;

    const bool time_is_up = attended ? charge.tick_at <= now : !attention.parked() || charge.wake_at <= now;
    if (std::exchange(charge.readable, false) || time_is_up || attention.due() <= now)
        serve(charge, attended);

    for (const auto& device : charge.endpoint->queue_pairs()) {
        const bool watched = !(attended && device->polls_descriptor());
        fds.push_back({watched ? device->descriptor() : -1, POLLIN, 0});
    }
    return std::min(attended ? charge.attended_until : charge.wake_at, attention.due());
}

void ProgressThread::serve(Charge& charge, bool attended) {
    Endpoint& endpoint = *charge.endpoint;
    const BiasedLock::Guard guard(lock_, BiasedLock::Caller::helper);
    const Time now = Clock::now();
    endpoint.note_time(now);
    if (charge.tick_at <= now) {
        endpoint.tick();
        charge.tick_at = now + endpoint.tick_interval();
    }
    bool worked = endpoint.poll(QueuePair::Depth::thorough);
    charge.wake_at = now;
    if (!worked && !attended) {
        const Time wanted = endpoint.arm();
        worked = endpoint.poll(QueuePair::Depth::quick);
        if (!worked) charge.wake_at = std::min(wanted, endpoint.depends_on_peers() ? charge.tick_at : never);
    }
    endpoint.attention().set_parked(!worked && !attended);
    triggers_.fire_due();
}

}  // namespace srd::rdm
