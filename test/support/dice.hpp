// Seeded chance. The standard's distributions differ between libraries, and a seed must replay anywhere.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "base/clock.hpp"

namespace srd::test {

constexpr std::uint64_t scramble(std::uint64_t value) {
    for (int round = 0; round < 3; ++round) value = (value ^ value >> 32) * 0x9e3779b97f4a7c15 + 1;
    return value ^ value >> 32;
}

class Dice {
public:
    explicit Dice(std::uint64_t seed) : state_(scramble(seed)) {}

    std::uint64_t below(std::uint64_t bound) { return scramble(++state_) % bound; }
    std::uint64_t between(std::uint64_t least, std::uint64_t most) { return least + below(most - least + 1); }
    Duration between(Duration least, Duration most) { return Duration(between(least.count(), most.count())); }
    bool chance(double probability) {
        return probability > 0 && static_cast<double>(below(1'000'000)) < probability * 1'000'000;
    }
    template <class T>
    T one_of(std::initializer_list<T> choices) {
        return choices.begin()[below(choices.size())];
    }

private:
    std::uint64_t state_;
};

}  // namespace srd::test
