// Where threads sleep until a queue or a counter changes. While nobody waits, notify() is one test.
#pragma once

#include <mutex>
#include <optional>

#include "base/descriptor.hpp"
#include "base/list.hpp"

namespace srd::rdm {

// All but sleep() are called under the lock that guards what is waited for.
class Waiter {
public:
    enum class Generation : std::uint64_t {};
    enum class Woken { as_planned, by_signal };

    explicit Waiter(bool with_descriptor) {
        if (with_descriptor) descriptor_.emplace();
        armed_ = with_descriptor;
    }

    void notify() {
        if (rarely(armed_)) wake();
    }

    // The next notify() ends a sleep() on the result.
    Generation prepare_to_sleep() {
        armed_ = true;
        return Generation{generation_};
    }

    // A signal that the thread handles ends it too. It is a cancellation point.
    Woken sleep(Generation seen, Time deadline);

    // The descriptor stays quiet until the next notify().
    void rearm_descriptor() {
        if (std::exchange(raised_, false)) descriptor_->clear();
        armed_ = true;
    }
    std::optional<int> descriptor() const {
        return descriptor_ ? std::optional(descriptor_->get()) : std::nullopt;
    }

private:
    class Sleeper;

    [[gnu::noinline]] void wake();

    bool armed_;
    bool raised_ = false;
    std::optional<EventDescriptor> descriptor_;
    std::uint64_t generation_ = 0;
    std::mutex mutex_;
    List<Sleeper> sleepers_;
};

}  // namespace srd::rdm
