// An endpoint's calls that move no data: names, options and cancelling.
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>

#include "api/compat.hpp"
#include "api/endpoint.hpp"

namespace srd::api {
namespace {

ssize_t cancel(fid* object, void* context) {
    EndpointHandle& handle = EndpointHandle::from(object);
    rdm::Endpoint& endpoint = handle.setup().core();
    if (!context || !handle.setup().enabled()) return 0;
    const auto cancel_posted = [&] {
        const auto worker = handle.lock();
        return endpoint.cancel(context);
    };
    // A trigger may fire meanwhile. Finding nothing is no error: the operation has completed, or will.
    if (!cancel_posted() && !handle.domain().workers().triggers().cancel(endpoint, context)) cancel_posted();
    return 0;
}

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

template <class Value>
int give_option(Value value, void* buffer, std::size_t* size) {
    if (std::exchange(required(size, "optlen"), sizeof value) < sizeof value)
        refuse(FI_ETOOSMALL, "the option takes ", sizeof value, " bytes");
    std::memcpy(&required(static_cast<char*>(buffer), "optval"), &value, sizeof value);
    return 0;
}

template <class Value>
Value take_option(const void* buffer, std::size_t size) {
    if (size != sizeof(Value)) refuse(FI_EINVAL, "the option takes ", sizeof(Value), " bytes");
    Value value;
    std::memcpy(&value, &required(static_cast<const char*>(buffer), "optval"), sizeof value);
    return value;
}

[[noreturn]] void refuse_option(int level, int name) {
    refuse(FI_ENOPROTOOPT, "there is no option ", name, " at level ", level);
}

int get_option(fid* object, int level, int name, void* buffer, std::size_t* size) {
    EndpointHandle& handle = EndpointHandle::from(object);
    EndpointSetup& endpoint = handle.setup();
    if (level != FI_OPT_ENDPOINT) refuse_option(level, name);
    const auto worker = handle.lock();
    if (name == FI_OPT_MIN_MULTI_RECV) return give_option(endpoint.core().min_multi_receive(), buffer, size);
    if (name == compat::cuda_api_permitted)
        return give_option(endpoint.permits_cuda() && !handle.domain().accelerators().overridden(), buffer,
                           size);
    if (name == compat::shared_memory_permitted)
        return give_option(endpoint.uses_shared_memory(), buffer, size);
    if (name == compat::efa_emulated_read || name == compat::efa_emulated_write) {
        const Direction access = name == compat::efa_emulated_read ? Direction::read : Direction::write;
        return give_option(!handle.domain().device().serves(access), buffer, size);
    }
    if (name == compat::efa_emulated_atomics) return give_option(true, buffer, size);
    if (const std::optional<std::size_t> limit = size_limit(endpoint, name))
        return give_option(*limit, buffer, size);
    refuse_option(level, name);
}

int set_option(fid* object, int level, int name, const void* buffer, std::size_t size) {
    EndpointHandle& handle = EndpointHandle::from(object);
    EndpointSetup& endpoint = handle.setup();
    if (level != FI_OPT_ENDPOINT) refuse_option(level, name);
    const auto worker = handle.lock();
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
        if (!take_option<bool>(buffer, size)) endpoint.forbid_shared_memory();
    } else if (const std::optional<std::size_t> limit = size_limit(endpoint, name)) {
        // A lower limit is the program's promise, and we have no use for it.
        if (take_option<std::size_t>(buffer, size) > *limit)
            refuse(FI_EINVAL, "the option cannot exceed ", *limit);
    } else {
        refuse_option(level, name);
    }
    return 0;
}

int get_name(fid* object, void* buffer, std::size_t* size) {
    EndpointHandle& handle = EndpointHandle::from(object);
    const Address& name = handle.setup().core().address();
    return handle.domain().address_format().copy_out(name, buffer, required(size, "addrlen")) ? 0
                                                                                              : -FI_ETOOSMALL;
}

int set_name(fid* object, void* name, std::size_t size) {
    EndpointHandle& handle = EndpointHandle::from(object);
    required(static_cast<char*>(name), "addr");
    handle.setup().set_name(*handle.domain().address_format().decode_given(name, size));
    return 0;
}

}  // namespace

constinit fi_ops_ep endpoint_ops{
    .size = sizeof(fi_ops_ep),
    .cancel = guarded<cancel>,
    .getopt = guarded<get_option>,
    .setopt = guarded<set_option>,
    .tx_ctx = unsupported,
    .rx_ctx = unsupported,
    .rx_size_left = unsupported,
    .tx_size_left = unsupported,
};

constinit fi_ops_cm connection_ops{
    .size = sizeof(fi_ops_cm),
    .setname = guarded<set_name>,
    .getname = guarded<get_name>,
    .getpeer = unsupported,
    .connect = unsupported,
    .listen = unsupported,
    .accept = unsupported,
    .reject = unsupported,
    .shutdown = unsupported,
    .join = unsupported,
};

constinit fi_ops_collective collective_ops{
    .size = sizeof(fi_ops_collective),
    .barrier = unsupported,
    .broadcast = unsupported,
    .alltoall = unsupported,
    .allreduce = unsupported,
    .allgather = unsupported,
    .reduce_scatter = unsupported,
    .reduce = unsupported,
    .scatter = unsupported,
    .gather = unsupported,
    .msg = unsupported,
    .barrier2 = unsupported,
};

}  // namespace srd::api
