#include "api/hints.hpp"

#include "api/auth_key.hpp"
#include "api/boundary.hpp"
#include "api/compat.hpp"
#include "api/limits.hpp"
#include "base/error.hpp"

namespace srd::api {
namespace {

constexpr std::uint64_t message_caps = FI_MSG | FI_TAGGED;
constexpr std::uint64_t remote_caps = FI_RMA | FI_ATOMIC;
constexpr std::uint64_t message_directions = FI_SEND | FI_RECV;
constexpr std::uint64_t remote_directions = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr std::uint64_t domain_caps = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr std::uint64_t kinds = message_caps | remote_caps;
constexpr std::uint64_t operations = kinds | message_directions | remote_directions;
constexpr std::uint64_t of_both_sides = kinds | FI_TRIGGER | FI_HMEM;
constexpr std::uint64_t transmit_caps =
    of_both_sides | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX;
constexpr std::uint64_t of_no_side = domain_caps | FI_AV_USER_ID | FI_SHARED_AV;
constexpr std::uint64_t receive_caps = ~(transmit_caps | of_no_side) | of_both_sides;

constexpr std::uint64_t datagram_caps = FI_MSG | message_directions | domain_caps | FI_SOURCE | FI_MULTI_RECV;
constexpr std::uint64_t connected_caps =
    operations | domain_caps | FI_MULTI_RECV | FI_FENCE | FI_TRIGGER | FI_RMA_EVENT;
constexpr std::uint64_t rdm_caps = connected_caps | FI_SOURCE | FI_DIRECTED_RECV | FI_NAMED_RX_CTX;
constexpr std::uint64_t directed_caps =
    FI_DIRECTED_RECV | compat::tagged_directed_recv | compat::exact_directed_recv;

constexpr std::uint64_t usual_order =
    FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
constexpr std::uint64_t all_tag_bits = 0xaaaa'aaaa'aaaa'aaaa;
constexpr std::uint32_t protocol = 1U << 31 | 0x535244;  // provider-specific: "SRD"
constexpr std::size_t plenty = 1 << 20;

void need(bool met, const char* hint) {
    if (!met) refuse(FI_ENODATA, "the hint ", hint, " cannot be met");
}

template <class Number>
Number at_most(Number wanted, std::type_identity_t<Number> limit, const char* hint) {
    need(wanted <= limit, hint);
    return limit;
}

template <class Bits>
Bits within(Bits wanted, std::type_identity_t<Bits> offered, const char* hint) {
    need((wanted & ~offered) == 0, hint);
    return wanted;
}

template <class Value>
Value or_else(Value wanted, std::type_identity_t<Value> otherwise) {
    return wanted ? wanted : otherwise;
}

template <class Attributes>
const Attributes& or_empty(const Attributes* attributes) {
    static constexpr Attributes empty{};
    return attributes ? *attributes : empty;
}

std::uint64_t with_directions(std::uint64_t caps) {
    // A program that names no direction wants them all.
    if ((caps & message_caps) && !(caps & message_directions)) caps |= message_directions;
    if ((caps & remote_caps) && !(caps & remote_directions)) caps |= remote_directions;
    return caps;
}

std::uint64_t answer_caps(const fi_info& hints, const fi_ep_attr& endpoint, std::uint32_t api_version) {
    std::uint64_t offered = endpoint.type == FI_EP_RDM   ? rdm_caps
                            : endpoint.type == FI_EP_MSG ? connected_caps
                                                         : datagram_caps;
    // These change what completions or descriptors mean, or are of little use, so a program must name them.
    std::uint64_t possible = offered | FI_HMEM;
    if (endpoint.type != FI_EP_MSG)
        possible |= FI_SOURCE_ERR | FI_AV_USER_ID | FI_SHARED_AV | FI_NAMED_RX_CTX;
    if (endpoint.type == FI_EP_RDM && api_version >= FI_VERSION(2, 0)) possible |= directed_caps;
    // No one endpoint could tell such a receive that its peer has died.
    if (endpoint.rx_ctx_cnt == FI_SHARED_CONTEXT) possible &= ~directed_caps;
    offered &= possible;

    const std::uint64_t of_sides = or_empty(hints.tx_attr).caps | or_empty(hints.rx_attr).caps;
    std::uint64_t caps = within(hints.caps, possible, "caps");
    within(of_sides, possible, "tx_attr->caps or rx_attr->caps");
    if (!(caps & kinds)) caps |= caps ? offered & kinds : offered;
    // A side cannot add a kind of operation, but programs name its other capabilities there alone.
    caps = with_directions(caps) | (of_sides & ~operations);
    need(!(caps & FI_SOURCE_ERR) || (caps & FI_SOURCE), "FI_SOURCE_ERR without FI_SOURCE");
    return caps | domain_caps;
}

std::uint64_t caps_of_side(std::uint64_t wanted, std::uint64_t endpoint) {
    if (!(wanted & kinds)) wanted |= endpoint & kinds;
    return endpoint & (with_directions(wanted) | ~operations);
}

std::uint64_t answer_order(const fi_info& hints, fi_ep_type type) {
    const fi_ep_attr& endpoint = or_empty(hints.ep_attr);
    const std::uint64_t possible = usual_order | limits::orders_among_accesses | limits::orders_after_sends;
    const std::uint64_t wanted = within(or_empty(hints.tx_attr).msg_order | or_empty(hints.rx_attr).msg_order,
                                        type == FI_EP_DGRAM ? 0 : possible, "msg_order");
    if (type == FI_EP_DGRAM) return 0;
    if (wanted & limits::orders_after_sends) return possible;
    const std::size_t size =
        std::max({endpoint.max_order_raw_size, endpoint.max_order_war_size, endpoint.max_order_waw_size});
    return usual_order |
           ((wanted & ~usual_order) || size > limits::atomic_size ? limits::orders_among_accesses : 0);
}

// A label is advice, of which only EFA takes any.
std::uint32_t answer_class(std::uint32_t wanted) {
    need(wanted == FI_TC_UNSPEC || (wanted & ~63U) == FI_TC_DSCP ||
             (wanted >= FI_TC_LABEL && wanted <= FI_TC_NETWORK_CTRL),
         "tclass");
    return wanted;
}

fi_tx_attr answer_side(const fi_tx_attr& wanted, const fi_info& info, std::uint64_t order) {
    need(wanted.comp_order == 0, "tx_attr->comp_order");
    at_most(wanted.size, limits::queue_size, "tx_attr->size");
    return {
        .caps = caps_of_side(wanted.caps, info.caps) & transmit_caps,
        .op_flags = within(wanted.op_flags, limits::transmit_defaults, "tx_attr->op_flags"),
        .msg_order = within(wanted.msg_order, order, "tx_attr->msg_order") | order,
        .inject_size = at_most(wanted.inject_size, std::min(limits::inject_size, info.ep_attr->max_msg_size),
                               "inject_size"),
        .size = std::max(wanted.size, limits::default_queue_size),
        .iov_limit = at_most(wanted.iov_limit, limits::iov_count, "tx_attr->iov_limit"),
        .rma_iov_limit = at_most(wanted.rma_iov_limit, limits::rma_iov_count, "rma_iov_limit"),
        .tclass = answer_class(wanted.tclass),
    };
}

fi_rx_attr answer_side(const fi_rx_attr& wanted, const fi_info& info, std::uint64_t order) {
    need(wanted.comp_order == 0, "rx_attr->comp_order");
    at_most(wanted.size, limits::queue_size, "rx_attr->size");
    at_most(wanted.total_buffered_recv, Settings().unexpected_bytes, "total_buffered_recv");
    return {
        .caps = caps_of_side(wanted.caps, info.caps) & receive_caps,
        .op_flags = within(wanted.op_flags, limits::receive_defaults, "rx_attr->op_flags"),
        .msg_order = within(wanted.msg_order, order, "rx_attr->msg_order") | order,
        .total_buffered_recv = wanted.total_buffered_recv,
        .size = std::max(wanted.size, limits::default_queue_size),
        .iov_limit = at_most(wanted.iov_limit, limits::iov_count, "rx_attr->iov_limit"),
    };
}

template <class Attributes>
void copy_auth_key(Attributes& answer, const Attributes& wanted, std::uint32_t api_version) {
    need(api_version < FI_VERSION(1, 5) || wanted.auth_key_size <= JobKey::max_size, "auth_key_size");
    // A program may give the size now and the key later.
    if (api_version >= FI_VERSION(1, 5)) answer.auth_key_size = wanted.auth_key_size;
    const Bytes key = wanted.auth_key ? auth_key_of(wanted, api_version) : Bytes();
    if (!key.empty()) answer.auth_key = static_cast<std::uint8_t*>(heap_copy(key.data(), key.size()));
}

std::size_t most_contexts(fi_ep_type type) { return type == FI_EP_MSG ? 1 : limits::contexts; }

// An endpoint is either scalable or shares.
std::size_t answer_contexts(std::size_t wanted, std::size_t of_other_side, fi_ep_type type,
                            const char* hint) {
    if (wanted != FI_SHARED_CONTEXT)
        at_most(wanted, of_other_side == FI_SHARED_CONTEXT ? 1 : most_contexts(type), hint);
    return or_else(wanted, 1);
}

void answer_endpoint(fi_ep_attr& answer, const fi_ep_attr& wanted, fi_ep_type type, std::uint64_t order) {
    need(wanted.protocol == FI_PROTO_UNSPEC || wanted.protocol == protocol, "protocol");

    const bool reliable = type != FI_EP_DGRAM;
    need(reliable || wanted.mem_tag_format == 0, "mem_tag_format");
    const std::size_t ordered_size = order & limits::orders_among_accesses ? SIZE_MAX
                                     : reliable                            ? limits::atomic_size
                                                                           : 0;
    answer = {
        .type = type,
        .protocol = protocol,
        .protocol_version = at_most(wanted.protocol_version, 1, "protocol_version"),
        .max_msg_size = at_most(wanted.max_msg_size, reliable ? limits::message_size : limits::datagram_size,
                                "max_msg_size"),
        .max_order_raw_size = at_most(wanted.max_order_raw_size, ordered_size, "max_order_raw_size"),
        .max_order_war_size = at_most(wanted.max_order_war_size, ordered_size, "max_order_war_size"),
        .max_order_waw_size = at_most(wanted.max_order_waw_size, ordered_size, "max_order_waw_size"),
        .mem_tag_format = reliable ? or_else(wanted.mem_tag_format, all_tag_bits) : 0,
        .tx_ctx_cnt = answer_contexts(wanted.tx_ctx_cnt, wanted.rx_ctx_cnt, type, "ep_attr->tx_ctx_cnt"),
        .rx_ctx_cnt = answer_contexts(wanted.rx_ctx_cnt, wanted.tx_ctx_cnt, type, "ep_attr->rx_ctx_cnt"),
    };
}

// No mode is required. Those that EFA needs are taken when offered, so that a program meets them everywhere.
// They are no use for RMA that must be counted, which the device cannot serve.
int answer_mr_mode(int offered, std::uint64_t caps, std::uint32_t api_version) {
    if (offered == compat::mr_basic || offered == compat::mr_scalable) return offered;
    if (api_version < FI_VERSION(1, 5)) return compat::mr_scalable;
    if (caps & FI_RMA_EVENT) return caps & FI_HMEM ? offered & FI_MR_ALLOCATED : 0;  // which GPUDirect takes
    return offered & basic_mr_mode;
}

// For the program's own structure, since an empty one of ours may end before these fields.
void check_newer_fields(const fi_domain_attr& wanted, std::uint32_t api_version) {
    need(compat::domain_max_ep_auth_key.get<std::size_t>(&wanted, api_version) == 0, "max_ep_auth_key");
    need(compat::domain_max_group_id.get<std::uint32_t>(&wanted, api_version) == 0, "max_group_id");
}

void answer_domain(fi_domain_attr& answer, const fi_domain_attr& wanted, const fi_info& info,
                   std::uint32_t api_version) {
    const std::uint64_t caps = info.caps;
    const fi_ep_type type = info.ep_attr->type;
    need(wanted.control_progress <= compat::progress_control_unified, "control_progress");
    need(wanted.resource_mgmt <= FI_RM_ENABLED, "resource_mgmt");
    need(wanted.threading <= FI_THREAD_ENDPOINT, "threading");
    need(wanted.data_progress <= compat::progress_control_unified, "data_progress");
    need(wanted.av_type <= FI_AV_TABLE, "av_type");
    copy_auth_key(answer, wanted, api_version);
    answer.threading = or_else(wanted.threading, FI_THREAD_SAFE);
    answer.control_progress = or_else(wanted.control_progress, FI_PROGRESS_AUTO);
    answer.data_progress = or_else(wanted.data_progress, FI_PROGRESS_MANUAL);
    answer.resource_mgmt = FI_RM_ENABLED;
    // A program that has not asked for a table may not expect to be given one, as upstream's own tests do
    // not.
    answer.av_type = or_else(wanted.av_type, FI_AV_MAP);
    answer.mr_mode = answer_mr_mode(wanted.mr_mode, caps, api_version);
    // Only a descriptor can say that a pointer is an accelerator's.
    if (caps & FI_HMEM) {
        need(wanted.mr_mode == 0 || (wanted.mr_mode & FI_MR_HMEM), "FI_HMEM without FI_MR_HMEM");
        answer.mr_mode |= FI_MR_HMEM;
    }
    answer.mr_key_size = sizeof(std::uint64_t);
    at_most(wanted.mr_key_size, answer.mr_key_size, "mr_key_size");
    answer.cq_data_size = at_most(wanted.cq_data_size, sizeof(std::uint64_t), "cq_data_size");
    answer.cq_cnt = at_most(wanted.cq_cnt, plenty, "cq_cnt");
    answer.cntr_cnt = at_most(wanted.cntr_cnt, plenty, "cntr_cnt");
    answer.ep_cnt = at_most(wanted.ep_cnt, UINT16_MAX, "ep_cnt");
    answer.tx_ctx_cnt = at_most(wanted.tx_ctx_cnt, UINT16_MAX, "domain_attr->tx_ctx_cnt");
    answer.rx_ctx_cnt = at_most(wanted.rx_ctx_cnt, UINT16_MAX, "domain_attr->rx_ctx_cnt");
    answer.max_ep_tx_ctx = at_most(wanted.max_ep_tx_ctx, most_contexts(type), "max_ep_tx_ctx");
    answer.max_ep_rx_ctx = at_most(wanted.max_ep_rx_ctx, most_contexts(type), "max_ep_rx_ctx");
    answer.max_ep_stx_ctx = at_most(wanted.max_ep_stx_ctx, UINT16_MAX, "max_ep_stx_ctx");
    answer.max_ep_srx_ctx = at_most(wanted.max_ep_srx_ctx, UINT16_MAX, "max_ep_srx_ctx");
    answer.mr_iov_limit = at_most(wanted.mr_iov_limit, 1, "mr_iov_limit");
    answer.mr_cnt = at_most(wanted.mr_cnt, UINT32_MAX, "mr_cnt");
    answer.max_err_data = at_most(wanted.max_err_data, limits::error_data_size, "max_err_data");
    answer.caps = within(wanted.caps, of_no_side, "domain_attr->caps") | (caps & of_no_side);
    answer.tclass = answer_class(wanted.tclass);
    // The running library, not the caller, decides how large this structure is.
    compat::domain_max_cntr_value.set(&answer, fi_version(), UINT64_MAX);
    compat::domain_max_err_cntr_value.set(&answer, fi_version(), UINT64_MAX);
}

template <class Attributes>
void settle(const fi_info& endpoint, Attributes& attributes, std::uint64_t order) try {
    within(attributes.caps, endpoint.caps | FI_NAMED_RX_CTX | FI_FENCE | FI_MULTI_RECV, "caps");
    attributes = answer_side(attributes, endpoint, order);
} catch (const Error& error) {
    refuse(FI_EINVAL, "a context cannot have more than its endpoint: ", error.what());
}

}  // namespace

InfoPointer answer_hints(fi_ep_type type, const fi_info* given, std::uint32_t api_version) {
    InfoPointer info(fi_allocinfo(), fi_freeinfo);
    if (!info) throw std::bad_alloc();
    const fi_info& hints = or_empty(given);
    const fi_ep_attr& endpoint = or_empty(hints.ep_attr);
    need((endpoint.type == FI_EP_UNSPEC || endpoint.type == type) && type <= FI_EP_RDM, "ep_attr->type");

    const std::uint64_t order = answer_order(hints, type);
    answer_endpoint(*info->ep_attr, endpoint, type, order);
    copy_auth_key(*info->ep_attr, endpoint, api_version);
    info->caps = answer_caps(hints, *info->ep_attr, api_version);
    *info->tx_attr = answer_side(or_empty(hints.tx_attr), *info, order);
    *info->rx_attr = answer_side(or_empty(hints.rx_attr), *info, order);
    if (hints.domain_attr) check_newer_fields(*hints.domain_attr, api_version);
    answer_domain(*info->domain_attr, or_empty(hints.domain_attr), *info, api_version);
    return info;
}

InfoPointer validated(const fi_info& info, std::uint32_t api_version) try {
    return answer_hints(or_else(required(info.ep_attr, "ep_attr").type, FI_EP_RDM), &info, api_version);
} catch (const Error& error) {
    refuse(FI_EINVAL, "the fi_info does not describe an endpoint of srd: ", error.what());
}

void settle_context(const fi_info& endpoint, fi_tx_attr& attributes) {
    settle(endpoint, attributes, endpoint.tx_attr->msg_order);
}

void settle_context(const fi_info& endpoint, fi_rx_attr& attributes) {
    settle(endpoint, attributes, endpoint.rx_attr->msg_order);
}

}  // namespace srd::api
