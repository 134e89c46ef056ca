#include "api/scalable_endpoint.hpp"

#include <rdma/fi_cm.h>

#include "api/auth_key.hpp"
#include "api/endpoint.hpp"
#include "api/endpoint_options.hpp"
#include "api/names.hpp"

namespace srd::api {
namespace {

constexpr int tries_for_free_ports = 64;

template <EndpointSetup::Side side, class Attributes>
int open_context(fid_ep* object, int index, Attributes* given, fid_ep** result, void* context) {
    ScalableEndpoint& parent = ScalableEndpoint::from(object);
    const fi_info& info = parent.info();
    const auto* inherited = std::get<side>(std::tuple(info.tx_attr, info.rx_attr));
    Attributes attributes = given ? *given : *inherited;
    if (attributes.caps == 0) attributes.caps = inherited->caps;
    settle_context(info, attributes);
    open_object<EndpointHandle>(result, parent, static_cast<std::size_t>(index), side, attributes.caps,
                                attributes.op_flags, context);
    if (given) *given = attributes;
    return 0;
}

int get_scalable_option(fid* object, int level, int name, void* buffer, std::size_t* size) {
    get_option(*ScalableEndpoint::from(object).setups().front(), level, name, buffer, size);
    return 0;
}

int set_scalable_option(fid* object, int level, int name, const void* buffer, std::size_t size) {
    for (const auto& setup : ScalableEndpoint::from(object).setups())
        set_option(*setup, level, name, buffer, size);
    return 0;
}

constinit fi_ops_ep scalable_ops{
    .size = sizeof(fi_ops_ep),
    .cancel = unsupported,
    .getopt = guarded<get_scalable_option>,
    .setopt = guarded<set_scalable_option>,
    .tx_ctx = guarded<open_context<EndpointSetup::transmit, fi_tx_attr>>,
    .rx_ctx = guarded<open_context<EndpointSetup::receive, fi_rx_attr>>,
    .rx_size_left = unsupported,
    .tx_size_left = unsupported,
};

constinit fi_ops_cm scalable_name_ops{
    .size = sizeof(fi_ops_cm),
    .setname = guarded<set_name<ScalableEndpoint>>,
    .getname = guarded<get_name<ScalableEndpoint>>,
    .getpeer = unsupported,
    .connect = unsupported,
    .listen = unsupported,
    .accept = unsupported,
    .reject = unsupported,
    .shutdown = unsupported,
    .join = unsupported,
};

}  // namespace

// `open` gives the address at which it has opened that index. Whoever has only a host and a port takes the
// ports that follow it for the other contexts, and only for as many as receive.
void ScalableEndpoint::place(const Site& site, auto open) {
    if (site.open_to_strangers && setups_.size() > info_->ep_attr->rx_ctx_cnt)
        refuse(FI_EINVAL, "on a named service or with socket addresses, tx_ctx_cnt cannot exceed rx_ctx_cnt");
    for (int tries = 1;; ++tries) {
        try {
            Site next = site;
            for (std::size_t index = 0; index < setups_.size(); ++index) {
                if (index > 0 && site.open_to_strangers && next.name.qpn == 0)
                    refuse(FI_EADDRINUSE, "no port follows 65535");
                const Address taken = open(index, next);
                next.name.qpn = site.open_to_strangers ? static_cast<std::uint16_t>(taken.qpn + 1) : 0;
                next.name.qkey = taken.qkey;
            }
            return;
        } catch (const Error& error) {
            if (error.code() != FI_EADDRINUSE || site.name.qpn != 0 || tries == tries_for_free_ports) throw;
        }
    }
}

ScalableEndpoint::ScalableEndpoint(Domain& domain, const fi_info& info, void* context)
    : DomainObject(domain, context),
      info_(validated(info, domain.api_version())),
      job_key_(job_key_of(*info.ep_attr, domain.api_version(), domain.job_key())) {
    const fi_ep_attr& attributes = *info_->ep_attr;
    if (attributes.type == FI_EP_MSG ||
        std::max(attributes.tx_ctx_cnt, attributes.rx_ctx_cnt) == FI_SHARED_CONTEXT)
        refuse(FI_EINVAL, "a scalable endpoint is not connected, and shares no context");
    setups_.resize(std::max(attributes.tx_ctx_cnt, attributes.rx_ctx_cnt));
    place(Site::of(domain, info), [&](std::size_t index, const Site& site) {
        setups_[index] = std::make_unique<EndpointSetup>(domain, *info_, job_key_, site);
        return setups_[index]->core().address();
    });
    ops = &scalable_ops;
    cm = &scalable_name_ops;
    refuse_transfers(*this);
}

Name ScalableEndpoint::name() const {
    Name name = setups_.front()->core().name();
    for (const auto& setup : setups().subspan(1)) name.add_context(setup->core().address().qpn);
    name.receivers = static_cast<std::uint8_t>(info_->ep_attr->rx_ctx_cnt);
    return name;
}

void ScalableEndpoint::set_name(const Address& name) {
    setups_.front()->require_not_started();
    if (this->name().first.same_endpoint(name)) return;
    std::vector<std::unique_ptr<rdm::Endpoint>> cores(setups_.size());
    place(Site::named(domain(), name), [&](std::size_t index, const Site& site) {
        return (cores[index] = setups_[index]->open_core(site))->address();
    });
    for (std::size_t index = 0; index < cores.size(); ++index)
        setups_[index]->take_core(std::move(cores[index]));
}

void ScalableEndpoint::enable() {
    for (const auto& setup : setups_) setup->enable(0, 0);
}

EndpointSetup& ScalableEndpoint::claim(std::size_t index, EndpointSetup::Side side) {
    const std::size_t count =
        side == EndpointSetup::transmit ? info_->ep_attr->tx_ctx_cnt : info_->ep_attr->rx_ctx_cnt;
    if (index >= count)
        refuse(FI_EINVAL, "the scalable endpoint has ", count, " such contexts, from index 0");
    const std::lock_guard lock(mutex_);
    if (claimed_[index] & EndpointSetup::flag_of(side))
        refuse(FI_EBUSY, "context ", index, " is open already");
    claimed_[index] |= EndpointSetup::flag_of(side);
    EndpointSetup& setup = *setups_[index];
    const progress::WorkerLock worker(setup.worker());
    ++setup.core().stats().scalable_contexts;
    return setup;
}

void ScalableEndpoint::release(std::size_t index, EndpointSetup::Side side) {
    setups_[index]->disable(side);
    const std::lock_guard lock(mutex_);
    claimed_[index] &= ~EndpointSetup::flag_of(side);
}

void ScalableEndpoint::bind(::fid* other, std::uint64_t flags) {
    if (other->fclass != FI_CLASS_AV && other->fclass != FI_CLASS_EQ)
        refuse(FI_EINVAL,
               "a scalable endpoint takes an address vector; bind queues and counters to its contexts");
    for (const auto& setup : setups_) setup->bind(other, flags, 0);
}

void ScalableEndpoint::control(int command, void* argument) {
    command == FI_ENABLE ? enable() : Object::control(command, argument);
}

// Together, since one context may have to take what another still owes.
void ScalableEndpoint::close() {
    std::vector<rdm::Endpoint*> running;
    for (const auto& setup : setups_) {
        if (setup->started()) running.push_back(&setup->core());
    }
    domain().workers().stop(running);
}

}  // namespace srd::api
