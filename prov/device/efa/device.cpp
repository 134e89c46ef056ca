#include "device/efa/device.hpp"

#include "base/log.hpp"
#include "device/efa/queue_pair.hpp"
#include "memory/registration_cache.hpp"

namespace srd::efa {

EfaDevice::EfaDevice(DeviceInfo info, std::shared_ptr<ibv_context> context, const Settings& settings,
                     bool serve_regions)
    : info_(std::move(info)),
      context_(std::move(context)),
      domain_(*context_, info_),
      serve_regions_(serve_regions && info_.rdma_read) {
    // A child would lack the pages that a cache kept, long after their transfers.
    if (info_.fork_safety == ForkSafety::kernel)
        cache_ = with_cache(domain_, {settings.cache_count, settings.cache_bytes});
    if (settings.strict_ah && serve_regions_) strict_domain_.emplace(*context_, info_);
}

std::unique_ptr<QueuePair> EfaDevice::open_queue_pair(const QueuePairContext& context, const Address& hint) {
    if (hint.transport != Transport::efa || hint.gid != info_.address.gid || hint.qpn != 0)
        refuse(FI_EADDRNOTAVAIL,
               "an EFA device chooses its own addresses; use FI_SRD_DEVICE=udp for a named service");
    if (hint.qkey == Address::any_qkey) return std::make_unique<EfaQueuePair>(context, *this);
    return std::make_unique<EfaQueuePair>(context, *this, hint.qkey);
}

DeviceResource EfaDevice::admit(const Address& peer) {
    return peer.transport == Transport::efa ? region_domain().address_handle(peer.gid) : nullptr;
}

CopyEngine* EfaDevice::copy_engine() try {
    if (!info_.rdma_read || !local_registrar()) return nullptr;
    const std::lock_guard lock(copier_mutex_);
    return copier_ ? &*copier_ : &copier_.emplace(*context_, domain_, info_);
} catch (const Error& error) {
    log::warn("the device will not copy accelerator memory, since ", error.what());
    return nullptr;
}

}  // namespace srd::efa
