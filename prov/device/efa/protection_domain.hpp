// A protection domain, with its registrations and address handles. Any thread may use it.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "device/efa/discovery.hpp"
#include "device/efa/verbs.hpp"

namespace srd::efa {

inline constexpr std::uint8_t port_number = 1;

class ProtectionDomain;

class AddressHandle {
public:
    AddressHandle(ProtectionDomain& domain, const Gid& gid);
    ~AddressHandle();

    ibv_ah* get() const { return handle_.get(); }
    // By which the device reports a packet's source.
    std::uint16_t number() const { return number_; }

private:
    ProtectionDomain& domain_;
    Gid gid_;
    Owned<ibv_ah> handle_;
    std::uint16_t number_;
};

class ProtectionDomain final : public Registrar {
public:
    ProtectionDomain(ibv_context& context, const DeviceInfo& info);

    ibv_pd* get() const { return domain_.get(); }

    const char* name() const override { return "pinned, or dma-buf where the kernel has it"; }
    bool pins() const override { return true; }
    SharedRegistration register_memory(MutableBytes memory, Rights rights) override;
    SharedRegistration register_dma_buffer(MutableBytes memory, DmaBuffer buffer, Rights rights) override;

    // All who deal with one GID share its handle, which lasts as long as the last of them. Throws if the
    // device refuses.
    std::shared_ptr<const AddressHandle> address_handle(const Gid& gid);

    // The GID of the handle that the device reports by this number. It takes a lock.
    std::optional<Gid> gid_of(std::uint16_t handle_number) const;

private:
    friend AddressHandle;

    int access_for(Rights rights) const;

    const DeviceInfo& info_;
    Owned<ibv_pd> domain_;
    mutable std::mutex mutex_;  // for both maps
    std::map<Gid, std::weak_ptr<const AddressHandle>> handles_;
    std::unordered_map<std::uint16_t, Gid> gids_;
};

}  // namespace srd::efa
