#include "device/registry.hpp"

#include "base/log.hpp"
#include "device/shm/queue_pair.hpp"

namespace srd {

QueuePairs open_queue_pairs(const QueuePairContext& context, Device& network, const Address& hint,
                            bool local) {
    QueuePairs pairs(network.open_queue_pair(context, hint));
    try {
        if (local) pairs.prefer(std::make_unique<shm::ShmQueuePair>(context, pairs.address()));
    } catch (const Error& error) {
        log::warn("peers on this host will use the network: ", error.what());
    }
    return pairs;
}

}  // namespace srd
