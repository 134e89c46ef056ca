// A network device, as one domain has opened it.
#pragma once

#include <memory>
#include <optional>

#include "device/queue_pair.hpp"

namespace srd {

// Keeps something of a device's alive. Releasing it needs the domain's lock.
using DeviceResource = std::shared_ptr<const void>;

struct DeviceRegion {
    std::uint32_t key;
    DeviceResource registration;
};

class Device {
public:
    virtual ~Device() = default;

    // It takes as much of `wish` as the device lets it choose.
    virtual std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context,
                                                       const Address& wish) = 0;

    // Makes the address handle that lets a peer in an address vector do RDMA here.
    virtual DeviceResource admit(const Address& /*peer*/) { return {}; }

    // Whether peers may reach the program's regions without the protocol's knowledge.
    virtual bool serves_regions() const { return false; }
    // Nothing if the device can grant neither right.
    virtual std::optional<DeviceRegion> register_region(MutableBytes /*memory*/, bool /*read*/,
                                                        bool /*write*/) {
        return std::nullopt;
    }
};

}  // namespace srd
