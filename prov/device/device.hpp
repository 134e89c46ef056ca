// A network device, as one domain has opened it.
#pragma once

#include <memory>

#include "device/queue_pair.hpp"

namespace srd {

// Keeps something of a device's alive. Releasing it needs the domain's lock.
using DeviceResource = std::shared_ptr<const void>;

class Device {
public:
    virtual ~Device() = default;

    // It takes as much of `wish` as the device lets it choose.
    virtual std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context,
                                                       const Address& wish) = 0;

    // Makes the address handle that lets a peer in an address vector do RDMA here.
    virtual DeviceResource admit(const Address& /*peer*/) { return {}; }

    // How it registers the buffers of transfers. Null if it needs no registration, and only our key table is
    // used.
    virtual Registrar* registrar() { return nullptr; }
    // Has transfers go through `cache`, which wraps registrar().
    virtual void use_cache(std::unique_ptr<Registrar> /*cache*/) {}
    // How it registers the program's regions. Null unless peers reach them without the protocol's knowledge.
    virtual Registrar* region_registrar() { return nullptr; }
};

}  // namespace srd
