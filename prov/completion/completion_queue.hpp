// Completions and errors, in the order in which they happened. Room for each is set aside before its
// operation is accepted, so none is ever lost.
#pragma once

#include <rdma/fi_eq.h>
#include <rdma/fi_errno.h>

#include <cstring>
#include <optional>

#include "base/fifo.hpp"
#include "base/per_process.hpp"
#include "completion/waiter.hpp"
#include "device/status.hpp"
#include "device/trouble.hpp"

namespace srd::rdm {

struct alignas(16) Completion {                                // which makes it a cache line long
    static constexpr std::uint64_t failure_mark = 1ULL << 63;  // among the flags

    // Then it stands for the oldest Failure.
    bool failed() const { return entry.flags & failure_mark; }

    fi_cq_tagged_entry entry;  // the other formats are prefixes of it
    fi_addr_t source = FI_ADDR_NOTAVAIL;
};

struct Failure {
    int error = 0;
    Status status = Status::ok;
    std::size_t overflow = 0;  // olen
    Address peer;              // with a status, or for an unknown source
    Alternates alternates;
    Troubles troubles{};
};

class CompletionQueue {
public:
    explicit CompletionQueue(Waiter& waiter) : waiter_(waiter) {}

    // Stands for none, where that spares a test. Nothing may be added to it.
    static CompletionQueue& with_no_room() {
        struct Unused {
            Waiter waiter{false};
            CompletionQueue queue{waiter};
        };
        return per_process<Unused>().queue;
    }

    // For a program that expects to leave this many unread, or 0 if it has not said.
    void expect(std::size_t count) {
        least_room_ = count == 0 ? usual_room : std::min(count, largest_least_room);
        allocate(least_room_);
        crowd_ = std::max(crowd_, count);
    }
    // Peers are stopped from adding entries while it is crowded, and until it has thinned.
    bool is_crowded() const { return size() > crowd_; }
    bool has_thinned() const { return size() <= crowd_ / 2; }

    // An endpoint that had room for `old_count` more entries is to have it for `count`. That is refused
    // unless there is room for `slack` besides.
    void set_aside(std::size_t old_count, std::size_t count, std::size_t slack) {
        allocate(size() + set_aside_ - old_count + count + slack);
        set_aside_ += count - old_count;
    }
    void release(std::size_t count) { set_aside_ -= count; }
    // Gives the bytes that it freed.
    std::size_t trim() {
        const std::size_t room = std::max({smallest, least_room_, 2 * (size() + set_aside_)});
        return completions_.trim(room) + failures_.trim(room);
    }
    // Whether trim() will free more once the program has read what is here.
    bool is_swollen() const { return size() > std::max<std::size_t>(least_room_, 4096) / 4; }

    [[gnu::always_inline]] void push(const Completion& completion) noexcept {
        // Field by field, as in Request::copy().
        const auto& [context, flags, length, buffer, data, tag] = completion.entry;
        completions_.grow_back() = {{context, flags, length, buffer, data, tag}, completion.source};
        waiter_.notify();
    }
    // Where it has room. notify() must follow.
    [[gnu::always_inline]] void push_quietly(const fi_cq_tagged_entry& entry) noexcept {
        const auto& [context, flags, length, buffer, data, tag] = entry;
        completions_.use_room() = {{context, flags, length, buffer, data, tag}};
    }
    void notify() { waiter_.notify(); }
    void push(Completion completion, const Failure& failure) noexcept {
        completion.entry.flags |= Completion::failure_mark;
        failures_.push_back(failure);
        push(completion);
    }

    bool empty() const { return completions_.empty(); }
    std::size_t size() const { return completions_.size(); }
    bool has_room() const { return !completions_.full(); }  // without growing
    bool has_failures() const { return !failures_.empty(); }
    const Completion& front() { return completions_.front(); }
    void pop() { completions_.pop_front(); }

    // Takes up to `count`, but none from a failure on. `sources` may be null.
    template <class Entry>
    std::size_t take(Entry* __restrict entries, std::size_t count, fi_addr_t* __restrict sources) {
        count = std::min(count, size());
        if (has_failures()) [[unlikely]]
            count = successes_within(count);
        const auto copy = [&](std::span<const Completion> run) {
            for (const Completion& completion : run) {
                std::memcpy(entries++, &completion.entry, sizeof(Entry));
                if (sources) *sources++ = completion.source;
            }
        };
        const std::span<const Completion> run = completions_.front_run(count);
        copy(run);
        if (rarely(run.size() < count)) copy({&completions_[run.size()], count - run.size()});
        completions_.pop_front(count);
        return count;
    }

    // The oldest error, even from behind completions that have not been read.
    std::optional<std::pair<Completion, Failure>> pop_failure() {
        if (failures_.empty()) return std::nullopt;
        std::size_t index = successes_within(size());
        std::pair result(completions_[index], failures_.front());
        result.first.entry.flags &= ~Completion::failure_mark;
        for (; index > 0; --index) completions_[index] = completions_[index - 1];
        completions_.pop_front();
        failures_.pop_front();
        return result;
    }

private:
    // Only the entries that it uses are touched.
    static constexpr std::size_t smallest = 512, usual_room = 8192, largest_least_room = 65536;

    std::size_t successes_within(std::size_t count) const {
        std::size_t index = 0;
        while (index < count && !completions_[index].failed()) ++index;
        return index;
    }
    void allocate(std::size_t count) {
        completions_.reserve(std::max(count, smallest));
        failures_.reserve(std::max(count, smallest));
    }

    Fifo<Completion, cache_line> completions_;
    Fifo<Failure> failures_;
    Waiter& waiter_;
    std::size_t least_room_ = 0;  // which it keeps even when idle
    std::size_t crowd_ = 200'000;
    std::size_t set_aside_ = 0;
};

}  // namespace srd::rdm
