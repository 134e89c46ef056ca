#pragma once

#include <rdma/fi_endpoint.h>

#include "api/address_vector.hpp"
#include "api/completion_queue.hpp"
#include "api/counter.hpp"
#include "api/event_queue.hpp"

namespace srd::api {

// The configuration and bindings that an endpoint shares with its aliases, around the protocol that does its
// work.
class alignas(cache_line) EndpointSetup {
public:
    enum Side { transmit, receive };
    enum Counted { sends, receives, reads, writes, remote_reads, remote_writes };

    EndpointSetup(Domain& domain, const fi_info& info);

    rdm::Endpoint& core() { return *core_; }
    const progress::WorkerRef& worker() const { return worker_; }

    void bind(::fid* other, std::uint64_t flags);
    void enable();
    void close();
    void set_name(const Address& name) { open_core(name); }
    void forbid_shared_memory();
    // Of 128 bytes, in each write.
    void order_blocks(bool wanted);
    void require_not_enabled() const;
    void permit_cuda(bool permitted);

    // What may be posted: nothing until the endpoint is enabled.
    std::uint64_t usable_caps() const { return usable_caps_; }
    bool enabled() const { return usable_caps_ != 0; }
    bool uses_shared_memory() const { return core_->queue_pairs().size() > 1; }
    bool has_accelerators() const { return has_accelerators_; }
    bool permits_cuda() const { return permits_cuda_; }
    // fi_mr(3): since 1.22 a descriptor is valid or null, whatever the mode.
    bool trusts_descriptors() const { return trusts_descriptors_; }
    bool is_datagram() const { return max_message_size_ == limits::datagram_size; }
    std::size_t max_message_size() const { return max_message_size_; }
    // FI_COMPLETION unless the queue was bound for selective completion.
    std::uint64_t forced_flags(Side side) const { return forced_flags_[side]; }
    rdm::Counter* counter(Counted what) const { return counter_cores_[what]; }

private:
    void open_core(const Address& name);
    void bind_queue(QueueHandle& queue, std::uint64_t flags);
    void bind_counter(CounterHandle& counter, std::uint64_t flags);
    template <class Visit>
    void for_each_poll_set(Visit visit);

    std::unique_ptr<rdm::Endpoint> core_;
    std::uint64_t usable_caps_ = 0;
    std::size_t max_message_size_;
    std::array<std::uint64_t, 2> forced_flags_{};
    std::array<rdm::Counter*, 6> counter_cores_{};

    Domain& domain_;
    progress::WorkerRef worker_;
    std::uint64_t caps_;
    std::size_t queue_size_;
    JobKey job_key_;
    bool shared_memory_;
    bool low_latency_ = false;
    bool has_accelerators_;
    bool permits_cuda_ = true;
    bool trusts_descriptors_;
    Use<AddressVector> addresses_;
    Use<EventQueue> events_;
    std::array<Use<QueueHandle>, 2> queues_;
    std::array<Use<CounterHandle>, 6> counters_;
};

// What the program holds: an endpoint, or an alias of one, with its own default operation flags.
class alignas(cache_line) EndpointHandle final : public DomainObject<EndpointHandle, fid_ep, FI_CLASS_EP> {
public:
    EndpointHandle(Domain& domain, const fi_info& info, void* context);
    explicit EndpointHandle(EndpointHandle& original, std::uint64_t flags);

    EndpointSetup& setup() const { return setup_; }
    const progress::WorkerRef& worker() const { return worker_; }
    progress::WorkerLock lock() const { return progress::WorkerLock(worker_); }
    std::uint64_t default_flags(EndpointSetup::Side side) const { return default_flags_[side]; }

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

    void bind(::fid* other, std::uint64_t flags) { setup_.bind(other, flags); }
    void control(int command, void* argument);
    void* open_ops(std::string_view name);
    void close();

private:
    void set_tables();
    void update_gate();
    void set_default_flags(std::uint64_t flags);

    std::unique_ptr<EndpointSetup> owned_;
    Use<EndpointHandle> original_;  // of an alias
    EndpointSetup& setup_;
    progress::WorkerRef worker_ = setup_.worker();  // a copy, which saves a step
    std::array<std::uint64_t, 2> default_flags_;
    Gate gate_;
};

// An endpoint's tables, each defined in the file of its calls.
extern fi_ops_ep endpoint_ops;
extern fi_ops_cm connection_ops;
extern fi_ops_collective collective_ops;
extern fi_ops_msg message_ops;
extern fi_ops_tagged tagged_ops;
extern fi_ops_rma rma_ops;
extern fi_ops_atomic atomic_ops;

}  // namespace srd::api
