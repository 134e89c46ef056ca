#include "api/fabric.hpp"

#include "api/domain.hpp"
#include "api/event_queue.hpp"
#include "api/limits.hpp"
#include "api/passive_endpoint.hpp"

namespace srd::api {
namespace {

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** result, void* context) {
    fid_domain*& slot = required(result, "the pointer for the result");
    auto domain = std::make_unique<Domain>(Fabric::from(fabric), required(info, "info"), context);
    domain->list();
    slot = domain.release();
    return 0;
}

int open_domain_with_flags(fid_fabric* fabric, fi_info* info, fid_domain** result, std::uint64_t flags,
                           void* context) {
    allow_only(flags, 0);
    return open_domain(fabric, info, result, context);
}

int open_event_queue(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** result, void* context) {
    return open_object<EventQueue>(result, Fabric::from(fabric), required(attributes, "attr"), context);
}

int open_passive_endpoint(fid_fabric* fabric, fi_info* info, fid_pep** result, void* context) {
    return open_object<PassiveEndpoint>(result, Fabric::from(fabric), required(info, "info"), context);
}

int open_wait_set(fid_fabric* fabric, fi_wait_attr* attributes, fid_wait** result) {
    return open_object<WaitSet>(result, Fabric::from(fabric), required(attributes, "attr"));
}

int try_wait(fid_fabric*, fid** objects, int count) {
    if (count < 0) refuse(FI_EINVAL, "the count is negative");
    if (count == 0) return 0;
    const std::span all(&required(objects, "fids"), count);
    return std::all_of(all.begin(), all.end(), may_block_on) ? 0 : -FI_EAGAIN;
}

constinit fi_ops_fabric fabric_ops{
    .size = sizeof(fi_ops_fabric),
    .domain = guarded<open_domain>,
    .passive_ep = guarded<open_passive_endpoint>,
    .eq_open = guarded<open_event_queue>,
    .wait_open = guarded<open_wait_set>,
    .trywait = guarded<try_wait>,
    .domain2 = guarded<open_domain_with_flags>,
};

}  // namespace

int Fabric::open(fi_fabric_attr* attributes, fid_fabric** result, void* context) {
    if (std::string_view(attributes->name) != provider_name)
        refuse(FI_ENODATA, "there is no fabric ", attributes->name);
    return open_object<Fabric>(result, context);
}

Fabric::Fabric(void* context) : Object(context) { ops = &fabric_ops; }

}  // namespace srd::api
