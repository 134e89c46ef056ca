// Has the device copy between host and accelerator memory, by RDMA reads from itself. The caller waits, as it
// would for the accelerator's driver.
#pragma once

#include "device/efa/protection_domain.hpp"
#include "memory/copy_engine.hpp"

namespace srd::efa {

// Its slices are registered in that domain, and peers may read them.
class LoopbackCopier final : public CopyEngine {
public:
    // Throws if the device refuses.
    LoopbackCopier(ibv_context& context, ProtectionDomain& domain, const DeviceInfo& info);

    bool read(const Slice& from, MutableBytes into) override;
    bool write(const Slice& to, Bytes from) override;
    bool calls_driver() const override { return false; }

private:
    // A first byte, and what the device knows it by.
    struct Pinned {
        const std::byte* start;
        const Registration& registration;
    };

    void pin(MutableBytes host) override;
    const Registration* find_pinned(Bytes host) const;
    bool copy(Pinned to, Pinned from, std::size_t size);
    bool await_completion();
    bool give_up(int error);

    ProtectionDomain& domain_;
    std::size_t longest_read_;
    std::uint32_t qkey_;
    std::mutex mutex_;                        // held across a copy
    Mapping scratch_;                         // for host memory that is not pinned
    std::vector<SharedRegistration> pinned_;  // first the scratch buffer, then bounce buffers
    std::shared_ptr<const AddressHandle> self_;
    Owned<ibv_cq_ex> completions_;
    Owned<ibv_qp> queue_pair_;  // null once the device has failed
};

}  // namespace srd::efa
