// The host's EFA devices. This is all that is seen of them from outside, so it needs no verbs header.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/placement.hpp"

namespace srd::efa {

// Before Linux 5.13, a write after a fork moves a pinned page away from the device.
enum class ForkSafety {
    kernel,
    withheld_pages,  // rdma-core keeps pinned pages from children, as the program has asked
    none,            // so we pin none of the program's pages, and do no RDMA
};

struct DeviceInfo {
    std::string name;
    Address address;  // with no QP number or qkey
    NicDetails nic;
    std::uint32_t part_id = 0;

    ForkSafety fork_safety = ForkSafety::kernel;
    std::size_t packet_size = 0;

    bool rdma_read = false;
    bool rdma_write = false;
    bool unsolicited_writes = false;  // a write with data need take no receive
    bool limits_rnr_retries = false;
    bool reports_source_gid = false;
    std::size_t rdma_size = 0;
    std::uint32_t inline_size = 0;
    std::uint32_t scatter_entries = 0;  // of a send
    std::uint32_t send_queue_size = 0;
    std::uint32_t receive_queue_size = 0;
    std::uint32_t completion_queue_size = 0;
    int max_queue_pairs = 0;
    int max_address_handles = 0;
    int max_regions = 0;
};

// Those whose port is active. If there is none it throws FI_ENODEV, saying why.
const std::vector<DeviceInfo>& list_devices();

// Each of those that fits. Throws if none does.
std::vector<Placement> list_placements(const Settings& settings, const PlacementHints& hints);

// With `serve_regions`, peers may reach the program's regions by RDMA.
std::unique_ptr<Device> open_device(const DeviceInfo& info, const Settings& settings, bool serve_regions);

}  // namespace srd::efa
