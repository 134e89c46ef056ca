// What to measure, and what came of it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "failure.hpp"

namespace bench {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::uint64_t KiB = 1024, MiB = 1024 * KiB, GiB = 1024 * MiB;

constexpr unsigned window = 64;           // operations per reply in the streaming tests
constexpr std::size_t inject_limit = 64;  // the same for all providers, whatever more they offer
constexpr double warm_up_share = 0.2;

constexpr std::uint64_t max_size = GiB;
constexpr std::uint32_t max_posted_tags = 1'000'000, max_idle_peers = 10'000, max_threads = 1024;
constexpr double max_seconds = 3600;

enum class Test : std::uint32_t {
    latency,
    rate,
    bandwidth,
    write,
    read,
    fetch_add,
    write_latency,
    // The machine's limits: plain loops, with no libfabric.
    cache_line,
    line_stream,
    cross_memory,
    split_cross_memory,
    ring,
    udp_latency,
    udp_bandwidth,
    tcp_bandwidth,
};

std::string_view name_of(Test test);
constexpr bool is_limit(Test test) { return test >= Test::cache_line; }
constexpr bool is_ping_pong(Test test) {
    return test == Test::latency || test == Test::write_latency || test == Test::cache_line ||
           test == Test::udp_latency;
}
// Whether the figure is a time, rather than a throughput.
constexpr bool is_round_trip(Test test) { return is_ping_pong(test) || test == Test::fetch_add; }
// These work on one word.
constexpr bool can_run_cold(Test test) { return test != Test::fetch_add && test != Test::write_latency; }

// Several times this machine's largest cache.
std::uint64_t cold_buffer_size();

// Plain data, since a client sends it to its server as it is.
struct Job {
    Test test = Test::latency;
    std::uint32_t posted_tags = 0;
    std::uint32_t idle_peers = 0;
    std::uint8_t thread_safe = 0;
    std::uint8_t mapped_heap = 0;  // the target's word is in srd's mapped heap
    std::uint16_t threads = 0;     // if any, they run in one process, in place of the two sides
    std::uint64_t size = 8;
    double seconds = 1;
    std::uint64_t cold_bytes = 0;  // if any, each message takes the next part of a buffer this large

    bool operator==(const Job&) const = default;
};

// The leader sets the pace and holds the clock.
enum class Side { leader, follower };
constexpr Side opposite(Side side) { return side == Side::leader ? Side::follower : Side::leader; }

// Times are half a round trip for a ping-pong, and otherwise those of one operation.
struct Figures {
    std::uint64_t operations = 0;
    double mean_us = 0;
    double p50_us = 0;  // percentiles are for round trips only
    double p99_us = 0;

    double million_per_second() const { return 1 / mean_us; }
    double gigabytes_per_second(std::uint64_t size) const {
        return static_cast<double>(size) / mean_us / 1e3;
    }
};

struct Result {
    std::string provider;  // as libfabric resolved it: "tcp" may be "tcp;ofi_rxm"
    Figures figures;
};

std::string format_size(std::uint64_t bytes);

}  // namespace bench
