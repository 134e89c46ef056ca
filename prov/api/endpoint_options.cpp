#include "api/endpoint_options.hpp"

namespace srd::api {
namespace {

std::optional<std::size_t> size_limit(const EndpointSetup& endpoint, int name) {
    switch (name) {
    case compat::max_msg_size:
    case compat::max_tagged_size:
    case compat::max_rma_size: return endpoint.max_message_size();
    case compat::inject_msg_size:
    case compat::inject_tagged_size:
    case compat::inject_rma_size: return std::min(limits::inject_size, endpoint.max_message_size());
    case compat::max_atomic_size:
    case compat::inject_atomic_size: return limits::atomic_size;
    default: return std::nullopt;
    }
}

}  // namespace

void get_option(EndpointSetup& endpoint, int level, int name, void* buffer, std::size_t* size) {
    if (level != FI_OPT_ENDPOINT) refuse_option(level, name);
    const progress::WorkerLock worker(endpoint.worker());
    if (name == FI_OPT_MIN_MULTI_RECV) return give_option(endpoint.core().min_multi_receive(), buffer, size);
    if (name == compat::cuda_api_permitted)
        return give_option(endpoint.permits_cuda() && !endpoint.domain().accelerators().overridden(), buffer,
                           size);
    if (name == compat::shared_memory_permitted)
        return give_option(endpoint.uses_shared_memory(), buffer, size);
    if (name == compat::efa_emulated_read || name == compat::efa_emulated_write) {
        const Direction access = name == compat::efa_emulated_read ? Direction::read : Direction::write;
        return give_option(!endpoint.domain().device().serves(access), buffer, size);
    }
    if (name == FI_OPT_CM_DATA_SIZE && endpoint.is_connected())
        return give_option(limits::connection_data_size, buffer, size);
    if (name == compat::efa_emulated_atomics) return give_option(true, buffer, size);
    if (const std::optional<std::size_t> limit = size_limit(endpoint, name))
        return give_option(endpoint.size_limits[name - compat::max_msg_size].value_or(*limit), buffer, size);
    refuse_option(level, name);
}

void set_option(EndpointSetup& endpoint, int level, int name, const void* buffer, std::size_t size) {
    if (level != FI_OPT_ENDPOINT) refuse_option(level, name);
    const progress::WorkerLock worker(endpoint.worker());
    if (name == FI_OPT_MIN_MULTI_RECV) {
        endpoint.core().set_min_multi_receive(take_option<std::size_t>(buffer, size));
    } else if (name == compat::cuda_api_permitted) {
        endpoint.permit_cuda(take_option<bool>(buffer, size));
    } else if (name == compat::efa_sends_in_order_128) {
        if (take_option<bool>(buffer, size))
            refuse(FI_EOPNOTSUPP,
                   "a message may be copied, and then its blocks of 128 bytes land in no order");
    } else if (name == compat::efa_writes_in_order_128) {
        endpoint.order_blocks(take_option<bool>(buffer, size));
    } else if (name == compat::shared_memory_permitted) {
        endpoint.permit_shared_memory(take_option<bool>(buffer, size));
    } else if (const std::optional<std::size_t> limit = size_limit(endpoint, name)) {
        const auto lower = take_option<std::size_t>(buffer, size);
        if (lower > *limit) refuse(FI_EINVAL, "the option cannot exceed ", *limit);
        endpoint.size_limits[name - compat::max_msg_size] = lower;
    } else {
        refuse_option(level, name);
    }
}

}  // namespace srd::api
