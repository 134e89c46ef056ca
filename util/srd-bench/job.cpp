#include "job.hpp"

namespace bench {

std::string_view name_of(Test test) {
    switch (test) {
    case Test::latency: return "latency";
    case Test::rate: return "rate";
    case Test::bandwidth: return "bandwidth";
    case Test::write: return "write";
    case Test::read: return "read";
    case Test::fetch_add: return "fetch-add";
    case Test::cache_line: return "cache-line";
    case Test::cross_memory: return "cross-memory";
    case Test::split_cross_memory: return "split-cross-memory";
    case Test::ring: return "ring";
    case Test::udp_latency: return "udp-latency";
    case Test::udp_bandwidth: return "udp-bandwidth";
    }
    return "unknown";
}

std::string format_size(std::uint64_t bytes) {
    for (const auto& [unit, suffix] : {std::pair{GiB, " GiB"}, {MiB, " MiB"}, {KiB, " KiB"}})
        if (bytes >= unit && bytes % unit == 0) return std::to_string(bytes / unit) + suffix;
    return std::to_string(bytes) + " B";
}

}  // namespace bench
