#include "api/hints.hpp"

#include "api/auth_key.hpp"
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
constexpr std::uint64_t transmit_caps =
    message_caps | remote_caps | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_TRIGGER | FI_HMEM;

constexpr std::uint64_t datagram_caps = FI_MSG | message_directions | domain_caps | FI_SOURCE | FI_MULTI_RECV;
constexpr std::uint64_t rdm_caps =
    datagram_caps | (transmit_caps & ~FI_HMEM) | remote_directions | FI_DIRECTED_RECV | FI_RMA_EVENT;
// They change what completions or descriptors mean, so only a program that names them gets them.
constexpr std::uint64_t caps_on_request = FI_SOURCE_ERR | FI_AV_USER_ID | FI_HMEM;

constexpr std::uint64_t rdm_order =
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

std::uint64_t answer_caps(std::uint64_t wanted, std::uint64_t offered) {
    if (!(wanted & (message_caps | remote_caps)))
        wanted |= wanted ? offered & (message_caps | remote_caps) : offered;
    // A program that names no direction wants them all.
    if ((wanted & message_caps) && !(wanted & message_directions)) wanted |= message_directions;
    if ((wanted & remote_caps) && !(wanted & remote_directions)) wanted |= remote_directions;
    need(!(wanted & FI_SOURCE_ERR) || (wanted & FI_SOURCE), "FI_SOURCE_ERR without FI_SOURCE");
    return wanted | domain_caps;
}

void answer_queues(fi_info& info, const fi_tx_attr& tx, const fi_rx_attr& rx, std::uint64_t order) {
    constexpr std::uint64_t shared = message_caps | remote_caps | FI_TRIGGER | FI_HMEM;
    const std::uint64_t receive_caps = ~(transmit_caps | domain_caps | FI_AV_USER_ID) | shared;
    within(tx.msg_order | rx.msg_order, order, "msg_order");
    need(tx.comp_order == 0 && rx.comp_order == 0, "comp_order");
    at_most(std::max(tx.size, rx.size), limits::queue_size, "size");
    *info.tx_attr = {
        .caps = info.caps & transmit_caps,
        .op_flags = within(tx.op_flags, limits::transmit_defaults, "tx_attr->op_flags"),
        .msg_order = order,
        .inject_size =
            at_most(tx.inject_size, std::min(limits::inject_size, info.ep_attr->max_msg_size), "inject_size"),
        .size = std::max(tx.size, limits::default_queue_size),
        .iov_limit = at_most(tx.iov_limit, limits::iov_count, "tx_attr->iov_limit"),
        .rma_iov_limit = at_most(tx.rma_iov_limit, limits::rma_iov_count, "rma_iov_limit"),
    };
    *info.rx_attr = {
        .caps = info.caps & receive_caps,
        .op_flags = within(rx.op_flags, limits::receive_defaults, "rx_attr->op_flags"),
        .msg_order = order,
        .size = std::max(rx.size, limits::default_queue_size),
        .iov_limit = at_most(rx.iov_limit, limits::iov_count, "rx_attr->iov_limit"),
    };
}

template <class Attributes>
void copy_auth_key(Attributes& answer, const Attributes& wanted, std::uint32_t api_version) {
    need(api_version < FI_VERSION(1, 5) || wanted.auth_key_size <= JobKey::max_size, "auth_key_size");
    // A program may give the size now and the key later.
    const Bytes key = wanted.auth_key ? auth_key_of(wanted, api_version) : Bytes();
    if (key.empty()) return;
    answer.auth_key = static_cast<std::uint8_t*>(heap_copy(key.data(), key.size()));
    answer.auth_key_size = key.size();
}

