// The configuration and bindings around the protocol that does an endpoint's work. An endpoint shares one
// with its aliases, and a scalable endpoint's transmit context with the receive context of the same index.
#pragma once

#include "api/address_vector.hpp"
#include "api/completion_queue.hpp"
#include "api/counter.hpp"
#include "api/event_queue.hpp"
#include "api/shared_contexts.hpp"

namespace srd::api {

// Where an endpoint is to be.
struct Site {
    // As the program has named it.
    static Site named(const Domain& domain, const Address& name);
    static Site of(const Domain& domain, const fi_info& info);

    Address name;
    bool open_to_strangers = false;
};

class alignas(cache_line) EndpointSetup {
public:
    enum Side { transmit, receive };
    enum Counted { sends, receives, reads, writes, remote_reads, remote_writes };
    // FI_TRANSMIT, FI_RECV or both.
    using Sides = std::uint64_t;
    static constexpr Sides both_sides = FI_TRANSMIT | FI_RECV;
    static constexpr Sides flag_of(Side side) { return side == transmit ? FI_TRANSMIT : FI_RECV; }
    static constexpr std::uint64_t directions_of(Sides sides) {
        return (sides & FI_TRANSMIT ? FI_SEND | FI_READ | FI_WRITE : 0) |
               (sides & FI_RECV ? FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE : 0);
    }

    // `info` has been validated. A connected endpoint has an overseer, in place of an address vector.
    EndpointSetup(Domain& domain, const fi_info& info, const JobKey& job_key, const Site& site,
                  rdm::Overseer* overseer = nullptr);
    ~EndpointSetup();

    Domain& domain() const { return domain_; }
    rdm::Endpoint& core() { return *core_; }
    const progress::WorkerRef& worker() const { return worker_; }

    void bind(::fid* other, std::uint64_t flags, Sides sides);
    // With no side it only answers peers, and holds their messages.
    void enable(Sides sides, std::uint64_t caps);
    // Discards that side's operations, and lets go of its queue and counters.
    void disable(Side side);
    bool started() const { return started_; }
    void require_not_started() const;

    void move_to(const Site& site);
    // The same in two steps, of which only the first can fail.
    std::unique_ptr<rdm::Endpoint> open_core(const Site& site);
    void take_core(std::unique_ptr<rdm::Endpoint> core) { core_ = std::move(core); }
    void permit_shared_memory(bool permitted);
    // Of 128 bytes, in each write.
    void order_blocks(bool wanted);
    void permit_cuda(bool permitted);
    // The program's promises, by their options from max_msg_size on. They change nothing.
    std::array<std::optional<std::size_t>, 8> size_limits;

    std::uint64_t caps() const { return caps_; }
    // What may be posted: nothing until that side is enabled.
    std::uint64_t usable_caps(Side side) const { return usable_caps_[side]; }
    // FI_MSG and FI_TAGGED, if their receives can name a source.
    std::uint64_t directed_kinds() const { return directed_kinds_; }
    bool uses_shared_memory() const { return shared_memory_ && core_->queue_pairs().size() > 1; }
    bool has_accelerators() const { return has_accelerators_; }
    bool permits_cuda() const { return permits_cuda_; }
    // fi_mr(3): since 1.22 a descriptor is valid or null, whatever the mode.
    bool trusts_descriptors() const { return trusts_descriptors_; }
    bool is_datagram() const { return max_message_size_ == limits::datagram_size; }
    bool is_connected() const { return overseer_; }
    bool has_named_addresses() const { return bool(mirror_); }
    std::size_t max_message_size() const { return max_message_size_; }
    // FI_COMPLETION unless the queue was bound for selective completion.
    std::uint64_t forced_flags(Side side) const { return forced_flags_[side]; }
    rdm::Counter* counter(Counted what) const { return counter_cores_[what]; }
    // Its own, or else the domain's.
    EventQueue* event_queue() const { return events_ ? events_.get() : domain_.event_queue(); }
    // Of a connected endpoint, under the worker's lock.
    rdm::AddressTable& own_addresses() { return own_addresses_; }

private:
    void bind_addresses(AddressVector& addresses);
    void bind_queue(QueueHandle& queue, std::uint64_t flags, Sides sides);
    void bind_counter(CounterHandle& counter, std::uint64_t flags, Sides sides);
    void require_bindings(Sides sides, std::uint64_t caps) const;
    void for_each_poll_set(Sides sides, auto visit);
    rdm::Bindings bindings(Sides sides);
    void start(Sides sides);

    std::unique_ptr<rdm::Endpoint> core_;
    std::array<std::uint64_t, 2> usable_caps_{};
    std::uint64_t directed_kinds_ = 0;
    std::size_t max_message_size_;
    std::array<std::uint64_t, 2> forced_flags_{};
    std::array<rdm::Counter*, 6> counter_cores_{};
    rdm::Overseer* overseer_;

    Domain& domain_;
    progress::WorkerRef worker_;
    std::uint64_t caps_;
    std::size_t queue_size_;
    rdm::RequestOrder order_;
    rdm::WriteOrder write_order_ = rdm::WriteOrder::small_writes;
    JobKey job_key_;
    bool shared_memory_;
    std::uint32_t traffic_class_;
    bool has_accelerators_;
    bool permits_cuda_ = true;
    bool trusts_descriptors_;
    bool needs_shared_receives_;
    std::atomic<bool> started_ = false;

    std::mutex mutex_;  // for two contexts, which different threads may set up
    Sides enabled_ = 0;
    Sides ever_enabled_ = 0;
    Use<AddressVector> addresses_;
    std::optional<rdm::AddressMirror> mirror_;
    rdm::AddressTable own_addresses_;
    Use<EventQueue> events_;
    Use<SharedTransmitContext> shared_transmits_;
    Use<SharedReceiveContext> shared_receives_;
    std::array<Use<QueueHandle>, 2> queues_;
    std::array<Use<CounterHandle>, 6> counters_;
};

}  // namespace srd::api
