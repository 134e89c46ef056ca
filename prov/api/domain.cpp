#include "api/domain.hpp"

#include "api/address_vector.hpp"
#include "api/atomic_calls.hpp"
#include "api/auth_key.hpp"
#include "api/compat.hpp"
#include "api/completion_queue.hpp"
#include "api/counter.hpp"
#include "api/deferred_work.hpp"
#include "api/endpoint.hpp"
#include "api/event_queue.hpp"
#include "api/memory_region.hpp"
#include "api/poll_set.hpp"
#include "api/scalable_endpoint.hpp"
#include "api/shared_contexts.hpp"
#include "base/log.hpp"

namespace srd::api {
namespace {

template <class T, class Attributes, class Fid>
int open_on_domain(fid_domain* domain, Attributes* attributes, Fid** result, void* context) {
    return open_object<T>(result, Domain::from(domain), required(attributes, "attr"), context);
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** result, void* context) {
    return open_object<EndpointHandle>(result, Domain::from(domain), required(info, "info"), context);
}

int open_endpoint_with_flags(fid_domain* domain, fi_info* info, fid_ep** result, std::uint64_t flags,
                             void* context) {
    allow_only(flags, 0);
    return open_endpoint(domain, info, result, context);
}

int open_poll_set(fid_domain* domain, fi_poll_attr* attributes, fid_poll** result) {
    return open_object<PollSetHandle>(result, Domain::from(domain), required(attributes, "attr"));
}

template <class T, class Attributes, class Fid>
int open_shared_context(fid_domain* domain, Attributes* attributes, Fid** result, void* context) {
    Attributes usual{};
    return open_object<T>(result, Domain::from(domain), attributes ? *attributes : usual, context);
}

Placement placement_of(const Settings& settings, const AddressFormat& format, const fi_info& info) {
    const std::optional<Name> source = format.decode_given(info.src_addr, info.src_addrlen);
    return list_placements(settings, {.family = format.family(),
                                      .needs_ip = !format.is_native(),
                                      .has_socket_addresses = !format.is_native(),
                                      .spreads = format.is_native() && (!source || leaves_choice(*source)),
                                      .domain_name = info.domain_attr->name,
                                      .source = source})
        .front();
}

constinit fi_ops_domain domain_ops{
    .size = sizeof(fi_ops_domain),
    .av_open = guarded<open_on_domain<AddressVector, fi_av_attr, fid_av>>,
    .cq_open = guarded<open_on_domain<QueueHandle, fi_cq_attr, fid_cq>>,
    .endpoint = guarded<open_endpoint>,
    .scalable_ep = guarded<open_on_domain<ScalableEndpoint, fi_info, fid_ep>>,
    .cntr_open = guarded<open_on_domain<CounterHandle, fi_cntr_attr, fid_cntr>>,
    .poll_open = guarded<open_poll_set>,
    .stx_ctx = guarded<open_shared_context<SharedTransmitContext, fi_tx_attr, fid_stx>>,
    .srx_ctx = guarded<open_shared_context<SharedReceiveContext, fi_rx_attr, fid_ep>>,
    .query_atomic = guarded<query_atomic>,
    .query_collective = unsupported,
    .endpoint2 = guarded<open_endpoint_with_flags>,
};

}  // namespace

Domain::Domain(Fabric& fabric, const fi_info& info, void* context)
    : Object(context),
      fabric_(fabric),
      settings_(Settings::from_environment()),
      workers_(required(info.domain_attr, "domain_attr").data_progress == FI_PROGRESS_AUTO,
               settings_.print_stats),
      address_format_(info.addr_format),
      given_mr_mode_(info.domain_attr->mr_mode),
      placement_(placement_of(settings_, address_format_, info)),
      // A device makes its own keys, takes virtual addresses, pins pages, and counts nothing.
      device_(placement_.open(settings_,
                              (mr_mode() & basic_mr_mode) == basic_mr_mode && !(info.caps & FI_RMA_EVENT))),
      av_type_(info.domain_attr->av_type),
      job_key_(job_key_of(*info.domain_attr, api_version(), settings_.job_key)),
      has_own_key_(!auth_key_of(*info.domain_attr, api_version()).empty()),
      traffic_class_(info.domain_attr->tclass) {
    Registrar* const registrar = device_->registrar();
    log::info(placement_.name,
              " registers memory by this strategy: ", registrar ? registrar->name() : "key table only");
    ops = &domain_ops;
    mr = &registration_ops;
}

void Domain::bind(::fid* other, std::uint64_t flags) {
    EventQueue& events = EventQueue::checked_from(other, "an event queue");
    allow_only(flags, 0);
    events_ = Use(events);
}

void Domain::add(SharedReceiveContext& context) {
    const std::lock_guard lock(shared_receives_mutex_);
    shared_receives_.push_back(&context);
}

void Domain::remove(SharedReceiveContext& context) {
    const std::lock_guard lock(shared_receives_mutex_);
    std::erase(shared_receives_, &context);
}

void Domain::revoke(const MemoryOwner& region) {
    {
        const Deferred::Runner runner;
        const std::lock_guard lock(shared_receives_mutex_);
        for (SharedReceiveContext* context : shared_receives_) context->revoke(region);
    }
    workers_.revoke(region);
}

void* Domain::open_ops(std::string_view name) {
    return name == FI_SRD_HEAP_OPS ? &heap_ops : Object::open_ops(name);
}

void Domain::set_ops(std::string_view name, void* operations) {
    if (name != FI_SET_OPS_HMEM_OVERRIDE) return Object::set_ops(name, operations);
    const auto& overrides = required(static_cast<const fi_hmem_override_ops*>(operations), "ops");
    workers_.pause(nullptr, [&] { accelerators_.set_overrides(overrides); });
}

void Domain::control(int command, void* argument) {
    auto* const work = static_cast<fi_deferred_work*>(argument);
    switch (command) {
    case FI_QUEUE_WORK: return queue_work(*this, required(work, "the work"));
    case FI_CANCEL_WORK: return cancel_work(*this, required(work, "the work"));
    case FI_FLUSH_WORK: return flush_work(*this, argument);
    case FI_MAP_RAW_MR:
        return map_raw_key(required(static_cast<struct fi_mr_map_raw*>(argument), "the raw key"));
    case FI_UNMAP_KEY: return;  // mapping took nothing
    default: return Object::control(command, argument);
    }
}

}  // namespace srd::api
