#pragma once

#include <cstdint>

#include "base/list.hpp"
#include "completion/waiter.hpp"
#include "memory/regions.hpp"

namespace srd::rdm {

// It joins `changed` whenever it moves while triggers wait on it.
class Counter final : public WriteObserver, public Hook<> {
public:
    Counter(List<Counter>& changed, bool with_descriptor) : changed_(changed), waiter_(with_descriptor) {}

    std::uint64_t successes() const { return successes_; }
    std::uint64_t errors() const { return errors_; }
    void add_successes(std::uint64_t count) { set_successes(successes_ + count); }
    void add_errors(std::uint64_t count) { set_errors(errors_ + count); }
    void set_successes(std::uint64_t value) {
        successes_ = value;
        announce();
    }
    void set_errors(std::uint64_t value) {
        errors_ = value;
        announce();
    }
    void on_remote_write() override { add_successes(1); }

    Waiter& waiter() { return waiter_; }

    std::size_t armed_triggers = 0;

private:
    void announce() {
        waiter_.notify();
        if (armed_triggers > 0 && !linked()) changed_.push_back(*this);
    }

    std::uint64_t successes_ = 0;
    std::uint64_t errors_ = 0;
    List<Counter>& changed_;
    Waiter waiter_;
};

}  // namespace srd::rdm
