#pragma once

#include <atomic>
#include <cstdint>

namespace bench {

// Shows the supervisor, through shared memory, that a worker is getting somewhere. Each has one
// writer and is seldom read, so a beat is cheap enough for a timed loop.
class Heartbeat {
public:
    void beat() { beats_.store(beats() + 1, std::memory_order_relaxed); }
    std::uint64_t beats() const { return beats_.load(std::memory_order_relaxed); }

private:
    std::atomic<std::uint64_t> beats_;
};

}  // namespace bench
