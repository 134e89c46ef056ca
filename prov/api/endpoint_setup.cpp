#include "api/endpoint_setup.hpp"

#include "api/gpu_direct.hpp"
#include "api/nccl_protocol.hpp"

namespace srd::api {
namespace {

constexpr std::array<std::uint64_t, 6> counted_flags{FI_SEND,  FI_RECV,        FI_READ,
                                                     FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE};

std::uint64_t kinds_that_are_directed(std::uint64_t caps) {
    if ((caps & compat::tagged_directed_recv) && !(caps & FI_DIRECTED_RECV)) return FI_TAGGED;
    return caps & (FI_DIRECTED_RECV | compat::exact_directed_recv) ? FI_MSG | FI_TAGGED : 0;
}

}  // namespace

// Whoever is given only a host and a port cannot know the qkey.
Site Site::named(const Domain& domain, const Address& name) {
    return {name, (name.qpn != 0 && name.qkey == Address::any_qkey) || !domain.address_format().is_native()};
}

Site Site::of(const Domain& domain, const fi_info& info) {
    const std::optional<Name> source = domain.address_format().decode_given(info.src_addr, info.src_addrlen);
    return named(domain, source ? source->first : domain.placement().address);
}

EndpointSetup::EndpointSetup(Domain& domain, const fi_info& info, const JobKey& job_key, const Site& site,
                             rdm::Overseer* overseer)
    : directed_kinds_(kinds_that_are_directed(info.caps)),
      max_message_size_(info.ep_attr->max_msg_size),
      overseer_(overseer),
      domain_(domain),
      caps_(info.caps),
      queue_size_(info.tx_attr->size),
      order_{(info.tx_attr->msg_order & limits::orders_among_accesses) != 0,
             (info.tx_attr->msg_order & limits::orders_after_sends) != 0},
      job_key_(job_key),
      shared_memory_(domain.settings().shm),
      traffic_class_(info.tx_attr->tclass != FI_TC_UNSPEC ? info.tx_attr->tclass : domain.traffic_class()),
      has_accelerators_(domain.mr_mode() & FI_MR_HMEM),
      trusts_descriptors_(domain.trusts_descriptors()),
      needs_shared_receives_(info.ep_attr->rx_ctx_cnt == FI_SHARED_CONTEXT) {
    if ((caps_ & FI_HMEM) && !has_accelerators_)
        refuse(FI_EINVAL, "FI_HMEM needs a domain that was opened with FI_MR_HMEM");
    core_ = open_core(site);
}

EndpointSetup::~EndpointSetup() {
    if (!started_) {
        // If starting failed, the address table may know of it.
        const auto lock = domain_.workers().exclude_changes();
        core_.reset();
        return;
    }
    {
        const progress::WorkerLock worker(worker_);
        for_each_poll_set(enabled_, [this](progress::PollSet& set) { set.remove(*core_); });
    }
    domain_.workers().close(core_);
}

// Before it starts.

void EndpointSetup::require_not_started() const {
    if (started_) refuse(FI_EOPBADSTATE, "the endpoint is enabled already");
}

std::unique_ptr<rdm::Endpoint> EndpointSetup::open_core(const Site& site) {
    require_not_started();
    const auto open = [&](QueuePairContext context) {
        context.low_latency = traffic_class_ == FI_TC_LOW_LATENCY;
        context.dscp = fi_tc_dscp_get(traffic_class_);
        return open_queue_pairs(context, domain_.device(), site.name, domain_.settings().shm);
    };
    auto core = std::make_unique<rdm::Endpoint>(
        domain_.settings(), domain_.regions(), domain_.workers().alarm(),
        rdm::Endpoint::Options{open, site.open_to_strangers, is_datagram(), job_key_, queue_size_,
                               !(domain_.mr_mode() & FI_MR_PROV_KEY), order_, overseer_});
    if (core_) core->set_min_multi_receive(core_->min_multi_receive());
    return core;
}

void EndpointSetup::move_to(const Site& site) {
    require_not_started();
    if (!core_->address().same_endpoint(site.name)) take_core(open_core(site));
}

void EndpointSetup::permit_shared_memory(bool permitted) {
    if (permitted && started_) return;
    require_not_started();
    shared_memory_ = permitted && permits_cuda_ && write_order_ != rdm::WriteOrder::aligned_blocks;
}

void EndpointSetup::order_blocks(bool wanted) {
    if (wanted &&
        !(core_->queue_pairs().network().orders_blocks() && domain_.device().serves(Direction::write)))
        refuse(FI_EOPNOTSUPP,
               "only an EFA device that orders blocks of 128 bytes, and does the writes itself, can");
    if (wanted && order_.among_accesses)
        refuse(FI_EOPNOTSUPP,
               "a device's own writes keep no order among themselves, which msg_order asks for");
    if (wanted) require_not_started();
    if (wanted) shared_memory_ = false;
    write_order_ = wanted ? rdm::WriteOrder::aligned_blocks : rdm::WriteOrder::small_writes;
    core_->set_write_order(write_order_);
}

// A program's own copies are no calls of ours.
void EndpointSetup::permit_cuda(bool permitted) {
    if (!domain_.accelerators().overridden() && permitted != permits_cuda_) {
        if (!permitted) require_gpu_direct(domain_);
        require_not_started();
        if (!permitted) {
            shared_memory_ = false;  // where GPU memory moves by CUDA alone
            domain_.device().copy_engine()->forgo_fallback();
        }
        permits_cuda_ = permitted;
    }
    if (!permitted) keep_nccl_to_simple_protocol();
}

// Binding.

void EndpointSetup::bind(::fid* other, std::uint64_t flags, Sides sides) {
    const std::lock_guard lock(mutex_);
    if (enabled_ & sides) refuse(FI_EOPBADSTATE, "the endpoint is enabled already");
    switch (other->fclass) {
    case FI_CLASS_CQ:
        return bind_queue(QueueHandle::within(domain_, other, "a completion queue"), flags, sides);
    case FI_CLASS_CNTR: return bind_counter(CounterHandle::within(domain_, other, "a counter"), flags, sides);
    case FI_CLASS_EQ: events_ = Use(EventQueue::checked_from(other, "an event queue")); return;
    case FI_CLASS_STX_CTX:
        if (shared_transmits_ || sides != both_sides)
            refuse(FI_EINVAL, "the endpoint has a transmit context already");
        shared_transmits_ = Use(SharedTransmitContext::within(domain_, other, "a shared transmit context"));
        return;
    case FI_CLASS_SRX_CTX:
        if (shared_receives_ || sides != both_sides || directed_kinds_)
            refuse(FI_EINVAL, "the endpoint has a receive context already, or FI_DIRECTED_RECV");
        shared_receives_ = Use(SharedReceiveContext::within(domain_, other, "a shared receive context"));
        return;
    default: bind_addresses(AddressVector::within(domain_, other, "an address vector, a queue or a counter"));
    }
}

void EndpointSetup::bind_addresses(AddressVector& addresses) {
    if (overseer_) refuse(FI_EINVAL, "a connected endpoint takes no address vector");
    if (addresses_) refuse(FI_EINVAL, "the endpoint has an address vector already");
    if (addresses.log()) mirror_.emplace(*addresses.log(), domain_.device());
    addresses_ = Use(addresses);
}

void EndpointSetup::bind_queue(QueueHandle& queue, std::uint64_t flags, Sides sides) {
    allow_only(flags, both_sides | FI_SELECTIVE_COMPLETION);
    sides &= flags;
    if (!sides)
        refuse(FI_EBADFLAGS,
               "a completion queue needs FI_TRANSMIT, FI_RECV or both, as the endpoint has them");
    if (((sides & FI_TRANSMIT) && queues_[transmit]) || ((sides & FI_RECV) && queues_[receive]))
        refuse(FI_EINVAL, "the endpoint has a completion queue for that direction already");
    for (const Side side : {transmit, receive}) {
        if (!(sides & flag_of(side))) continue;
        queues_[side] = Use(queue);
        forced_flags_[side] = flags & FI_SELECTIVE_COMPLETION ? 0 : FI_COMPLETION;
    }
}

void EndpointSetup::bind_counter(CounterHandle& counter, std::uint64_t flags, Sides sides) {
    allow_only(flags, directions_of(both_sides));
    flags &= directions_of(sides);
    if (flags & (FI_REMOTE_READ | FI_REMOTE_WRITE)) domain_.require_countable_rma(FI_EINVAL);
    for (std::size_t what = 0; what < counters_.size(); ++what) {
        if ((flags & counted_flags[what]) && counters_[what])
            refuse(FI_EINVAL, "the endpoint has a counter for that already");
    }
    for (std::size_t what = 0; what < counters_.size(); ++what) {
        if (!(flags & counted_flags[what])) continue;
        counters_[what] = Use(counter);
        counter_cores_[what] = counter.core().get();
    }
}

// Enabling.

void EndpointSetup::for_each_poll_set(Sides sides, auto visit) {
    for (const Side side : {transmit, receive}) {
        if ((sides & flag_of(side)) && queues_[side]) visit(queues_[side]->poll_set());
    }
    for (std::size_t what = 0; what < counters_.size(); ++what) {
        if ((directions_of(sides) & counted_flags[what]) && counters_[what])
            visit(counters_[what]->poll_set());
    }
}

void EndpointSetup::require_bindings(Sides sides, std::uint64_t caps) const {
    if (!addresses_ && !overseer_) refuse(FI_ENOAV, "bind an address vector before enabling the endpoint");
    if (needs_shared_receives_ && !shared_receives_)
        refuse(FI_EOPBADSTATE, "bind a shared receive context before enabling the endpoint");
    caps &= directions_of(sides);
    const bool transmits_unheard = (caps & (FI_SEND | FI_READ | FI_WRITE)) && !queues_[transmit] &&
                                   !counters_[sends] && !counters_[reads] && !counters_[writes];
    const bool receives_unheard = (caps & FI_RECV) && !queues_[receive] && !counters_[receives];
    if (transmits_unheard || receives_unheard)
        refuse(FI_ENOCQ, "bind a completion queue for each direction before enabling the endpoint");
}

rdm::Bindings EndpointSetup::bindings(Sides sides) {
    const auto queue_of = [&](Side side) {
        return (sides & flag_of(side)) && queues_[side] ? &queues_[side]->core() : nullptr;
    };
    const bool to_come = !((ever_enabled_ | sides) & FI_RECV) && !overseer_;
    return {.addresses = mirror_      ? &mirror_->table()
                         : addresses_ ? &addresses_->table()
                                      : &own_addresses_,
            .transmit_queue = queue_of(transmit),
            .receive_queue = queue_of(receive),
            .remote_reads = sides & FI_RECV ? counter(remote_reads) : nullptr,
            .remote_writes = sides & FI_RECV ? counter(remote_writes) : nullptr,
            .report_source = (caps_ & FI_SOURCE) != 0,
            .unknown_source_is_error = (caps_ & FI_SOURCE_ERR) != 0,
            .queue_to_come = to_come,
            .counters_to_come = to_come && (caps_ & FI_RMA_EVENT)};
}

void EndpointSetup::start(Sides sides) {
    if (!shared_memory_) core_->queue_pairs().keep_only_network();
    if (!permits_cuda_) core_->forbid_accelerator_drivers();
    if (mirror_) core_->follow(*mirror_);
    core_->set_write_order(write_order_);
    core_->stats().shared_contexts = bool(shared_transmits_) + bool(shared_receives_);
    if (shared_receives_) domain_.workers().join(shared_receives_->worker(), worker_);
    if (shared_receives_)
        core_->share_receives(shared_receives_->core(), forced_flags_[receive], counter(receives));
    domain_.workers().start(worker_, *core_, bindings(sides));
    started_ = true;
}

void EndpointSetup::enable(Sides sides, std::uint64_t caps) {
    const std::lock_guard lock(mutex_);
    if (started_ && (enabled_ & sides) == sides) return;
    require_bindings(sides, caps);
    for_each_poll_set(sides, [this](progress::PollSet& set) {
        domain_.workers().join(set.worker(), worker_);
        const auto worker = set.lock();
        set.reserve();
    });
    const bool was_started = started_;
    if (!was_started) start(sides);
    const progress::WorkerLock worker(worker_);
    if (was_started) core_->rebind(bindings(enabled_ | sides));
    enabled_ |= sides;
    ever_enabled_ |= sides;
    if (sides & FI_TRANSMIT) usable_caps_[transmit] = caps;
    if (sides & FI_RECV) usable_caps_[receive] = shared_receives_ ? caps & ~FI_RECV : caps;
    for_each_poll_set(sides, [this](progress::PollSet& set) { set.add(*core_); });
}

void EndpointSetup::disable(Side side) {
    const std::lock_guard lock(mutex_);
    const std::uint64_t directions = directions_of(flag_of(side));
    if (enabled_ & flag_of(side)) {
        {
            const progress::WorkerLock worker(worker_);
            enabled_ &= ~flag_of(side);
            usable_caps_[side] = 0;
            for_each_poll_set(flag_of(side), [this](progress::PollSet& set) { set.remove(*core_); });
            for_each_poll_set(enabled_, [this](progress::PollSet& set) { set.add(*core_); });
            core_->rebind(bindings(enabled_));
        }
        domain_.workers().abandon(worker_, *core_, directions & ~(FI_REMOTE_READ | FI_REMOTE_WRITE));
    }
    queues_[side] = {};
    for (std::size_t what = 0; what < counters_.size(); ++what) {
        if (!(directions & counted_flags[what])) continue;
        counters_[what] = {};
        counter_cores_[what] = nullptr;
    }
}

}  // namespace srd::api
