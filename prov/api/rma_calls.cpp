// fi_rma(3).
#include "api/rma_calls.hpp"

namespace srd::api {
namespace {

using std::size_t, std::uint64_t;

struct RmaTarget {
    fi_addr_t peer;
    uint64_t address;
    uint64_t key;
};

ssize_t post(const auto& call, uint64_t direction, const fi_msg_rma& message) {
    rdm::RemoteRequest request = remote_request(FI_RMA | direction, message);
    add_parts(request.buffers, message.msg_iov, message.desc, message.iov_count);
    add_ranges(request.ranges, message.rma_iov, message.rma_iov_count, request.buffers.size(), 1);
    return call.post(request);
}

ssize_t post(const auto& call, uint64_t direction, const iovec* parts, void** descriptors, size_t count,
             const RmaTarget& target, void* context, uint64_t data = 0) {
    const fi_rma_iov range{target.address, SIZE_MAX, target.key};
    return post(call, direction, {parts, descriptors, count, target.peer, &range, 1, context, data});
}

ssize_t post_one(const auto& call, uint64_t direction, const void* buffer, size_t size, void* descriptor,
                 const RmaTarget& target, void* context, uint64_t data = 0) {
    const iovec part{const_cast<void*>(buffer), size};
    return post(call, direction, &part, &descriptor, 1, target, context, data);
}

template <class AnyCall>
ssize_t rma_read(fid_ep* ep, void* buffer, size_t size, void* descriptor, fi_addr_t peer, uint64_t address,
                 uint64_t key, void* context) {
    return post_one(AnyCall::plain(ep), FI_READ, buffer, size, descriptor, {peer, address, key}, context);
}
template <class AnyCall>
ssize_t rma_write(fid_ep* ep, const void* buffer, size_t size, void* descriptor, fi_addr_t peer,
                  uint64_t address, uint64_t key, void* context) {
    return post_one(AnyCall::plain(ep), FI_WRITE, buffer, size, descriptor, {peer, address, key}, context);
}
template <class AnyCall>
ssize_t rma_inject(fid_ep* ep, const void* buffer, size_t size, fi_addr_t peer, uint64_t address,
                   uint64_t key) {
    return post_one(AnyCall::inject(ep), FI_WRITE, buffer, size, nullptr, {peer, address, key}, nullptr);
}
template <class AnyCall>
ssize_t rma_writedata(fid_ep* ep, const void* buffer, size_t size, void* descriptor, uint64_t data,
                      fi_addr_t peer, uint64_t address, uint64_t key, void* context) {
    return post_one(AnyCall::plain(ep, FI_REMOTE_CQ_DATA), FI_WRITE, buffer, size, descriptor,
                    {peer, address, key}, context, data);
}
template <class AnyCall>
ssize_t rma_injectdata(fid_ep* ep, const void* buffer, size_t size, uint64_t data, fi_addr_t peer,
                       uint64_t address, uint64_t key) {
    return post_one(AnyCall::inject(ep, FI_REMOTE_CQ_DATA), FI_WRITE, buffer, size, nullptr,
                    {peer, address, key}, nullptr, data);
}

template <uint64_t direction>
ssize_t rma_vectored(fid_ep* ep, const iovec* parts, void** descriptors, size_t count, fi_addr_t peer,
                     uint64_t address, uint64_t key, void* context) {
    const Call call = Call::plain(ep);
    return post(call, direction, parts, call.heed(descriptors, count), count, {peer, address, key}, context);
}

template <uint64_t direction>
ssize_t rma_with_flags(fid_ep* ep, const fi_msg_rma* message, uint64_t flags) {
    return post_rma(Call::with_flags(ep, flags), direction, required(message, "msg"));
}

}  // namespace

ssize_t post_rma(const Call& call, uint64_t direction, const fi_msg_rma& message) {
    fi_msg_rma heeded = message;
    heeded.desc = call.heed(message.desc, message.iov_count);
    return post(call, direction, heeded);
}

constinit fi_ops_rma rma_ops{
    .size = sizeof(fi_ops_rma),
    .read = guarded_both<rma_read<QuickCall>, rma_read<Call>>,
    .readv = guarded_quick<rma_vectored<FI_READ>>,
    .readmsg = guarded_quick<rma_with_flags<FI_READ>>,
    .write = guarded_both<rma_write<QuickCall>, rma_write<Call>>,
    .writev = guarded_quick<rma_vectored<FI_WRITE>>,
    .writemsg = guarded_quick<rma_with_flags<FI_WRITE>>,
    .inject = guarded_both<rma_inject<QuickCall>, rma_inject<Call>>,
    .writedata = guarded_both<rma_writedata<QuickCall>, rma_writedata<Call>>,
    .injectdata = guarded_both<rma_injectdata<QuickCall>, rma_injectdata<Call>>,
};

}  // namespace srd::api
