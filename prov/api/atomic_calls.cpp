// fi_atomic(3).
#include "api/atomic_calls.hpp"

#include "api/rma_calls.hpp"

namespace srd::api {
namespace {

using rdm::AtomicForm;
using std::size_t, std::uint64_t;

void add_elements(Buffers& buffers, Elements elements, size_t element_size) {
    for (const fi_ioc& part : parts_of(elements.parts, elements.count)) {
        if (part.count > limits::atomic_size ||
            part.count * element_size > limits::atomic_size - buffers.size())
            refuse(FI_EMSGSIZE, "an atomic takes at most ", limits::atomic_size / element_size,
                   " elements of this type");
        add_part(buffers, part.addr, part.count * element_size, elements.descriptors);
    }
}

rdm::RemoteRequest atomic_request(const auto& call, AtomicForm form, const fi_msg_atomic& message,
                                  Elements results, Elements compares) {
    const rdm::Atomic atomic{message.datatype, message.op};
    if (!atomic.valid(form))
        refuse(FI_EOPNOTSUPP, "atomic operation ", atomic.op, " on datatype ", atomic.datatype,
               " is not supported in this call");
    const size_t element_size = atomic.element_size();
    const bool fetching = form != AtomicForm::base;

    rdm::RemoteRequest request = remote_request(FI_ATOMIC | (fetching ? FI_READ : FI_WRITE), message);
    request.atomic = atomic;
    if (atomic.modifies())
        add_elements(request.buffers, {message.msg_iov, message.desc, message.iov_count}, element_size);
    if (atomic.compares()) add_elements(request.compares, compares, element_size);
    if (fetching) add_elements(request.results, results, element_size);

    call.inspect(request.compares);
    call.inspect(request.results);

    const size_t length = atomic.modifies() ? request.buffers.size() : request.results.size();
    if ((fetching && request.results.size() != length) ||
        (atomic.compares() && request.compares.size() != length))
        refuse(FI_EINVAL, "the operands, compare values and results differ in count");
    add_ranges(request.ranges, message.rma_iov, message.rma_iov_count, length, element_size);
    return request;
}

struct AtomicTarget {
    fi_addr_t peer;
    uint64_t address;
    uint64_t key;
    fi_datatype datatype;
    fi_op op;
    void* context;
};

ssize_t post(const auto& call, AtomicForm form, const AtomicTarget& target, Elements operands,
             Elements results = {}, Elements compares = {}) {
    const fi_rma_ioc range{target.address, SIZE_MAX, target.key};
    const fi_msg_atomic message{
        operands.parts, operands.descriptors, operands.count, target.peer, &range, 1, target.datatype,
        target.op,      target.context};
    rdm::RemoteRequest request = atomic_request(call, form, message, results, compares);
    return call.post(request);
}

Elements heeded(const Call& call, Elements elements) {
    return {elements.parts, call.heed(elements.descriptors, elements.count), elements.count};
}

ssize_t post_vectors(fid_ep* ep, AtomicForm form, const AtomicTarget& target, Elements operands,
                     Elements results = {}, Elements compares = {}) {
    const Call call = Call::plain(ep);
    return post(call, form, target, heeded(call, operands), heeded(call, results), heeded(call, compares));
}

// An array in one part.
class Array {
public:
    Array(const void* start, size_t count, void* descriptor)
        : part_{const_cast<void*>(start), count}, descriptor_(descriptor) {}
    operator Elements() && { return {&part_, &descriptor_, 1}; }

private:
    fi_ioc part_;
    void* descriptor_;
};

template <class AnyCall>
ssize_t atomic_write(fid_ep* ep, const void* operands, size_t count, void* descriptor, fi_addr_t peer,
                     uint64_t address, uint64_t key, fi_datatype datatype, fi_op op, void* context) {
    return post(AnyCall::plain(ep), AtomicForm::base, {peer, address, key, datatype, op, context},
                Array(operands, count, descriptor));
}
ssize_t atomic_writev(fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count, fi_addr_t peer,
                      uint64_t address, uint64_t key, fi_datatype datatype, fi_op op, void* context) {
    return post_vectors(ep, AtomicForm::base, {peer, address, key, datatype, op, context},
                        {operands, descriptors, count});
}
ssize_t atomic_writemsg(fid_ep* ep, const fi_msg_atomic* message, uint64_t flags) {
    return post_atomic(Call::with_flags(ep, flags), AtomicForm::base, required(message, "msg"));
}
template <class AnyCall>
ssize_t atomic_inject(fid_ep* ep, const void* operands, size_t count, fi_addr_t peer, uint64_t address,
                      uint64_t key, fi_datatype datatype, fi_op op) {
    return post(AnyCall::inject(ep), AtomicForm::base, {peer, address, key, datatype, op, nullptr},
                Array(operands, count, nullptr));
}

template <class AnyCall>
ssize_t fetch(fid_ep* ep, const void* operands, size_t count, void* descriptor, void* results,
              void* result_descriptor, fi_addr_t peer, uint64_t address, uint64_t key, fi_datatype datatype,
              fi_op op, void* context) {
    return post(AnyCall::plain(ep), AtomicForm::fetch, {peer, address, key, datatype, op, context},
                Array(operands, count, descriptor), Array(results, count, result_descriptor));
}
ssize_t fetchv(fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count, fi_ioc* results,
               void** result_descriptors, size_t result_count, fi_addr_t peer, uint64_t address, uint64_t key,
               fi_datatype datatype, fi_op op, void* context) {
    return post_vectors(ep, AtomicForm::fetch, {peer, address, key, datatype, op, context},
                        {operands, descriptors, count}, {results, result_descriptors, result_count});
}
ssize_t fetchmsg(fid_ep* ep, const fi_msg_atomic* message, fi_ioc* results, void** result_descriptors,
                 size_t result_count, uint64_t flags) {
    return post_atomic(Call::with_flags(ep, flags), AtomicForm::fetch, required(message, "msg"),
                       {results, result_descriptors, result_count});
}

template <class AnyCall>
ssize_t compare(fid_ep* ep, const void* operands, size_t count, void* descriptor, const void* compares,
                void* compare_descriptor, void* results, void* result_descriptor, fi_addr_t peer,
                uint64_t address, uint64_t key, fi_datatype datatype, fi_op op, void* context) {
    return post(AnyCall::plain(ep), AtomicForm::compare, {peer, address, key, datatype, op, context},
                Array(operands, count, descriptor), Array(results, count, result_descriptor),
                Array(compares, count, compare_descriptor));
}
ssize_t comparev(fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count, const fi_ioc* compares,
                 void** compare_descriptors, size_t compare_count, fi_ioc* results, void** result_descriptors,
                 size_t result_count, fi_addr_t peer, uint64_t address, uint64_t key, fi_datatype datatype,
                 fi_op op, void* context) {
    return post_vectors(ep, AtomicForm::compare, {peer, address, key, datatype, op, context},
                        {operands, descriptors, count}, {results, result_descriptors, result_count},
                        {compares, compare_descriptors, compare_count});
}
ssize_t comparemsg(fid_ep* ep, const fi_msg_atomic* message, const fi_ioc* compares,
                   void** compare_descriptors, size_t compare_count, fi_ioc* results,
                   void** result_descriptors, size_t result_count, uint64_t flags) {
    return post_atomic(Call::with_flags(ep, flags), AtomicForm::compare, required(message, "msg"),
                       {results, result_descriptors, result_count},
                       {compares, compare_descriptors, compare_count});
}

// Programs ask this of every pair, so a no is an answer and is not logged.
template <AtomicForm form>
int valid(fid_ep* ep, fi_datatype datatype, fi_op op, size_t* count) {
    const rdm::Atomic atomic{datatype, op};
    const EndpointHandle* const handle = EndpointHandle::try_from(&ep->fid);
    if (!atomic.valid(form) || (handle && handle->setup().is_datagram())) return -FI_EOPNOTSUPP;
    if (count) *count = limits::atomic_size / atomic.element_size();
    return 0;
}

}  // namespace

ssize_t post_atomic(const Call& call, AtomicForm form, const fi_msg_atomic& message, Elements results,
                    Elements compares) {
    fi_msg_atomic operands = message;
    operands.desc = call.heed(message.desc, message.iov_count);
    rdm::RemoteRequest request =
        atomic_request(call, form, operands, heeded(call, results), heeded(call, compares));
    return call.post(request);
}

int query_atomic(fid_domain*, fi_datatype datatype, fi_op op, fi_atomic_attr* attributes, uint64_t flags) {
    if (flags & FI_TAGGED) return -FI_EOPNOTSUPP;
    allow_only(flags, flags & FI_FETCH_ATOMIC ? FI_FETCH_ATOMIC : FI_COMPARE_ATOMIC);
    const rdm::Atomic atomic{datatype, op};
    if (!atomic.valid(flags == 0                 ? AtomicForm::base
                      : flags == FI_FETCH_ATOMIC ? AtomicForm::fetch
                                                 : AtomicForm::compare))
        return -FI_EOPNOTSUPP;
    if (attributes) *attributes = {limits::atomic_size / atomic.element_size(), atomic.element_size()};
    return 0;
}

constinit fi_ops_atomic atomic_ops{
    .size = sizeof(fi_ops_atomic),
    .write = guarded_both<atomic_write<QuickCall>, atomic_write<Call>>,
    .writev = guarded_quick<atomic_writev>,
    .writemsg = guarded_quick<atomic_writemsg>,
    .inject = guarded_both<atomic_inject<QuickCall>, atomic_inject<Call>>,
    .readwrite = guarded_both<fetch<QuickCall>, fetch<Call>>,
    .readwritev = guarded_quick<fetchv>,
    .readwritemsg = guarded_quick<fetchmsg>,
    .compwrite = guarded_both<compare<QuickCall>, compare<Call>>,
    .compwritev = guarded_quick<comparev>,
    .compwritemsg = guarded_quick<comparemsg>,
    .writevalid = guarded<valid<AtomicForm::base>>,
    .readwritevalid = guarded<valid<AtomicForm::fetch>>,
    .compwritevalid = guarded<valid<AtomicForm::compare>>,
};

constinit fi_ops_atomic atomic_queries{
    .size = sizeof(fi_ops_atomic),
    .write = unsupported,
    .writev = unsupported,
    .writemsg = unsupported,
    .inject = unsupported,
    .readwrite = unsupported,
    .readwritev = unsupported,
    .readwritemsg = unsupported,
    .compwrite = unsupported,
    .compwritev = unsupported,
    .compwritemsg = unsupported,
    .writevalid = guarded<valid<AtomicForm::base>>,
    .readwritevalid = guarded<valid<AtomicForm::fetch>>,
    .compwritevalid = guarded<valid<AtomicForm::compare>>,
};

}  // namespace srd::api
