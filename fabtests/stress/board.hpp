// What the supervisor and its ranks share: the plan, each rank's address and state, and the totals.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

namespace stress {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

constexpr unsigned max_ranks = 256;

struct Plan {
    unsigned ranks = 4;
    std::uint64_t seed = 1;
    std::uint64_t rounds = UINT64_MAX;  // between each pair, unless the supervisor ends them first
    Duration pause{};                   // between a pair's rounds
    Duration timeout = 10s;             // FI_SRD_TIMEOUT_MS
    std::string hosts;                  // rank N enters the network namespace of this name followed by N
    bool mixed = false;                 // odd ranks have no shared memory
};

// Errors on a rank are expected from `doomed` on, and required once it is `dead`.
enum class State { absent, running, doomed, dead };
enum class Order { none, compute, close };

// The processes that take a rank in turn are its lives.
struct Seat {
    std::array<char, 64> name{};
    std::atomic<unsigned> life = 0;
    std::atomic<State> state = State::absent;
    std::atomic<Order> order = Order::none;
    std::atomic<Time> doomed_at;
};

using Total = std::atomic<std::uint64_t>;

struct Totals {
    Total operations, bytes, errors, timeouts;
    std::atomic<Duration> slowest_error;  // from a death, or a later posting, to the end of all work on it
};

struct Board {
    std::array<Seat, max_ranks> seats;
    std::atomic<unsigned> met = 0;     // times that a rank has inserted another
    std::atomic<unsigned> buried = 0;  // times that a rank has finished with a dead one
    std::atomic<unsigned> finished = 0;
    std::atomic<bool> last_round = false;
};

}  // namespace stress
