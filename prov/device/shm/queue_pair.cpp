#include "device/shm/queue_pair.hpp"

#include <sys/epoll.h>

#include <bit>

namespace srd::shm {
namespace {

constexpr unsigned max_polled_links = 8;
constexpr unsigned polls_per_idle_check = 16 * 1024;
constexpr unsigned packets_per_drain = 64;
// Far longer than a store takes to leave its core.
constexpr Duration settling_time = 1ms;

}  // namespace

ShmQueuePair::ShmQueuePair(const QueuePairContext& context, const Address& address)
    : context_(context),
      shared_{context.stats, Descriptor(checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1"))},
      bell_memory_(create_shared_memory(sizeof(Bell))),
      bell_mapping_(map_shared_memory(bell_memory_, sizeof(Bell))),
      bell_(*bell_mapping_.as<Bell>()),
      address_(address),
      listener_(listen_at(address.place())),
      own_process_(open_pidfd(::getpid())),
      spare_(duplicate(bell_memory_)) {
    shared_.watch(listener_, nullptr);
}

bool ShmQueuePair::poll(Depth depth) {
    bool worked = false;
    for (ShmLink& link : polled_) {
        if (link.has_packets()) worked |= drain(link);
    }
    if (bell_.rung.load(std::memory_order_relaxed) != 0) worked |= answer_bell();
    if (!shared_.waiting.empty()) worked |= wake_writers();
    if (!shared_.copying.empty()) worked |= run_copies();
    if (++shared_.polls % polls_per_idle_check == 0) [[unlikely]]
        stop_polling_idle_links();
    if (depth == Depth::thorough) worked |= handle_descriptors();
    if (!ungreeted_.empty()) [[unlikely]]
        greet_again();
    if (shared_.any_closed) [[unlikely]]
        remove_closed_links();
    return worked;
}

Time ShmQueuePair::arm() {
    bool asked = false;
    for (ShmLink& link : polled_) asked |= link.signal(Signals::ring_for_packets, true);
    for (ShmLink& link : shared_.waiting) asked |= link.signal(Signals::ring_for_room, true);
    bell_.sleep.store(++sleeps_ | 1U << 31);
    const Time now = Clock::now();
    if (asked) settled_at_ = now + settling_time;
    return std::min(now < settled_at_ ? settled_at_ : never, ungreeted_.empty() ? never : greet_again_at_);
}

bool ShmQueuePair::drain(ShmLink& link) {
    const ShmLink::Drained result = link.drain(context_.events, packets_per_drain);
    if (result == ShmLink::Drained::nothing) return false;
    if (result == ShmLink::Drained::corrupt) [[unlikely]] {
        ++context_.stats.protocol_violations;
        fail(link, Status::bad_response);
        return true;
    }
    link.recently_active = true;
    if (!link.Hook<Polled>::linked()) {
        if (polled_count_ == max_polled_links) {
            if (result == ShmLink::Drained::budget_spent) bell_.rung.fetch_or(link.bell_bit());
            return true;
        }
        polled_.push_back(link);
        ++polled_count_;
    }
    link.signal(Signals::ring_for_packets, false);
    return true;
}

bool ShmQueuePair::answer_bell() {
    for (std::uint64_t rung = bell_.rung.exchange(0); rung != 0; rung &= rung - 1) {
        for (ShmLink& link : bell_groups_[std::countr_zero(rung)]) drain(link);
    }
    return true;
}

bool ShmQueuePair::wake_writers() {
    List<ShmLink, Waiting> moved;
    for (ShmLink& link : shared_.waiting) {
        if (link.reader_moved()) moved.push_back(link);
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
    while (ShmLink* link = turn.pop_front()) link->copy(context_.events);
    return true;
}

// An idle link first asks for the bell, and is dropped only at the next check.
void ShmQueuePair::stop_polling_idle_links() {
    for (ShmLink& link : polled_) {
        if (std::exchange(link.recently_active, false) || polled_count_ == 1) continue;
        if (link.signal(Signals::ring_for_packets, true) || Clock::now() < settled_at_ || link.has_packets())
            continue;
        polled_.remove(link);
        --polled_count_;
    }
}

void ShmQueuePair::remove_closed_links() {
    std::erase_if(links_, [this](const auto& link) {
        if (link->state() != ShmLink::State::closed) return false;
        if (link->Hook<Polled>::linked()) --polled_count_;
        return true;
    });
    shared_.any_closed = false;
}

}  // namespace srd::shm
