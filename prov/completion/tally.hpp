// What an operation's end is counted on. All is under the lock of the operation's worker.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/likelihood.hpp"

namespace srd::rdm {

class Tally {
public:
    void add_successes(std::uint64_t count) {
        if (rarely(!plain_)) return add_successes_slowly(count);
        successes_.store(successes_.load(std::memory_order_relaxed) + count, std::memory_order_release);
    }
    virtual void add_errors(std::uint64_t count) = 0;
    // A multi-receive buffer counts many times, and says so before the last.
    virtual void expect_last() {}

protected:
    ~Tally() = default;

    virtual void add_successes_slowly(std::uint64_t count) = 0;

    std::atomic<std::uint64_t> successes_ = 0;
    bool plain_ = false;  // a success needs no more than a store
};

}  // namespace srd::rdm
