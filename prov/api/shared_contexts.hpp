#pragma once

#include <rdma/fi_endpoint.h>

#include "api/descriptor_arrays.hpp"
#include "api/domain.hpp"
#include "rdm/shared_receives.hpp"

namespace srd::api {

// Operations are posted to its endpoints, whose requests take memory only while they wait. So nothing is left
// to share, and the endpoints keep their own workers.
class SharedTransmitContext final : public DomainObject<SharedTransmitContext, fid_stx, FI_CLASS_STX_CTX> {
public:
    SharedTransmitContext(Domain& domain, const fi_tx_attr& attributes, void* context);
};

class SharedReceiveContext final : public DomainObject<SharedReceiveContext, fid_ep, FI_CLASS_SRX_CTX> {
public:
    SharedReceiveContext(Domain& domain, const fi_rx_attr& attributes, void* context);

    const progress::WorkerRef& worker() const { return worker_; }
    rdm::SharedReceives& core() { return core_; }
    std::uint64_t default_flags() const { return default_flags_; }
    DescriptorArrays& descriptor_arrays() { return descriptor_arrays_; }
    void revoke(const MemoryOwner& region);

    void control(int command, void* argument);
    void close() { domain().remove(*this); }

private:
    progress::WorkerRef worker_;
    rdm::SharedReceives core_;
    std::uint64_t default_flags_;
    DescriptorArrays descriptor_arrays_{domain().trusts_descriptors()};
};

// Defined with the other calls of fi_msg(3) and fi_tagged(3).
extern fi_ops_msg shared_message_ops;
extern fi_ops_tagged shared_tagged_ops;

}  // namespace srd::api
