// One for each queue pair, mapped by all its peers. It lets a reader ignore its idle links, and sleep.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/bytes.hpp"

namespace srd::shm {

// Each side stores one word and then loads the other, so at least one sees what the other did. That holds
// only if all four accesses are sequentially consistent. `Atomic` lets a test show it for a weaker CPU.
template <template <class> class Atomic>
class BasicBell {
public:
    // Gives the owner's sleep, or 0 if it is awake. For each sleep, a link owes one byte on its socket.
    std::uint32_t ring(std::uint64_t groups) {
        rung_.fetch_or(groups);
        return sleep_.load();
    }

    // The rest is for the owner. False if the bell has rung, and then no byte may come.
    [[nodiscard]] bool fall_asleep(std::uint32_t count) {
        sleep_.store(count | 1U << 31);
        return rung_.load() == 0;
    }
    void wake_up() { sleep_.store(0); }

    // For polling alone: the answer may be late.
    bool has_rung() const { return rung_.load(std::memory_order_relaxed) != 0; }
    // A bit for each group of links that has news.
    std::uint64_t answer() { return rung_.exchange(0); }

private:
    alignas(2 * cache_line) Atomic<std::uint64_t> rung_;
    alignas(2 * cache_line) Atomic<std::uint32_t> sleep_;
};

using Bell = BasicBell<std::atomic>;

}  // namespace srd::shm
