// The devices that the tests of the contract run over.
#pragma once

#include "device/cluster.hpp"
#include "device/shm/queue_pair.hpp"
#include "device/udp/open.hpp"

namespace srd::test {

// Over shared memory an address is only a name, which must not be another process's.
inline Address unique_address() {
    static std::uint16_t made = 0;
    static const Gid gid = [] {
        Gid random{0xfd};
        checked(::getentropy(&random[1], random.size() - 1), "getentropy");
        return random;
    }();
    return {.qpn = ++made, .qkey = 7, .gid = gid};
}

inline std::unique_ptr<QueuePair> open_shm(Node& node) {
    return std::make_unique<shm::ShmQueuePair>(node.context(), unique_address());
}

inline std::unique_ptr<QueuePair> open_udp(Node& node) {
    return udp::open_queue_pair(node.context(), {ipv4_loopback}, ipv4_loopback);
}

inline std::unique_ptr<QueuePair> open_faulty_udp(Node& node) {
    node.settings.faults = {.loss = 0.05, .duplication = 0.05, .reordering = 0.1};
    return open_udp(node);
}

// Shared memory leaves a refusal to the network device.
inline const DeviceRow shm_device{"shm", open_shm, Status::unsupported, Status::unsupported, true,
                                  true,  false};

inline std::vector<DeviceRow> devices() {
    if (on_efa()) return {efa_device};
    return {shm_device, {"udp", open_udp}, {"udp with faults", open_faulty_udp}};
}

// Runs the test once for each device.
#define TWO_NODES_ON_EACH_DEVICE                      \
    Cluster cluster(GENERATE(from_range(devices()))); \
    INFO(cluster.device.name);                        \
    Node &a = cluster.add(), &b = cluster.add()

}  // namespace srd::test
