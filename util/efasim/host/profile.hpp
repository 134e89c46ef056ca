// The instance types that a host can be. docs/efasim.md says where each fact comes from.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace efasim {

enum Generation : unsigned { no_rdma, rdma_read, rdma_write };

// What a device or its kernel may lack, in the order of their names in options.cpp.
enum class Feature {
    cq_events,
    source_gid,
    rnr_retry,
    dma_buf,
    peer_memory,
    copy_on_fork,
    ordered_blocks,
    unsolicited_write,
    counters
};

constexpr unsigned bits_of(std::initializer_list<Feature> features) {
    unsigned bits = 0;
    for (const Feature feature : features) bits |= 1U << static_cast<unsigned>(feature);
    return bits;
}

// Only a device with RDMA write may have these.
inline constexpr unsigned newest_features =
    bits_of({Feature::ordered_blocks, Feature::unsolicited_write, Feature::counters});

struct PciAddress {
    unsigned bus, slot = 0, function = 0;
};

// The port's speed as the driver reports it, in InfiniBand's terms.
struct PortRate {
    std::uint8_t width, speed;
    const char* text;
};

struct PciLayout {
    // Each has an equal share of the devices, and the first half of them belong to NUMA node 0.
    std::span<const std::uint8_t> root_buses;
    // Of the devices if they are on those buses, or else the first port of the switch beneath each.
    unsigned slot = 0, function = 0;
    bool switched = false;
    const char* link_speed = "Unknown";
    unsigned link_width = 255;
};

struct Profile {
    std::string_view name;
    Generation generation;
    unsigned part_id;
    unsigned devices;
    unsigned missing_features;
    PortRate rate;
    PciLayout pci;

    bool is_generic() const { return pci.root_buses.empty(); }
    // The bridges above a device, and then the device.
    std::vector<PciAddress> path_to(unsigned device) const;
    std::string name_of(unsigned device) const;
};

// The generic one is first.
std::span<const Profile> profiles();

}  // namespace efasim
