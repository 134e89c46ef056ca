#include "completion_queue.hpp"

#include <sys/socket.h>
#include <sys/stat.h>

#include <tuple>

#include "report.hpp"

namespace efasim {
namespace {

// The doorbell holds a count of polled entries in its low half, and here the count of events read, modulo 4.
constexpr unsigned sequence_shift = 29, sequence_mask = 0x3, arm_bit = 1U << 31;

ino_t inode_of(int descriptor) {
    struct stat status {};
    ::fstat(descriptor, &status);
    return status.st_ino;
}

}  // namespace

EventChannel::EventChannel() {
    int ends[2];
    srd::checked(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), "making a channel");
    our_end_ = srd::Descriptor(ends[0]);
    program_end_ = ends[1];
    inode_ = inode_of(program_end_);
}

bool EventChannel::abandoned() const { return inode_of(program_end_) != inode_; }

bool EventChannel::raise(std::uint64_t cookie) {
    return ::send(our_end_.get(), &cookie, sizeof cookie, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

std::uint32_t EventChannel::withdraw(std::uint64_t cookie) {
    if (abandoned()) return 0;
    std::vector<std::uint64_t> unread;
    for (std::uint64_t event = 0; ::recv(program_end_, &event, sizeof event, MSG_DONTWAIT) > 0;)
        unread.push_back(event);
    const std::size_t withdrawn = std::erase(unread, cookie);
    for (const std::uint64_t event : unread) std::ignore = raise(event);
    return static_cast<std::uint32_t>(withdrawn);
}

EmulatedCq::EmulatedCq(int file, const Shape& shape, std::shared_ptr<EventChannel> channel,
                       std::uint64_t cookie)
    : shape_(shape),
      ring_(file, shape.depth * shape.entry_size),
      channel_(std::move(channel)),
      cookie_(cookie) {
    ring_.doorbell().store(sequence_mask << sequence_shift);  // not armed
    staged_.reserve(shape.depth);
    if (channel_) guessing_.emplace();
}

bool EmulatedCq::has_caught_up(std::uint32_t doorbell) const {
    return (doorbell >> sequence_shift & sequence_mask) == (events_ & sequence_mask);
}

void EmulatedCq::publish() {
    const bool written = !staged_.empty();
    for (const CompletionEntry& completion : staged_) write(completion);
    staged_.clear();
    if (!channel_) return;

    // A poll overwrites the doorbell's arm bit, perhaps before we have seen it. So unless we see the calls,
    // any doorbell that has caught up with our events arms the queue.
    const std::uint32_t doorbell = ring_.doorbell().load(std::memory_order_acquire);
    if (has_caught_up(doorbell)) armed_ |= (doorbell & arm_bit) || guessing_;
    // An entry that was there before the arming counts, unless an event has told of it.
    const bool news =
        written || (static_cast<std::uint16_t>(doorbell - produced_) != 0 && produced_ != told_of_);
    if (armed_ && news && channel_->raise(cookie_)) {
        ++events_;
        told_of_ = produced_;
        armed_ = false;
    }
}

void EmulatedCq::before_poll(std::uint32_t number) {
    guessing_.reset();
    // Polls are told of only through a doorbell, in 16 bits.
    if (shape_.depth > UINT16_MAX / 2 || !Config::current().has(Feature::cq_events)) return;
    const auto since_doorbell =
        static_cast<std::uint16_t>(produced_ - ring_.doorbell().load(std::memory_order_acquire));
    const std::uint32_t waiting = std::min<std::uint32_t>(since_doorbell, produced_ - drained_at_);
    if (waiting > shape_.depth && !std::exchange(overrun_, true))
        report(Misuse::overrun, "polling completion queue ", number, ": ", waiting,
               " completions overran its ", shape_.depth, " entries, and some are lost");
}

void EmulatedCq::after_arming() {
    guessing_.reset();
    armed_ |= has_caught_up(ring_.doorbell());
}

// Like the device, it overwrites entries that the program has been too slow to poll.
void EmulatedCq::write(CompletionEntry completion) {
    std::byte* const entry = ring_.entries() + produced_ % shape_.depth * shape_.entry_size;
    const bool even_lap = produced_++ / shape_.depth % 2 == 0;
    const auto flags = static_cast<std::uint8_t>(completion.flags | (even_lap ? CompletionEntry::phase : 0));
    completion.flags = flags ^ CompletionEntry::phase;
    std::memcpy(entry, &completion, shape_.entry_size);
    std::atomic_ref(reinterpret_cast<CompletionEntry*>(entry)->flags).store(flags, std::memory_order_release);
}

std::uint32_t EmulatedCq::stop_events() {
    const std::shared_ptr<EventChannel> channel = std::move(channel_);
    return channel ? events_ - channel->withdraw(cookie_) : 0;
}

}  // namespace efasim
