// Copies long payloads into a ring, in the way that it has lately found fastest.
//
// An ordinary store first fetches its line from the reader's core, and between dies or sockets that makes a
// copy four times as slow. A string copy of whole lines skips the fetch on some CPUs, and non-temporal stores
// on all, though their reader must then go to memory. Ranks move, so one copy in so many is a timed trial.
#pragma once

#include <array>

#include "device/ring.hpp"

namespace srd::shm {

enum class Stores : std::uint8_t { ordinary, string, non_temporal };

// `from` has at least two cache lines. The copy is visible before any later store.
void copy_with(Stores stores, std::byte* to, Bytes from);

// For copies of about one size.
class StoreChoice {
public:
    // Trials begin after a lap of the ring, since the first has page faults.
    explicit StoreChoice(std::size_t size) : until_trial_(static_cast<std::uint16_t>(ring_capacity / size)) {}

    Stores best() const { return best_; }
    // Counts a copy, and gives the stores to time on it, if it is to be a trial.
    std::optional<Stores> next_trial();
    void record(Stores stores, float ns_per_byte);

private:
    std::array<float, 3> costs_{};  // 0 until measured
    std::uint16_t until_trial_;
    std::uint8_t quick_trials_ = 12;
    Stores tried_ = Stores::ordinary;
    Stores best_ = Stores::string;
};

class Copier {
public:
    void copy(std::byte* to, Bytes from);

private:
    std::array<StoreChoice, 3> by_size_{StoreChoice(2 * KiB), StoreChoice(4 * KiB), StoreChoice(8 * KiB)};
};

}  // namespace srd::shm
