// An endpoint's calls that move no data: names, connections, options and cancelling.
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "api/atomic_calls.hpp"
#include "api/endpoint_options.hpp"
#include "api/names.hpp"

namespace srd::api {
namespace {

ssize_t cancel(fid* object, void* context) {
    EndpointHandle& handle = EndpointHandle::from(object);
    rdm::Endpoint& endpoint = handle.setup().core();
    if (!context || !handle.setup().started()) return 0;
    const auto cancel_posted = [&] {
        const auto worker = handle.lock();
        return endpoint.cancel(context);
    };
    // A trigger may fire meanwhile. Finding nothing is no error: the operation has completed, or will.
    if (!cancel_posted() && !handle.domain().workers().triggers().cancel(endpoint, context)) cancel_posted();
    return 0;
}

int get_endpoint_option(fid* object, int level, int name, void* buffer, std::size_t* size) {
    get_option(EndpointHandle::from(object).setup(), level, name, buffer, size);
    return 0;
}

int set_endpoint_option(fid* object, int level, int name, const void* buffer, std::size_t size) {
    set_option(EndpointHandle::from(object).setup(), level, name, buffer, size);
    return 0;
}

int get_peer(fid_ep* endpoint, void* buffer, std::size_t* size) {
    EndpointHandle& handle = EndpointHandle::from(endpoint);
    return give_name(handle.domain(), handle.connection().peer(), buffer, size);
}

int connect_to(fid_ep* endpoint, const void* name, const void* data, std::size_t size) {
    EndpointHandle& handle = EndpointHandle::from(endpoint);
    Connection& connection = handle.connection();
    const Name listener = take_name(handle.domain(), name, SIZE_MAX);
    handle.enable();
    connection.connect(listener, connection_data(data, size));
    return 0;
}

int accept_request(fid_ep* endpoint, const void* data, std::size_t size) {
    EndpointHandle& handle = EndpointHandle::from(endpoint);
    Connection& connection = handle.connection();
    handle.enable();
    connection.accept(connection_data(data, size));
    return 0;
}

int shut_down(fid_ep* endpoint, std::uint64_t flags) {
    allow_only(flags, 0);
    EndpointHandle::from(endpoint).connection().shut_down();
    return 0;
}

constinit fi_ops_msg no_message_ops{sizeof(fi_ops_msg), unsupported, unsupported, unsupported, unsupported,
                                    unsupported,        unsupported, unsupported, unsupported, unsupported};
constinit fi_ops_tagged no_tagged_ops{sizeof(fi_ops_tagged), unsupported, unsupported, unsupported,
                                      unsupported,           unsupported, unsupported, unsupported,
                                      unsupported,           unsupported};
constinit fi_ops_rma no_rma_ops{sizeof(fi_ops_rma), unsupported, unsupported, unsupported, unsupported,
                                unsupported,        unsupported, unsupported, unsupported, unsupported};

}  // namespace

void refuse_transfers(fid_ep& object) {
    object.msg = &no_message_ops;
    object.tagged = &no_tagged_ops;
    object.rma = &no_rma_ops;
    object.atomic = &atomic_queries;
    object.collective = &collective_ops;
}

constinit fi_ops_ep endpoint_ops{
    .size = sizeof(fi_ops_ep),
    .cancel = guarded<cancel>,
    .getopt = guarded<get_endpoint_option>,
    .setopt = guarded<set_endpoint_option>,
    .tx_ctx = unsupported,
    .rx_ctx = unsupported,
    .rx_size_left = unsupported,
    .tx_size_left = unsupported,
};

constinit fi_ops_cm connection_ops{
    .size = sizeof(fi_ops_cm),
    .setname = guarded<set_name<EndpointHandle>>,
    .getname = guarded<get_name<EndpointHandle>>,
    .getpeer = guarded<get_peer>,
    .connect = guarded<connect_to>,
    .listen = unsupported,
    .accept = guarded<accept_request>,
    .reject = unsupported,
    .shutdown = guarded<shut_down>,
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
