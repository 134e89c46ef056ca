#include "device/efa/device.hpp"

#include "device/efa/queue_pair.hpp"

namespace srd::efa {

EfaDevice::EfaDevice(DeviceInfo info, Owned<ibv_context> context, bool strict, bool serve_regions)
    : info_(std::move(info)),
      context_(std::move(context)),
      domain_(*context_, info_),
      serve_regions_(serve_regions && info_.rdma_read) {
    if (strict && serve_regions_) strict_domain_.emplace(*context_, info_);
}

std::unique_ptr<QueuePair> EfaDevice::open_queue_pair(const QueuePairContext& context, const Address& wish) {
    if (wish.transport != Transport::efa || wish.gid != info_.address.gid || wish.qpn != 0)
        refuse(FI_EADDRNOTAVAIL,
               "an EFA device chooses its own addresses; use FI_SRD_DEVICE=udp for a named service");
    return std::make_unique<EfaQueuePair>(context, *this);
}

DeviceResource EfaDevice::admit(const Address& peer) {
    return peer.transport == Transport::efa ? region_domain().address_handle(peer.gid) : nullptr;
}

}  // namespace srd::efa
