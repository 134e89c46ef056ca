#include "api/posting.hpp"

namespace srd::api {

void Call::refuse_kind(const EndpointHandle& handle, std::uint64_t kind) {
    const EndpointSetup& endpoint = handle.setup();
    const bool has_direction = handle.caps() & kind & ~kinds;
    if (!endpoint.started() ||
        (has_direction &&
         !endpoint.usable_caps(kind & FI_RECV ? EndpointSetup::receive : EndpointSetup::transmit)))
        refuse(FI_EOPBADSTATE, "the endpoint is not enabled");
    if ((handle.caps() & kind) == kind)
        refuse(FI_EOPNOTSUPP, "post receives to the endpoint's shared context");
    if (endpoint.is_datagram() && !(kind & FI_MSG))
        refuse(FI_ENOSYS, "a datagram endpoint has only untagged messages");
    refuse(FI_EOPNOTSUPP, "the operation is outside the capabilities that the endpoint was opened with");
}

void flush_after_refusal(fid_ep* endpoint) noexcept try {
    EndpointHandle* const handle = EndpointHandle::try_from(endpoint ? &endpoint->fid : nullptr);
    if (!handle || !handle->setup().started()) return;
    const auto worker = handle->lock();
    if (worker->has(handle->setup().core())) worker->progress(handle->setup().core());
} catch (const std::exception&) {  // the progress thread will
}

void Call::refuse_driver() {
    refuse(FI_EOPNOTSUPP,
           "FI_OPT_CUDA_API_PERMITTED is off, and the device does not reach a buffer: it is managed memory, "
           "lies outside its descriptor's region, or could not be registered (FI_LOG_LEVEL=info says why)");
}

void Call::check_special_receive(const rdm::Request& request) {
    const std::uint64_t flags = request.flags;
    if ((flags & FI_MULTI_RECV) && request.buffers.count() != 1)
        refuse(FI_EINVAL, "a multi-receive buffer is one range");
    if ((flags & FI_DISCARD) && !(flags & (FI_PEEK | FI_CLAIM)))
        refuse(FI_EBADFLAGS, "FI_DISCARD needs FI_PEEK or FI_CLAIM");
}

ssize_t SharedCall::post(rdm::Request& request) const {
    const Domain& domain = context_.domain();
    request.buffers.trust_owners(domain.trusts_descriptors());
    if (domain.mr_mode() & FI_MR_HMEM) request.buffers.find_accelerator();
    request.flags =
        flags_.value_or(context_.default_flags() & ~(request.kind & FI_TAGGED ? FI_MULTI_RECV : 0));
    allow_only(request.flags, Call::allowed_flags(request.kind) & ~FI_TRIGGER);
    Call::check_special_receive(request);
    request.peer = FI_ADDR_UNSPEC;
    const progress::WorkerLock worker(context_.worker());
    context_.core().post(request);
    return 0;
}

// Leaves the request with a counter, to be posted when that reaches a threshold.
ssize_t Call::arm(rdm::RemoteRequest request) const {
    Domain& domain = handle_.domain();
    rdm::Endpoint& core = handle_.setup().core();
    // The buffer would have to be read now and yet not until the trigger fires.
    if (request.flags & FI_INJECT) refuse(FI_EBADFLAGS, "a triggered operation cannot be an inject");
    request.flags &= ~FI_TRIGGER;

    fi_trigger_threshold condition{};
    if (work_) {
        condition = {work_->triggering_cntr, work_->threshold};
    } else {
        const auto& context =
            required(static_cast<const fi_triggered_context*>(request.context), "the triggered context");
        if (context.event_type != FI_TRIGGER_THRESHOLD)
            refuse(FI_ENOSYS, "only FI_TRIGGER_THRESHOLD is supported");
        condition = context.trigger.threshold;
    }
    CounterHandle& trigger = CounterHandle::within(domain, condition.cntr);
    CounterHandle* completion =
        work_ && work_->completion_cntr ? &CounterHandle::within(domain, work_->completion_cntr) : nullptr;

    // The endpoint will move the completion counter, as it does those that are bound to it.
    if (completion) domain.workers().join(handle_.worker(), completion->poll_set().worker());
    {
        const auto worker = handle_.lock();
        core.check_peer(request);
    }
    // Deferred work counts on its own counter, and on the endpoint's only if it has none and asks for a
    // completion.
    if (completion || (work_ && !(request.flags & FI_COMPLETION))) request.counter = nullptr;
    std::unique_ptr<rdm::Relay> relay;
    if (completion && !(request.flags & (FI_PEEK | FI_DISCARD)))  // which are not counted
        relay = std::make_unique<rdm::Relay>(completion->core(), (request.flags & FI_MULTI_RECV) != 0);
    domain.workers().triggers().arm_transfer(trigger.reaching(condition.threshold), work_, handle_.worker(),
                                             core, request, std::move(relay));
    return 0;
}

}  // namespace srd::api
