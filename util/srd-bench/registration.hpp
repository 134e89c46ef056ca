// What it costs to register memory, with and without the provider's cache.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace bench {

// Times are medians. One is absent if it could not be measured, and the note says why.
struct RegistrationRow {
    const char* mapping;
    std::uint64_t size;
    std::uint64_t huge_bytes = 0;    // of the mapping
    std::uint64_t vm_pin_bytes = 0;  // some kernels count nothing for a process with CAP_IPC_LOCK
    bool pinned = false;             // the device could still read a page that we had discarded
    std::optional<double> register_us;
    std::optional<double> release_us;
    std::optional<double> miss_us;  // to register through the cache for the first time
    std::optional<double> hit_us;   // to register again, and release
    std::string note;
};

struct RegistrationReport {
    std::string strategy;
    std::vector<RegistrationRow> rows;
};

// Each figure takes about `seconds`.
RegistrationReport measure_registration(std::span<const std::uint64_t> sizes, double seconds);

}  // namespace bench
