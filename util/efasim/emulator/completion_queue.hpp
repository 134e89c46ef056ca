// Completion rings and the channels that carry their events.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <vector>

#include "abi.hpp"
#include "memory.hpp"

namespace efasim {

// Our end of a socket pair. The program reads events from the other end, and closes it.
class EventChannel {
public:
    EventChannel();

    int program_end() const { return program_end_; }
    bool abandoned() const;

    // The program's end then stays readable, and gives no event.
    void hang_up() { our_end_ = {}; }
    [[nodiscard]] bool raise(std::uint64_t cookie);
    // Takes back the events with this cookie that the program has not read, and counts them.
    std::uint32_t withdraw(std::uint64_t cookie);

private:
    srd::Descriptor our_end_;
    int program_end_;
    ino_t inode_;  // of the program's end, whose number may have been reused
};

class EmulatedCq {
public:
    struct Shape {
        std::uint32_t depth;
        std::uint32_t entry_size;
        bool with_source_gid;
    };

    EmulatedCq(int file, const Shape& shape, std::shared_ptr<EventChannel> channel, std::uint64_t cookie);

    const MappedRing& ring() const { return ring_; }
    bool with_source_gid() const { return shape_.with_source_gid; }

    // The program sees nothing until publish().
    void stage(const CompletionEntry& completion) { staged_.push_back(completion); }
    void publish();

    // What only a program that goes through libibverbs shows us. Its last poll has ended.
    void before_poll(std::uint32_t number);
    // libefa rings no doorbell for a batch that ends on an empty queue.
    void after_draining() { drained_at_ = produced_; }
    void after_arming();
    // Whether some queue would take the doorbell of a poll that it missed for an arming. It needs no lock.
    static bool awaits_polls() { return Guessing::queues > 0; }

    // Gives the number of events that the program has read, all of which it must acknowledge.
    std::uint32_t stop_events();

private:
    // A queue with a channel is in this state until it has seen one of the program's calls.
    struct Guessing {
        Guessing() { ++queues; }
        Guessing(const Guessing&) = delete;
        ~Guessing() { --queues; }
        static inline constinit std::atomic<unsigned> queues = 0;
    };

    // Whether the program had read all our events when it rang.
    bool has_caught_up(std::uint32_t doorbell) const;
    void write(CompletionEntry completion);

    Shape shape_;
    MappedRing ring_;
    std::vector<CompletionEntry> staged_;
    std::uint32_t produced_ = 0;
    std::uint32_t drained_at_ = 0;
    std::shared_ptr<EventChannel> channel_;
    std::uint64_t cookie_;
    std::uint32_t events_ = 0;
    std::uint32_t told_of_ = 0;  // entries, by the last event
    bool armed_ = false;
    std::optional<Guessing> guessing_;
    bool overrun_ = false;
};

}  // namespace efasim
