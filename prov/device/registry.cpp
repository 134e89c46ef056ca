#include "device/registry.hpp"

#include "base/log.hpp"
#include "base/parse.hpp"
#include "device/efa/discovery.hpp"
#include "device/shm/queue_pair.hpp"
#include "device/udp/open.hpp"

namespace srd {
namespace {

struct NetworkDriver {
    const char* name;
    DeviceChoice choice;
    std::vector<Placement> (*list_placements)(const Settings& settings, const PlacementHints& hints);
};

// Best first. The last works on any host.
constexpr NetworkDriver drivers[] = {
    {"EFA", DeviceChoice::efa, efa::list_placements},
    {"UDP", DeviceChoice::udp, udp::list_placements},
};

}  // namespace

std::vector<Placement> list_placements(const Settings& settings, const PlacementHints& hints) {
    // With no descriptors to look with, devices and routes would seem to be absent, and that is remembered.
    std::ignore = std::array<EventDescriptor, 3>();

    const NetworkDriver* driver = drivers;
    for (; driver + 1 != std::end(drivers); ++driver) {
        const bool chosen = settings.device == driver->choice;
        try {
            if (chosen || settings.device == DeviceChoice::automatic)
                return driver->list_placements(settings, hints);
        } catch (const Error& error) {
            if (chosen && error.code() == FI_ENODEV)
                refuse_setting("DEVICE", parse::lowercase(driver->name),
                               concat(error.what(), "; it accepts auto or udp here"));
            if (chosen || error.is_shortage() || error.code() == FI_EINVAL) throw;
            log::info("using ", driver[1].name, ", since ", error.what());
        }
    }
    return driver->list_placements(settings, hints);
}

QueuePairs open_queue_pairs(const QueuePairContext& context, Device& network, const Address& hint,
                            bool local) {
    QueuePairs pairs(network.open_queue_pair(context, hint));
    try {
        if (local) pairs.prefer(std::make_unique<shm::ShmQueuePair>(context, pairs.network().name()));
    } catch (const Error& error) {
        if (error.is_shortage()) throw;
        log::warn("peers on this host will use the network: ", error.what());
    }
    return pairs;
}

}  // namespace srd
