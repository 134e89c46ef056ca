// A network device, as one domain has opened it.
#pragma once

#include <memory>

#include "device/queue_pair.hpp"

namespace srd {

// Keeps something of a device's alive.
using DeviceResource = std::shared_ptr<const void>;

// Any thread may use it and its registrars, with no lock.
class Device {
public:
    virtual ~Device() = default;

    // It takes as much of `hint` as the device lets it choose.
    virtual std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context,
                                                       const Address& hint) = 0;

    // Whether that includes the number.
    virtual bool takes_names() const { return true; }

    // Makes the address handle that lets a peer in an address vector do RDMA here.
    virtual DeviceResource admit(const Address& /*peer*/) { return {}; }

    // These are null if it needs no registration, and only our key table is used. The first is for the
    // buffers of transfers, and may cache. The second is for the program's regions, as buffers of our own
    // requests.
    virtual Registrar* registrar() { return nullptr; }
    virtual Registrar* local_registrar() { return nullptr; }
    // For the program's regions, as targets. Null unless peers reach them without the protocol's knowledge.
    virtual Registrar* region_registrar() { return nullptr; }
    // Whether it does that to such regions by itself.
    virtual bool serves(Direction /*access*/) const { return false; }

    // Copies accelerator memory that the local registrar has made readable by peers. Null if it cannot.
    virtual CopyEngine* copy_engine() { return nullptr; }
};

}  // namespace srd