void answer_endpoint(fi_ep_attr& answer, const fi_ep_attr& wanted, fi_ep_type type) {
    need(wanted.type == FI_EP_UNSPEC || wanted.type == type, "ep_attr->type");
    need(wanted.protocol == FI_PROTO_UNSPEC || wanted.protocol == protocol, "protocol");

    const bool reliable = type == FI_EP_RDM;
    const std::size_t ordered_size = reliable ? limits::atomic_size : 0;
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
        .tx_ctx_cnt = at_most(wanted.tx_ctx_cnt, 1, "ep_attr->tx_ctx_cnt"),
        .rx_ctx_cnt = at_most(wanted.rx_ctx_cnt, 1, "ep_attr->rx_ctx_cnt"),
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

void answer_domain(fi_domain_attr& answer, const fi_domain_attr& wanted, std::uint64_t caps,
                   std::uint32_t api_version) {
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
        need(wanted.mr_mode & FI_MR_HMEM, "FI_HMEM without FI_MR_HMEM");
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
    answer.max_ep_tx_ctx = at_most(wanted.max_ep_tx_ctx, 1, "max_ep_tx_ctx");
    answer.max_ep_rx_ctx = at_most(wanted.max_ep_rx_ctx, 1, "max_ep_rx_ctx");
    answer.max_ep_stx_ctx = at_most(wanted.max_ep_stx_ctx, 0, "max_ep_stx_ctx");
    answer.max_ep_srx_ctx = at_most(wanted.max_ep_srx_ctx, 0, "max_ep_srx_ctx");
    answer.mr_iov_limit = at_most(wanted.mr_iov_limit, 1, "mr_iov_limit");
    answer.mr_cnt = at_most(wanted.mr_cnt, UINT32_MAX, "mr_cnt");
    answer.max_err_data = at_most(wanted.max_err_data, limits::error_data_size, "max_err_data");
    answer.caps = within(wanted.caps, domain_caps | FI_AV_USER_ID, "domain_attr->caps") |
                  (caps & (domain_caps | FI_AV_USER_ID));
    // The running library, not the caller, decides how large this structure is.
    compat::domain_max_cntr_value.set(&answer, fi_version(), UINT64_MAX);
    compat::domain_max_err_cntr_value.set(&answer, fi_version(), UINT64_MAX);
}

}  // namespace

void* heap_copy(const void* source, std::size_t size) {
    void* copy = std::malloc(size);
    if (!copy) throw std::bad_alloc();
    return std::memcpy(copy, source, size);
}

InfoPointer answer_hints(fi_ep_type type, const fi_info* given, std::uint32_t api_version) {
    InfoPointer info(fi_allocinfo(), fi_freeinfo);
    if (!info) throw std::bad_alloc();
    const fi_info& hints = or_empty(given);
    const fi_tx_attr& tx = or_empty(hints.tx_attr);
    const fi_rx_attr& rx = or_empty(hints.rx_attr);
    const bool reliable = type == FI_EP_RDM;

    answer_endpoint(*info->ep_attr, or_empty(hints.ep_attr), type);
    copy_auth_key(*info->ep_attr, or_empty(hints.ep_attr), api_version);
    const std::uint64_t offered = reliable ? rdm_caps : datagram_caps;
    const std::uint64_t directed = reliable && api_version >= FI_VERSION(2, 0)
                                       ? compat::tagged_directed_recv | compat::exact_directed_recv
                                       : 0;
    const std::uint64_t possible = offered | caps_on_request | directed;
    info->caps = answer_caps(within(hints.caps, possible, "caps"), offered) |
                 within(tx.caps | rx.caps, possible, "tx_attr->caps or rx_attr->caps");
    answer_queues(*info, tx, rx, reliable ? rdm_order : 0);
    answer_domain(*info->domain_attr, or_empty(hints.domain_attr), info->caps, api_version);
    // A class is advice, which only EFA takes, and only that of low latency.
    info->domain_attr->tclass = or_empty(hints.domain_attr).tclass;
    info->tx_attr->tclass = tx.tclass != FI_TC_UNSPEC ? tx.tclass : info->domain_attr->tclass;
    return info;
}

}  // namespace srd::api
