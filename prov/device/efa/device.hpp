// An open EFA device.
//
// The device refuses RDMA from a peer for which the target queue pair's protection domain has no address
// handle, but answering a peer's message takes such a handle. So under the strict AH rule the program's
// regions live in a second protection domain, whose handles come from fi_av_insert alone.
#pragma once

#include "device/efa/loopback_copier.hpp"

namespace srd::efa {

class EfaDevice final : public Device {
public:
    EfaDevice(DeviceInfo info, std::shared_ptr<ibv_context> context, const Settings& settings,
              bool serve_regions);

    std::unique_ptr<QueuePair> open_queue_pair(const QueuePairContext& context, const Address& hint) override;
    bool takes_names() const override { return false; }
    DeviceResource admit(const Address& peer) override;
    Registrar* registrar() override { return cache_ ? cache_.get() : &domain_; }
    Registrar* local_registrar() override {
        return info_.fork_safety == ForkSafety::none ? nullptr : &domain_;
    }
    Registrar* region_registrar() override { return serve_regions_ ? &region_domain() : nullptr; }
    bool serves(Direction access) const override {
        return serve_regions_ && (access == Direction::read || info_.rdma_write);
    }
    CopyEngine* copy_engine() override;

    const DeviceInfo& info() const { return info_; }
    bool has_cache() const { return bool(cache_); }
    ibv_context& context() const { return *context_; }
    ProtectionDomain& domain() { return domain_; }
    // Null unless the rule is strict and regions are served.
    ProtectionDomain* strict_domain() { return strict_domain_ ? &*strict_domain_ : nullptr; }

private:
    ProtectionDomain& region_domain() { return strict_domain_ ? *strict_domain_ : domain_; }

    DeviceInfo info_;
    std::shared_ptr<ibv_context> context_;
    ProtectionDomain domain_;
    std::optional<ProtectionDomain> strict_domain_;
    std::unique_ptr<Registrar> cache_;
    bool serve_regions_;
    std::mutex copier_mutex_;
    std::optional<LoopbackCopier> copier_;  // from when it is first needed
};

}  // namespace srd::efa
