// What one simulated host's provider has allocated, and whether it gets more. It takes effect in a program
// whose operator new asks it.
#pragma once

#include <cstddef>
#include <utility>

#include "support/dice.hpp"

namespace srd::test {

class HostMemory {
public:
    // Allocations are that host's while the innermost of these names it. With null they are nobody's, and
    // never fail.
    class Use {
    public:
        explicit Use(HostMemory* memory) : outer_(std::exchange(current_, memory)) {}
        Use(const Use&) = delete;
        Use& operator=(const Use&) = delete;
        ~Use() { current_ = outer_; }

    private:
        HostMemory* outer_;
    };
    static HostMemory* current() { return current_; }

    // From now on each allocation fails with this probability.
    void fail(double probability, std::uint64_t seed) {
        probability_ = probability;
        dice_ = Dice(seed);
    }
    std::uint64_t failures() const { return failures_; }
    std::ptrdiff_t bytes() const { return bytes_; }

    // For operator new and operator delete.
    bool grants() {
        const bool fails = dice_.chance(probability_);
        failures_ += fails;
        return !fails;
    }
    void count(std::ptrdiff_t bytes) { bytes_ += bytes; }

private:
    static inline thread_local HostMemory* current_ = nullptr;

    Dice dice_{0};
    double probability_ = 0;
    std::uint64_t failures_ = 0;
    std::ptrdiff_t bytes_ = 0;
};

}  // namespace srd::test
