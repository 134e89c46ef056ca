// The FI_SRD_* variables.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/bytes.hpp"
#include "base/clock.hpp"
#include "base/job_key.hpp"

namespace srd {

enum class DeviceChoice { automatic, efa, udp };

struct PortRange {
    std::uint16_t first = 0;  // 0 lets the kernel choose
    std::uint16_t last = 0;

    bool operator==(const PortRange&) const = default;
};

struct Faults {
    double loss = 0;
    double duplication = 0;
    double reordering = 0;
    Duration delay{};
    std::uint64_t seed = 1;
    std::uint16_t status = 0;            // forced on...
    std::uint64_t status_operation = 0;  // ...this operation of each endpoint, counted from 1

    bool affect_datagrams() const { return loss > 0 || duplication > 0 || reordering > 0 || delay > 0s; }
    bool operator==(const Faults&) const = default;
};

struct Settings {
    static constexpr std::size_t max_paths = 16;

    DeviceChoice device = DeviceChoice::automatic;
    bool shm = true;
    bool single_copy = true;
    std::string interface;
    PortRange ports;
    std::size_t paths = 8;
    JobKey job_key;
    bool strict_ah = false;
    Duration timeout = 10s;  // 0 is never
    std::uint64_t unexpected_bytes = 32 * MiB;
    std::uint64_t cache_bytes = 1024 * MiB;
    std::uint64_t cache_count = 1024;
    bool peer_to_peer = true;  // between the device and accelerators
    Faults faults;
    bool print_stats = false;

    // Refuses a bad value with refuse_setting().
    static Settings from_environment();
    bool operator==(const Settings&) const = default;
};

struct SettingSpec {
    const char* name;  // without FI_SRD_
    const char* meaning;
    const char* accepts;
    const char* default_value;  // which means the same as leaving it unset
    bool (*apply)(Settings& settings, std::string_view text);
};

std::span<const SettingSpec> setting_specs();

// Throws FI_EINVAL, and tells the user on standard error unless that was the last thing said.
[[noreturn]] void refuse_setting(std::string_view name, std::string_view value, std::string_view reason);

}  // namespace srd
