// Completions and errors, in the order in which they happened. It grows rather than loses one, and is
// overrun only if it is past what was reserved when memory runs out.
#pragma once

#include <rdma/fi_eq.h>
#include <rdma/fi_errno.h>

#include <cstring>
#include <optional>

#include "base/fifo.hpp"
#include "completion/waiter.hpp"
#include "device/address.hpp"
#include "device/status.hpp"

namespace srd::rdm {

struct Completion {
    fi_cq_tagged_entry entry;  // the other formats are prefixes of it
    fi_addr_t source = FI_ADDR_NOTAVAIL;
    bool failed = false;  // then it stands for the oldest Failure
};

struct Failure {
    int error = 0;
    Status status = Status::ok;
    std::size_t overflow = 0;  // olen
    std::optional<Address> peer;
};

class CompletionQueue {
public:
    explicit CompletionQueue(Waiter& waiter) : waiter_(waiter) {}

    void reserve(std::size_t count) {
        completions_.reserve(count);
        failures_.reserve(count);
    }

    [[gnu::always_inline]] void push(const Completion& completion) noexcept try {
        // Field by field, as in Request::copy().
        const auto& [context, flags, length, buffer, data, tag] = completion.entry;
        completions_.grow_back() = {
            {context, flags, length, buffer, data, tag}, completion.source, completion.failed};
        waiter_.notify();
    } catch (const std::bad_alloc&) {
        note_overrun();
    }
    void push(Completion completion, const Failure& failure) noexcept try {
        completion.failed = true;
        completions_.reserve(completions_.size() + 1);  // so that both are added, or neither
        failures_.push_back(failure);
        push(completion);
    } catch (const std::bad_alloc&) {
        note_overrun();
    }

    bool empty() const { return completions_.empty(); }
    std::size_t size() const { return completions_.size(); }
    bool has_room() const { return !completions_.full(); }  // without growing
    bool has_failures() const { return !failures_.empty() || overrun_; }
    const Completion& front() { return completions_.front(); }
    void pop() { completions_.pop_front(); }

    // Takes up to `count`, but none from a failure on. `sources` may be null.
    template <class Entry>
    std::size_t take(Entry* __restrict entries, std::size_t count, fi_addr_t* __restrict sources) {
        std::size_t taken = 0;
        for (count = std::min(count, size()); taken < count && !completions_[taken].failed; ++taken) {
            std::memcpy(entries + taken, &completions_[taken].entry, sizeof(Entry));
            if (sources) sources[taken] = completions_[taken].source;
        }
        completions_.pop_front(taken);
        return taken;
    }

    // The oldest error, even from behind completions that have not been read.
    std::optional<std::pair<Completion, Failure>> pop_failure() {
        if (overrun_ && empty()) return std::pair(Completion{}, Failure{.error = FI_EOVERRUN});
        if (failures_.empty()) return std::nullopt;
        std::size_t index = 0;
        while (!completions_[index].failed) ++index;
        const std::pair result(completions_[index], failures_.front());
        for (; index > 0; --index) completions_[index] = completions_[index - 1];
        completions_.pop_front();
        failures_.pop_front();
        return result;
    }

private:
    void note_overrun() {
        overrun_ = true;
        waiter_.notify();
    }

    Fifo<Completion, cache_line> completions_;
    Fifo<Failure> failures_;
    Waiter& waiter_;
    bool overrun_ = false;
};

}  // namespace srd::rdm
