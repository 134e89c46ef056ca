#pragma once

#include <rdma/fi_endpoint.h>

#include "api/connection.hpp"
#include "api/endpoint_setup.hpp"

namespace srd::api {

class ScalableEndpoint;

// What the program posts to: an endpoint, a context of a scalable one, or an alias of either. Each has its
// own default operation flags.
class alignas(cache_line) EndpointHandle final : public DomainObject<EndpointHandle, fid_ep, FI_CLASS_EP> {
public:
    EndpointHandle(Domain& domain, const fi_info& info, void* context);
    EndpointHandle(ScalableEndpoint& parent, std::size_t index, EndpointSetup::Side side, std::uint64_t caps,
                   std::uint64_t default_flags, void* context);
    explicit EndpointHandle(EndpointHandle& original, std::uint64_t flags);
    ~EndpointHandle();

    EndpointSetup& setup() const { return setup_; }
    const progress::WorkerRef& worker() const { return worker_; }
    progress::WorkerLock lock() const { return progress::WorkerLock(worker_); }
    std::uint64_t caps() const { return caps_; }
    std::uint64_t default_flags(EndpointSetup::Side side) const { return default_flags_[side]; }
    Name name() const;
    void set_name(const Address& name);
    // Throws unless it is of the type FI_EP_MSG.
    Connection& connection() const;
    void enable();

    // What the quick way needs of the endpoint, worked out whenever that changes.
    struct Gate {
        rdm::Endpoint* core = nullptr;
        // The FI_MSG and FI_TAGGED that may be posted, and that by default make an entry and are not counted.
        std::uint8_t sends = 0;
        std::uint8_t injects = 0;
        std::uint8_t receives = 0;
        bool accesses = false;  // all buffers are in host memory
        bool trusts_descriptors = false;
        fi_addr_t undirected = 0;  // all ones without FI_DIRECTED_RECV
    };
    const Gate& gate() const { return gate_; }

    void bind(::fid* other, std::uint64_t flags) { setup_.bind(other, flags, sides_); }
    void control(int command, void* argument);
    void* open_ops(std::string_view name);
    DescriptorArrays& descriptor_arrays() { return descriptor_arrays_; }

private:
    EndpointHandle(Domain& domain, const fi_info& given, const InfoPointer& info, void* context);
    void set_tables();
    void update_gate();
    void set_default_flags(std::uint64_t flags);

    std::unique_ptr<Connection> connection_;  // which outlasts the protocol that calls it
    std::unique_ptr<EndpointSetup> owned_;
    Use<EndpointHandle> original_;  // of an alias
    Use<ScalableEndpoint> parent_;  // of a context
    EndpointSetup& setup_;
    progress::WorkerRef worker_ = setup_.worker();  // a copy, which saves a step
    std::array<std::uint64_t, 2> default_flags_;
    Gate gate_;
    std::uint64_t caps_;
    EndpointSetup::Sides sides_ = EndpointSetup::both_sides;
    std::size_t index_ = 0;
    DescriptorArrays descriptor_arrays_{domain().trusts_descriptors()};
};

// An endpoint's tables, each defined in the file of its calls.
extern fi_ops_ep endpoint_ops;
extern fi_ops_cm connection_ops;
extern fi_ops_collective collective_ops;
extern fi_ops_msg message_ops;
extern fi_ops_tagged tagged_ops;
extern fi_ops_rma rma_ops;
extern fi_ops_atomic atomic_ops;

// For what has an endpoint's structure, and takes no transfer.
void refuse_transfers(fid_ep& object);

}  // namespace srd::api
