// Deferred work counts on a counter that is not bound to its endpoint, and so may be closed at any time. Each
// such operation counts on a relay of its own, which passes that on if it can, and ends with the operation.
#pragma once

#include "completion/counter.hpp"

namespace srd::rdm {

class Relay final : public Tally, public Hook<> {
public:
    Relay(std::weak_ptr<Counter> counter, bool multi_receive)
        : counter_(std::move(counter)), last_(!multi_receive) {}

    void add_errors(std::uint64_t count) override { pass_on(&Tally::add_errors, count); }
    void expect_last() override { last_ = true; }

private:
    void add_successes_slowly(std::uint64_t count) override { pass_on(&Tally::add_successes, count); }
    void pass_on(void (Tally::*add)(std::uint64_t), std::uint64_t count) {
        if (const std::shared_ptr<Tally> counter = counter_.lock()) (*counter.*add)(count);
        if (last_) delete this;
    }

    std::weak_ptr<Counter> counter_;
    bool last_;
};

// Those of an endpoint's operations that are under way.
class Relays {
public:
    Relays() = default;
    Relays(const Relays&) = delete;
    ~Relays() {
        while (const Relay* relay = list_.pop_front()) delete relay;
    }

    void add(std::unique_ptr<Relay> relay) { list_.push_back(*relay.release()); }

private:
    List<Relay> list_;
};

}  // namespace srd::rdm
