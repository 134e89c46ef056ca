// What the launcher tells the emulator in each process, and how an emulated device is named.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "device/address.hpp"
#include "fault.hpp"
#include "profile.hpp"

namespace efasim {

// How a device may differ from what we believe of the real one, in the order of their names in options.cpp.
enum class Quirk { late_handles, short_addresses, fragile_qps, unchecked_handles };

// The low half of a GID: 24 bits for the host, 8 for the device, and the wire's IPv4 address.
enum class DeviceId : std::uint64_t {};

srd::Gid gid_of(DeviceId device);
// Nothing if no emulated device could have this GID.
std::optional<DeviceId> device_of(const srd::Gid& gid);
// Where the wire reaches a queue pair. Devices' ports may overlap, and a number whose port is taken goes
// unused.
srd::Place place_of(DeviceId device, std::uint16_t qpn);

struct Config {
    static constexpr const char* root_variable = "EFASIM_ROOT";
    static constexpr unsigned max_devices = 32, max_hosts = 256, max_faults = 32;
    static constexpr std::size_t max_root_size = 512;

    std::uint32_t launch = 0;  // drawn at random; its hosts are numbered from there
    unsigned hosts = 1;
    unsigned host = 0;  // this process's
    std::uint32_t ipv4 = 0;
    std::size_t profile_index = 0;
    unsigned generation = rdma_write;
    unsigned devices = 1;
    double reorder = 0.05;
    double loss = 0;
    std::uint64_t seed = 1;
    unsigned timeout_ms = 10'000;
    unsigned max_qp = 256;
    unsigned max_ah = 8192;
    unsigned max_mr = 262'144;
    std::uint16_t max_tx_batch = 0;           // none
    std::optional<std::uint64_t> max_locked;  // in place of ulimit -l
    srd::Duration command_time{};
    std::array<Fault, max_faults> fault_table{};
    std::size_t fault_count = 0;
    unsigned missing_features = 0;  // a bit for each
    unsigned quirks = 0;
    bool verbose = false;
    bool quiet = false;

    std::span<const Fault> faults() const { return std::span(fault_table).first(fault_count); }
    DeviceId device_id(unsigned device) const {
        return DeviceId{std::uint64_t{launch + host} << 40 | std::uint64_t{device} << 32 | ipv4};
    }
    // Nothing for a device of another launch.
    std::optional<unsigned> host_of(DeviceId device) const {
        const auto number =
            static_cast<unsigned>(((static_cast<std::uint64_t>(device) >> 40) - launch) & 0xff'ffff);
        return number < hosts ? std::optional(number) : std::nullopt;
    }
    bool has(Feature feature) const {
        const unsigned missing = missing_features | (generation < rdma_write ? newest_features : 0);
        return !(missing & bits_of({feature}));
    }
    bool has(Quirk quirk) const { return quirks >> static_cast<unsigned>(quirk) & 1; }
    const Profile& profile() const { return profiles()[profile_index]; }
    unsigned part_id() const { return profile().is_generic() ? 0xefa0 + generation : profile().part_id; }
    // Its low half says which card of the host this is, and aws-ofi-nccl reads that.
    std::uint64_t guid(unsigned device) const {
        return static_cast<std::uint64_t>(device_id(device)) >> 32 << 32 |
               profile().path_to(device).back().bus << 8;
    }

    // This process's. Outside a launch it has no devices.
    static const Config& current();
};

inline constexpr unsigned amazon_vendor_id = 0x1d0f;
inline constexpr unsigned uverbs_major = 231;
inline constexpr unsigned first_uverbs_minor = 192;

}  // namespace efasim
