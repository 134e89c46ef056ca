// Where threads sleep until a queue or a counter changes. While nobody waits, notify() is one test.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "base/descriptor.hpp"

namespace srd::rdm {

// All but sleep() are called under the lock that guards what is waited for.
class Waiter {
public:
    enum class Generation : std::uint64_t {};

    explicit Waiter(bool with_descriptor) {
        if (with_descriptor) descriptor_.emplace();
        armed_ = with_descriptor;
    }

    void notify() {
        if (armed_) [[unlikely]]
            wake();
    }

    // The next notify() ends a sleep() on the result.
    Generation prepare_to_sleep() {
        armed_ = true;
        return Generation{generation_};
    }

    void sleep(Generation seen, Time deadline) {
        std::unique_lock lock(mutex_);
        const auto changed = [&] { return Generation{generation_} != seen; };
        if (deadline == never)
            changed_.wait(lock, changed);
        else
            changed_.wait_until(lock, deadline, changed);
    }

    // The descriptor stays quiet until the next notify().
    void rearm_descriptor() {
        if (std::exchange(raised_, false)) descriptor_->clear();
        armed_ = true;
    }
    std::optional<int> descriptor() const {
        return descriptor_ ? std::optional(descriptor_->get()) : std::nullopt;
    }

private:
    [[gnu::noinline]] void wake() {
        armed_ = false;
        if (descriptor_ && !std::exchange(raised_, true)) descriptor_->raise();
        {
            const std::lock_guard lock(mutex_);
            ++generation_;
        }
        changed_.notify_all();
    }

    bool armed_;
    bool raised_ = false;
    std::optional<EventDescriptor> descriptor_;
    std::uint64_t generation_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
};

}  // namespace srd::rdm
