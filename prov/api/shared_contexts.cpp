#include "api/shared_contexts.hpp"

#include <rdma/fi_cm.h>

#include "api/endpoint.hpp"
#include "api/endpoint_options.hpp"

namespace srd::api {
namespace {

// Against all that its endpoints could ask for.
template <class Attributes>
void check_shared(const Domain& domain, Attributes attributes, Attributes* fi_info::*side) {
    fi_ep_attr endpoint{.type = FI_EP_RDM};
    if constexpr (std::is_same_v<Attributes, fi_rx_attr>) endpoint.rx_ctx_cnt = FI_SHARED_CONTEXT;
    fi_info wanted{.ep_attr = &endpoint};
    wanted.*side = &attributes;
    validated(wanted, domain.api_version());
}

ssize_t cancel_shared(fid* object, void* context) {
    SharedReceiveContext& self = SharedReceiveContext::from(object);
    const progress::WorkerLock worker(self.worker());
    if (context) self.core().cancel(context);
    return 0;
}

std::size_t& find_shared_option(SharedReceiveContext& self, int level, int name) {
    if (level != FI_OPT_ENDPOINT || name != FI_OPT_MIN_MULTI_RECV) refuse_option(level, name);
    return self.core().queues().min_multi_receive;
}

int get_shared_option(fid* object, int level, int name, void* buffer, std::size_t* size) {
    SharedReceiveContext& self = SharedReceiveContext::from(object);
    const progress::WorkerLock worker(self.worker());
    give_option(find_shared_option(self, level, name), buffer, size);
    return 0;
}

int set_shared_option(fid* object, int level, int name, const void* buffer, std::size_t size) {
    SharedReceiveContext& self = SharedReceiveContext::from(object);
    const progress::WorkerLock worker(self.worker());
    std::size_t& option = find_shared_option(self, level, name);
    option = take_option<std::size_t>(buffer, size);
    return 0;
}

constinit fi_ops_ep shared_context_ops{
    .size = sizeof(fi_ops_ep),
    .cancel = guarded<cancel_shared>,
    .getopt = guarded<get_shared_option>,
    .setopt = guarded<set_shared_option>,
    .tx_ctx = unsupported,
    .rx_ctx = unsupported,
    .rx_size_left = unsupported,
    .tx_size_left = unsupported,
};
constinit fi_ops_cm no_name_ops{sizeof(fi_ops_cm), unsupported, unsupported, unsupported, unsupported,
                                unsupported,       unsupported, unsupported, unsupported, unsupported};

}  // namespace

SharedTransmitContext::SharedTransmitContext(Domain& domain, const fi_tx_attr& attributes, void* context)
    : DomainObject(domain, context) {
    check_shared(domain, attributes, &fi_info::tx_attr);
}

SharedReceiveContext::SharedReceiveContext(Domain& domain, const fi_rx_attr& attributes, void* context)
    : DomainObject(domain, context), default_flags_(attributes.op_flags) {
    check_shared(domain, attributes, &fi_info::rx_attr);
    allow_only(default_flags_, FI_COMPLETION | FI_MULTI_RECV);
    refuse_transfers(*this);
    ops = &shared_context_ops;
    cm = &no_name_ops;
    msg = &shared_message_ops;
    tagged = &shared_tagged_ops;
    domain.add(*this);
}

void SharedReceiveContext::revoke(const MemoryOwner& region) {
    const progress::WorkerLock worker(worker_);
    core_.revoke(region);
}

void SharedReceiveContext::control(int command, void* argument) {
    if (command != FI_ENABLE) Object::control(command, argument);  // it is live from the start
}

}  // namespace srd::api
