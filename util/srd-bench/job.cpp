#include "job.hpp"

#include <unistd.h>

#include <algorithm>

namespace bench {

std::string_view name_of(Test test) {
    switch (test) {
    case Test::latency: return "latency";
    case Test::rate: return "rate";
    case Test::bandwidth: return "bandwidth";
    case Test::write: return "write";
    case Test::read: return "read";
    case Test::fetch_add: return "fetch-add";
    case Test::write_latency: return "write-latency";
    case Test::cache_line: return "cache-line";
    case Test::line_stream: return "line-stream";
    case Test::cross_memory: return "cross-memory";
    case Test::split_cross_memory: return "split-cross-memory";
    case Test::ring: return "ring";
    case Test::udp_latency: return "udp-latency";
    case Test::udp_bandwidth: return "udp-bandwidth";
    case Test::tcp_bandwidth: return "tcp-bandwidth";
    }
    return "unknown";
}

std::uint64_t cold_buffer_size() {
    const auto cache = static_cast<std::uint64_t>(std::max(0L, sysconf(_SC_LEVEL3_CACHE_SIZE)));
    return std::clamp(4 * cache, 128 * MiB, max_size);
}

std::string format_size(std::uint64_t bytes) {
    for (const auto& [unit, suffix] : {std::pair{GiB, " GiB"}, {MiB, " MiB"}, {KiB, " KiB"}})
        if (bytes >= unit && bytes % unit == 0) return std::to_string(bytes / unit) + suffix;
    return std::to_string(bytes) + " B";
}

}  // namespace bench
