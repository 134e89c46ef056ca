#include "api/endpoint.hpp"

#include <rdma/fi_ext_srd.h>

#include "api/auth_key.hpp"
#include "api/compat.hpp"
#include "api/gpu_direct.hpp"
#include "api/hints.hpp"
#include "api/nccl_protocol.hpp"
#include "api/stats_calls.hpp"
#include "device/registry.hpp"

namespace srd::api {
namespace {

constexpr std::array<std::uint64_t, 6> counted_flags{FI_SEND,  FI_RECV,        FI_READ,
                                                     FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE};

EndpointSetup::Side side_of(std::uint64_t flags) {
    if (!(flags & FI_TRANSMIT) == !(flags & FI_RECV))
        refuse(FI_EINVAL, "the flags must have either FI_TRANSMIT or FI_RECV");
    return flags & FI_TRANSMIT ? EndpointSetup::transmit : EndpointSetup::receive;
}

// The program may have edited the fi_info, so it goes through the same checks as hints.
InfoPointer validated(const fi_info& info, std::uint32_t api_version) {
    try {
        return answer_hints(required(info.ep_attr, "ep_attr").type == FI_EP_DGRAM ? FI_EP_DGRAM : FI_EP_RDM,
                            &info, api_version);
    } catch (const Error& error) {
        refuse(FI_EINVAL, "the fi_info does not describe an endpoint of srd: ", error.what());
    }
}

}  // namespace

EndpointSetup::EndpointSetup(Domain& domain, const fi_info& info)
    : domain_(domain),
      shared_memory_(domain.settings().shm),
      has_accelerators_(domain.mr_mode() & FI_MR_HMEM),
      trusts_descriptors_(domain.trusts_descriptors()) {
    const InfoPointer answer = validated(info, domain.api_version());
    caps_ = answer->caps;
    if (caps_ & (compat::tagged_directed_recv | compat::exact_directed_recv)) caps_ |= FI_DIRECTED_RECV;
    if ((caps_ & FI_HMEM) && !has_accelerators_)
        refuse(FI_EINVAL, "FI_HMEM needs a domain that was opened with FI_MR_HMEM");
    max_message_size_ = answer->ep_attr->max_msg_size;
    queue_size_ = answer->tx_attr->size;
    low_latency_ = answer->tx_attr->tclass == FI_TC_LOW_LATENCY;
    job_key_ = job_key_of(*info.ep_attr, domain.api_version(), domain.job_key());

    open_core(domain.address_format()
                  .decode_given(info.src_addr, info.src_addrlen)
                  .value_or(domain.placement().address));
}

void EndpointSetup::open_core(const Address& name) {
    require_not_enabled();
    if (core_ && core_->address().same_endpoint(name)) return;
    const auto open = [&](QueuePairContext context) {
        context.low_latency = low_latency_;
        return open_queue_pairs(context, domain_.device(), name, shared_memory_);
    };
    // Whoever is given only a host and a port cannot know the qkey.
    const bool named =
        (name.qpn != 0 && name.qkey == Address::any_qkey) || !domain_.address_format().is_native();
    // A lossy link has no handshake in which to prove a key.
    core_ = std::make_unique<rdm::Endpoint>(
        domain_.settings(), domain_.regions(), domain_.workers().alarm(),
        rdm::Endpoint::Options{open, named, is_datagram() && !job_key_, job_key_, queue_size_,
                               !(domain_.mr_mode() & FI_MR_PROV_KEY)});
}

void EndpointSetup::forbid_shared_memory() {
    require_not_enabled();
    shared_memory_ = false;
    core_->queue_pairs().keep_only_network();
}

void EndpointSetup::order_blocks(bool wanted) {
    if (wanted &&
        !(core_->queue_pairs().network().orders_blocks() && domain_.device().serves(Direction::write)))
        refuse(FI_EOPNOTSUPP,
               "only an EFA device that orders blocks of 128 bytes, and does the writes itself, can");
    if (wanted) forbid_shared_memory();
    core_->set_write_order(wanted ? rdm::WriteOrder::aligned_blocks : rdm::WriteOrder::small_writes);
}

void EndpointSetup::require_not_enabled() const {
    if (enabled()) refuse(FI_EOPBADSTATE, "the endpoint is enabled already");
}

// A program's own copies are no calls of ours.
void EndpointSetup::permit_cuda(bool permitted) {
    if (!domain_.accelerators().overridden() && permitted != permits_cuda_) {
        if (!permitted) require_gpu_direct(domain_);
        require_not_enabled();
        if (!permitted) {
            forbid_shared_memory();  // where GPU memory moves by CUDA alone
            domain_.device().copy_engine()->forgo_fallback();
        }
        permits_cuda_ = permitted;
    }
    if (!permitted) keep_nccl_to_simple_protocol();
}

void EndpointSetup::bind(::fid* other, std::uint64_t flags) {
    require_not_enabled();
    switch (other->fclass) {
    case FI_CLASS_CQ: return bind_queue(QueueHandle::within(domain_, other, "a completion queue"), flags);
    case FI_CLASS_CNTR: return bind_counter(CounterHandle::within(domain_, other, "a counter"), flags);
    case FI_CLASS_EQ: events_ = Use(EventQueue::checked_from(other, "an event queue")); return;
    default:
        AddressVector& addresses =
            AddressVector::within(domain_, other, "an address vector, a queue or a counter");
        if (addresses_) refuse(FI_EINVAL, "the endpoint has an address vector already");
        addresses_ = Use(addresses);
    }
}

void EndpointSetup::bind_queue(QueueHandle& queue, std::uint64_t flags) {
    allow_only(flags, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION);
    if (!(flags & (FI_TRANSMIT | FI_RECV)))
        refuse(FI_EBADFLAGS, "a completion queue needs FI_TRANSMIT, FI_RECV or both");
    if (((flags & FI_TRANSMIT) && queues_[transmit]) || ((flags & FI_RECV) && queues_[receive]))
        refuse(FI_EINVAL, "the endpoint has a completion queue for that direction already");
    for (const Side side : {transmit, receive}) {
        if (!(flags & (side == transmit ? FI_TRANSMIT : FI_RECV))) continue;
        queues_[side] = Use(queue);
        forced_flags_[side] = flags & FI_SELECTIVE_COMPLETION ? 0 : FI_COMPLETION;
    }
}

void EndpointSetup::bind_counter(CounterHandle& counter, std::uint64_t flags) {
    allow_only(flags, FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE);
    if (flags & (FI_REMOTE_READ | FI_REMOTE_WRITE)) domain_.require_countable_rma();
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

template <class Visit>
void EndpointSetup::for_each_poll_set(Visit visit) {
    for (const Use<QueueHandle>& queue : queues_) {
        if (queue) visit(queue->poll_set());
    }
    for (const Use<CounterHandle>& counter : counters_) {
        if (counter) visit(counter->poll_set());
    }
}

void EndpointSetup::enable() {
    if (enabled()) return;
    if (!addresses_) refuse(FI_ENOAV, "bind an address vector before enabling the endpoint");
    const bool transmits_unheard = (caps_ & (FI_SEND | FI_READ | FI_WRITE)) && !queues_[transmit] &&
                                   !counters_[sends] && !counters_[reads] && !counters_[writes];
    const bool receives_unheard = (caps_ & FI_RECV) && !queues_[receive] && !counters_[receives];
    if (transmits_unheard || receives_unheard)
        refuse(FI_ENOCQ, "bind a completion queue for each direction before enabling the endpoint");

    const auto core_of = [](const Use<QueueHandle>& queue) { return queue ? &queue->core() : nullptr; };
    for_each_poll_set([this](progress::PollSet& set) {
        domain_.workers().join(set.worker(), worker_);
        const auto worker = set.lock();
        set.reserve();
    });
    if (!permits_cuda_) core_->forbid_accelerator_drivers();
    domain_.workers().start(worker_, *core_,
                            {.addresses = &addresses_->table(),
                             .transmit_queue = core_of(queues_[transmit]),
                             .receive_queue = core_of(queues_[receive]),
                             .remote_reads = counter(remote_reads),
                             .remote_writes = counter(remote_writes),
                             .report_source = (caps_ & FI_SOURCE) != 0,
                             .unknown_source_is_error = (caps_ & FI_SOURCE_ERR) != 0});
    usable_caps_ = caps_;
    const progress::WorkerLock worker(worker_);
    for_each_poll_set([this](progress::PollSet& set) { set.add(*core_); });
}

void EndpointSetup::close() {
    if (!enabled()) {
        // If enabling failed, the address table may know of it.
        const auto lock = domain_.workers().exclude_changes();
        return core_.reset();
    }
    {
        const progress::WorkerLock worker(worker_);
        for_each_poll_set([this](progress::PollSet& set) { set.remove(*core_); });
    }
    domain_.workers().close(core_);
}

EndpointHandle::EndpointHandle(Domain& domain, const fi_info& info, void* context)
    : DomainObject(domain, context),
      owned_(std::make_unique<EndpointSetup>(domain, info)),
      setup_(*owned_),
      default_flags_{info.tx_attr ? info.tx_attr->op_flags : 0, info.rx_attr ? info.rx_attr->op_flags : 0} {
    set_tables();
}

EndpointHandle::EndpointHandle(EndpointHandle& original, std::uint64_t flags)
    : DomainObject(original.domain(), original.fid.context),
      original_(original),
      setup_(original.setup_),
      default_flags_(original.default_flags_) {
    set_default_flags(flags);
    set_tables();
}

void EndpointHandle::set_tables() {
    ops = &endpoint_ops;
    cm = &connection_ops;
    msg = &message_ops;
    rma = &rma_ops;
    tagged = &tagged_ops;
    atomic = &atomic_ops;
    collective = &collective_ops;
}

void EndpointHandle::set_default_flags(std::uint64_t flags) {
    const EndpointSetup::Side side = side_of(flags);
    flags &= ~(FI_TRANSMIT | FI_RECV);
    allow_only(flags, side == EndpointSetup::transmit ? limits::transmit_defaults : limits::receive_defaults);
    default_flags_[side] = flags;
    update_gate();
}

void EndpointHandle::update_gate() {
    using enum EndpointSetup::Side;
    if (!setup_.enabled() || setup_.has_accelerators()) return;
    const std::uint64_t caps = setup_.usable_caps();
    const auto flags = [&](EndpointSetup::Side side) {
        return default_flags_[side] | setup_.forced_flags(side);
    };
    const auto kinds_if = [&](bool usual) {
        return static_cast<std::uint8_t>(usual ? caps & (FI_MSG | FI_TAGGED) : 0);
    };
    const bool sends = (caps & FI_SEND) && !setup_.counter(EndpointSetup::sends) &&
                       setup_.max_message_size() >= long_payload_size;
    gate_ = {.core = &setup_.core(),
             .sends = kinds_if(sends && (flags(transmit) & ~FI_INJECT_COMPLETE) == FI_COMPLETION),
             .injects = kinds_if(sends),
             .receives = kinds_if((caps & FI_RECV) && !setup_.counter(EndpointSetup::receives) &&
                                  flags(receive) == FI_COMPLETION),
             .accesses = true,
             .trusts_descriptors = setup_.trusts_descriptors(),
             .undirected = caps & FI_DIRECTED_RECV ? 0 : FI_ADDR_UNSPEC};
}

void EndpointHandle::control(int command, void* argument) {
    const auto flags = [argument]() -> std::uint64_t& {
        return required(static_cast<std::uint64_t*>(argument), "arg");
    };
    switch (command) {
    case FI_ENABLE: setup_.enable(); return update_gate();
    case FI_GETOPSFLAG: flags() = default_flags_[side_of(flags())]; return;
    case FI_SETOPSFLAG: return set_default_flags(flags());
    case FI_ALIAS: {
        const auto& alias = required(static_cast<struct fi_alias*>(argument), "arg");
        ::fid*& result = required(alias.fid, "the pointer for the alias");
        result = &(new EndpointHandle(*this, alias.flags))->fid;
        return;
    }
    default: return Object::control(command, argument);
    }
}

void* EndpointHandle::open_ops(std::string_view name) {
    return name == FI_SRD_STATS_OPS ? &stats_ops : Object::open_ops(name);
}

void EndpointHandle::close() {
    if (owned_) owned_->close();
}

}  // namespace srd::api
