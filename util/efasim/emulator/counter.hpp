// A completion counter: two words of the program's memory, which the device adds to.
#pragma once

#include <bit>
#include <memory>

#include "abi.hpp"
#include "pinning.hpp"

namespace efasim {

class EmulatedCounter {
public:
    enum Entry : std::size_t { completions, errors };

    EmulatedCounter(PinnedMemory completed, PinnedMemory failed)
        : words_{std::move(completed), std::move(failed)} {
        set(completions, 0);
        set(errors, 0);
    }

    void set(Entry entry, std::uint64_t value) {
        values_.at(entry) = value;
        std::ignore = dma(words_.at(entry).bytes(), srd::bytes_of(value));
    }
    void add(Entry entry, std::uint64_t amount) { set(entry, values_.at(entry) + amount); }

private:
    std::array<PinnedMemory, 2> words_;
    std::array<std::uint64_t, 2> values_{};
};

// Those of one queue pair.
class AttachedCounters {
public:
    // In the order of their bits in a mask.
    enum class Event { send, receive, read, remote_read, write, remote_write };
    static constexpr std::uint32_t all_events = 0x3f;

    void attach(const std::shared_ptr<EmulatedCounter>& counter, std::uint32_t events) {
        if (events == 0 || (events & ~all_events))
            srd::refuse(EINVAL, "a counter cannot count events ", events);
        if (events & counted_) srd::refuse(EBUSY, "another counter has one of those events");
        counted_ |= events;
        for (; events != 0; events &= events - 1) counters_[std::countr_zero(events)] = counter;
    }
    bool counts(Event event) const { return counted_ >> static_cast<unsigned>(event) & 1; }
    void count(Event event, bool succeeded) const {
        if (EmulatedCounter* const counter = counters_[static_cast<std::size_t>(event)].get())
            counter->add(succeeded ? EmulatedCounter::completions : EmulatedCounter::errors, 1);
    }

private:
    std::array<std::shared_ptr<EmulatedCounter>, 6> counters_;
    std::uint32_t counted_ = 0;
};

}  // namespace efasim
