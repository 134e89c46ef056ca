#include "device/shm/queue_pair.hpp"

#include <sys/epoll.h>

#include <bit>

namespace srd::shm {
namespace {

constexpr unsigned max_polled_links = 8;
constexpr unsigned polls_per_idle_check = 16 * 1024;
constexpr unsigned packets_per_drain = 64;
constexpr unsigned looks_before_asking_for_bell = 64;
// Far longer than it takes to get a ring's pages again, or to open an IPC handle.
constexpr Duration giving_back_interval = 500ms;
// An accelerator's copy ends with no event.
constexpr Duration copy_check_interval = 50us;

}  // namespace

ShmQueuePair::ShmQueuePair(const QueuePairContext& context, const Name& name)
    : context_(context),
      shared_{context.stats, Descriptor(checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1"))},
      bell_memory_(create_shared_memory(sizeof(Bell))),
      bell_mapping_(map_shared_memory(bell_memory_, sizeof(Bell))),
      bell_(*bell_mapping_.as<Bell>()),
      address_(name.first),
      alternates_(name.alternates),
      listener_(listen_at(address_.place())),
      own_process_(open_pidfd(::getpid())),
      spare_(duplicate(bell_memory_)) {
    shared_.watch(listener_, nullptr);
}

[[gnu::flatten]] bool ShmQueuePair::poll(Depth depth) {
    bool worked = false;
    for (ShmLink& link : polled_) {
        if (link.has_packets()) worked |= drain(link);
    }
    if (bell_.has_rung()) worked |= answer_bell();
    if (!shared_.waiting.empty()) worked |= wake_writers();
    if (!shared_.copying.empty()) worked |= run_copies();
    if (++polls_ % polls_per_idle_check == 0) [[unlikely]]
        stop_polling_idle_links();
    if (depth == Depth::thorough) {
        worked |= handle_descriptors();
        if (may_hold_what_is_idle()) give_back_what_is_idle();
    }
    if (shared_.has_chores) [[unlikely]]
        worked |= do_chores();
    return worked;
}

Time ShmQueuePair::arm() {
    bool asked = false;
    for (ShmLink& link : polled_) asked |= link.signal(Signals::ring_for_packets, true);
    for (ShmLink& link : shared_.waiting) asked |= link.signal(Signals::ring_for_room, true);
    const bool quiet = bell_.fall_asleep(++sleeps_);
    const Time now = Clock::now();
    if (asked) settled_at_ = now + settling_time;
    const ShmLink* const next = shared_.to_revisit.front();
    return std::min({quiet ? never : Time{}, now < settled_at_ ? settled_at_ : never,
                     next ? next->revisit_at() : never, ungreeted_.empty() ? never : greet_again_at_,
                     shared_.closed.empty() ? never : now + settling_time,
                     shared_.copying.empty() ? never : now + copy_check_interval,
                     may_hold_what_is_idle() ? give_back_at_ : never});
}

bool ShmQueuePair::drain(ShmLink& link) {
    const ShmLink::Drained result = link.drain(context_.events, packets_per_drain);
    if (result == ShmLink::Drained::nothing) return false;
    if (result >= ShmLink::Drained::refused) [[unlikely]] {
        if (result == ShmLink::Drained::refused) return false;
        ++context_.stats.protocol_violations;
        drain_and_fail(link, Status::bad_response);
        return true;
    }
    link.recently_active = true;
    if (!link.Hook<Polled>::linked()) {
        if (polled_count_ == max_polled_links) {
            if (result == ShmLink::Drained::budget_spent) bell_.ring(link.bell_bit());
            return true;
        }
        polled_.push_back(link);
        ++polled_count_;
    }
    link.signal(Signals::ring_for_packets, false);
    return true;
}

bool ShmQueuePair::answer_bell() {
    for (std::uint64_t rung = bell_.answer(); rung != 0; rung &= rung - 1) {
        for (ShmLink& link : bell_groups_[std::countr_zero(rung)]) {
            link.wait_again_if_reader_moved();
            drain(link);
        }
    }
    return true;
}

bool ShmQueuePair::wake_writers() {
    List<ShmLink, Waiting> moved;
    unsigned unmoved = 0;
    for (ShmLink& link : shared_.waiting) {
        if (link.take_readers_move()) {
            moved.push_back(link);
        } else if (++unmoved > max_polled_links && ++link.vain_looks >= looks_before_asking_for_bell) {
            shared_.waiting.remove(link);
            link.signal(Signals::ring_for_room, true);
            link.revisit();
        }
    }
    const bool worked = !moved.empty();
    while (ShmLink* link = moved.pop_front()) {
        if (link->state() != ShmLink::State::up) continue;
        link->signal(Signals::ring_for_room, false);
        context_.events.on_advance(*link);
    }
    return worked;
}

bool ShmQueuePair::run_copies() {
    List<ShmLink, Copying> turn;
    turn.append(shared_.copying);
    bool worked = false;
    while (ShmLink* link = turn.pop_front()) worked |= link->copy(context_.events);
    return worked;
}

void ShmQueuePair::stop_polling_idle_links() {
    for (ShmLink& link : polled_) {
        if (std::exchange(link.recently_active, false) || polled_count_ == 1) continue;
        stop_polling(link);
        link.signal(Signals::ring_for_packets, true);
        link.revisit();
    }
}

void ShmQueuePair::stop_polling(ShmLink& link) {
    if (!link.Hook<Polled>::linked()) return;
    polled_.remove(link);
    --polled_count_;
}

void ShmQueuePair::give_back_what_is_idle() {
    const Time now = Clock::now();
    if (now < give_back_at_) return;
    for (ShmLink& link : shared_.wide) link.narrow_if_idle();
    for (auto reader = shared_.ipc_readers.begin(); reader != shared_.ipc_readers.end();)
        reader = reader->second.close_idle_handles() ? std::next(reader) : shared_.ipc_readers.erase(reader);
    give_back_at_ = now + giving_back_interval;
}

bool ShmQueuePair::do_chores() {
    const Time now = Clock::now();
    bool worked = false;
    if (!ungreeted_.empty()) greet_again();
    while (!shared_.to_revisit.empty() && shared_.to_revisit.front()->revisit_at() <= now)
        worked |= revisit(*shared_.to_revisit.pop_front());
    remove_closed_links();
    shared_.has_chores = !ungreeted_.empty() || !shared_.to_revisit.empty() || !shared_.closed.empty();
    return worked;
}

bool ShmQueuePair::revisit(ShmLink& link) {
    if (link.failure()) return try_to_fail(link);
    if (link.state() == ShmLink::State::awaiting_confirmation) handle_confirmation(link);
    link.wait_again_if_reader_moved();
    const bool drained = drain(link);
    return wake_writers() || drained;
}

void ShmQueuePair::remove_closed_links() {
    for (ShmLink& link : shared_.closed) {
        stop_polling(link);
        if (link.shut_windows()) links_.erase(link.entry);
    }
}

}  // namespace srd::shm
