#include "api/endpoint.hpp"

#include <rdma/fi_ext_srd.h>

#include "api/auth_key.hpp"
#include "api/scalable_endpoint.hpp"
#include "api/stats_calls.hpp"

namespace srd::api {
namespace {

EndpointSetup::Side side_of(std::uint64_t flags) {
    if (!(flags & FI_TRANSMIT) == !(flags & FI_RECV))
        refuse(FI_EINVAL, "the flags must have either FI_TRANSMIT or FI_RECV");
    return flags & FI_TRANSMIT ? EndpointSetup::transmit : EndpointSetup::receive;
}

InfoPointer validated_as_plain(const fi_info& given, std::uint32_t api_version) {
    InfoPointer info = validated(given, api_version);
    for (const std::size_t contexts : {info->ep_attr->tx_ctx_cnt, info->ep_attr->rx_ctx_cnt}) {
        if (contexts != 1 && contexts != FI_SHARED_CONTEXT)
            refuse(FI_EINVAL, "only fi_scalable_ep opens an endpoint with several contexts");
    }
    return info;
}

}  // namespace

EndpointHandle::EndpointHandle(Domain& domain, const fi_info& info, void* context)
    : EndpointHandle(domain, info, validated_as_plain(info, domain.api_version()), context) {}

EndpointHandle::EndpointHandle(Domain& domain, const fi_info& given, const InfoPointer& info, void* context)
    : DomainObject(domain, context),
      connection_(info->ep_attr->type == FI_EP_MSG ? std::make_unique<Connection>(fid, domain, given)
                                                   : nullptr),
      owned_(std::make_unique<EndpointSetup>(
          domain, *info, job_key_of(*given.ep_attr, domain.api_version(), domain.job_key()),
          connection_ ? connection_->site() : Site::of(domain, given), connection_.get())),
      setup_(*owned_),
      default_flags_{info->tx_attr->op_flags, info->rx_attr->op_flags},
      caps_(info->caps) {
    if (connection_) connection_->attach(setup_);
    set_tables();
}

EndpointHandle::EndpointHandle(ScalableEndpoint& parent, std::size_t index, EndpointSetup::Side side,
                               std::uint64_t caps, std::uint64_t default_flags, void* context)
    : DomainObject(parent.domain(), context),
      parent_(parent),
      setup_(parent.claim(index, side)),
      default_flags_{},
      caps_(caps),
      sides_(EndpointSetup::flag_of(side)),
      index_(index) {
    fid.fclass = side == EndpointSetup::transmit ? FI_CLASS_TX_CTX : FI_CLASS_RX_CTX;
    default_flags_[side] = default_flags;
    set_tables();
}

EndpointHandle::EndpointHandle(EndpointHandle& original, std::uint64_t flags)
    : DomainObject(original.domain(), original.fid.context),
      original_(original),
      setup_(original.setup_),
      default_flags_(original.default_flags_),
      caps_(original.caps_),
      sides_(original.sides_) {
    fid.fclass = original.fid.fclass;
    set_default_flags(flags);
    set_tables();
}

EndpointHandle::~EndpointHandle() {
    if (parent_) parent_->release(index_, side_of(sides_));
}

Name EndpointHandle::name() const {
    if (original_) return original_->name();
    if (parent_) return parent_->name();
    return connection_ ? connection_->name() : setup_.core().name();
}

void EndpointHandle::set_name(const Address& name) {
    if (sides_ != EndpointSetup::both_sides)
        refuse(FI_EINVAL, "a context has the name of its scalable endpoint");
    setup_.move_to(setup_.is_connected() ? Site{name} : Site::named(domain(), name));
}

Connection& EndpointHandle::connection() const {
    if (original_) return original_->connection();
    if (!connection_) refuse(FI_ENOSYS, "only an endpoint of the type FI_EP_MSG has a connection");
    return *connection_;
}

void EndpointHandle::enable() {
    if (parent_) parent_->enable();
    setup_.enable(sides_, caps_);
    update_gate();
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
    // Another process may change a named address vector at any time, and only the full way looks.
    if (setup_.has_accelerators() || setup_.has_named_addresses()) return;
    const auto usable = [&](EndpointSetup::Side side) {
        return sides_ & EndpointSetup::flag_of(side) ? setup_.usable_caps(side) : 0;
    };
    const std::uint64_t transmits = usable(transmit), directed = setup_.directed_kinds();
    const std::uint64_t receivable = usable(receive) & (directed ? directed | FI_RECV : UINT64_MAX);
    const auto flags = [&](EndpointSetup::Side side) {
        return default_flags_[side] | setup_.forced_flags(side);
    };
    const auto kinds_if = [&](bool usual, std::uint64_t caps) {
        return static_cast<std::uint8_t>(usual ? caps & (FI_MSG | FI_TAGGED) : 0);
    };
    // Only the full way knows when a connection has ended.
    const bool receives =
        (receivable & FI_RECV) && !setup_.counter(EndpointSetup::receives) && !setup_.is_connected();
    const bool sends = (transmits & FI_SEND) && !setup_.counter(EndpointSetup::sends) &&
                       setup_.max_message_size() >= long_payload_size;
    gate_ = {.core = &setup_.core(),
             .sends = kinds_if(sends && (flags(transmit) & ~FI_INJECT_COMPLETE) == FI_COMPLETION, transmits),
             .injects = kinds_if(sends, transmits),
             .receives = kinds_if(receives && flags(receive) == FI_COMPLETION, receivable),
             .accesses = transmits != 0,
             .trusts_descriptors = setup_.trusts_descriptors(),
             .undirected = directed ? 0 : FI_ADDR_UNSPEC};
}

void EndpointHandle::control(int command, void* argument) {
    const auto flags = [argument]() -> std::uint64_t& {
        return required(static_cast<std::uint64_t*>(argument), "arg");
    };
    switch (command) {
    case FI_ENABLE: return enable();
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

}  // namespace srd::api
