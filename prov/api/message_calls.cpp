// fi_msg(3) and fi_tagged(3).
#include "api/message_calls.hpp"

namespace srd::api {
namespace {

using std::size_t, std::uint64_t;

struct MessageArguments {
    fi_addr_t peer;
    void* context = nullptr;
    uint64_t tag = 0;
    uint64_t ignore = 0;
    uint64_t data = 0;
};

ssize_t post(const auto& call, uint64_t kind, const iovec* parts, void* const* descriptors, size_t count,
             const MessageArguments& message) {
    // Not by braces, with which GCC clears every unused part, by a string store that waits for all earlier
    // ones.
    rdm::Request request;
    request.kind = kind;
    request.peer = message.peer;
    request.context = message.context;
    request.tag = message.tag;
    request.ignore = message.ignore;
    request.data = message.data;
    add_parts(request.buffers, parts, descriptors, count);
    return call.post(request);
}

ssize_t post_vector(const auto& call, uint64_t kind, const iovec* parts, void** descriptors, size_t count,
                    const MessageArguments& message) {
    return post(call, kind, parts, call.heed(descriptors, count), count, message);
}

ssize_t post_one(const auto& call, uint64_t kind, const void* buffer, size_t size, void* descriptor,
                 const MessageArguments& message) {
    if ((kind & FI_SEND) && !call.may_send(size)) return declined;
    if ((kind & FI_RECV) && rarely(!buffer) && size > 0) {
        if constexpr (requires { call.takes_null(); })
            size = call.takes_null() ? 0 : size;
        else
            return declined;
    }
    const iovec part{const_cast<void*>(buffer), size};
    return post(call, kind, &part, &descriptor, 1, message);
}

constexpr uint64_t untagged_send = FI_MSG | FI_SEND, untagged_receive = FI_MSG | FI_RECV;
constexpr uint64_t tagged_send = FI_TAGGED | FI_SEND, tagged_receive = FI_TAGGED | FI_RECV;

template <class AnyCall>
ssize_t recv(fid_ep* ep, void* buffer, size_t size, void* descriptor, fi_addr_t peer, void* context) {
    return post_one(AnyCall::plain(ep), untagged_receive, buffer, size, descriptor, {peer, context});
}
template <class AnyCall>
ssize_t recvv(fid_ep* ep, const iovec* parts, void** descriptors, size_t count, fi_addr_t peer,
              void* context) {
    return post_vector(AnyCall::plain(ep), untagged_receive, parts, descriptors, count, {peer, context});
}
template <class AnyCall>
ssize_t send(fid_ep* ep, const void* buffer, size_t size, void* descriptor, fi_addr_t peer, void* context) {
    return post_one(AnyCall::plain(ep), untagged_send, buffer, size, descriptor, {peer, context});
}
ssize_t sendv(fid_ep* ep, const iovec* parts, void** descriptors, size_t count, fi_addr_t peer,
              void* context) {
    return post_vector(Call::plain(ep), untagged_send, parts, descriptors, count, {peer, context});
}
template <class AnyCall>
ssize_t inject(fid_ep* ep, const void* buffer, size_t size, fi_addr_t peer) {
    return post_one(AnyCall::inject(ep), untagged_send, buffer, size, nullptr, {peer});
}
template <class AnyCall>
ssize_t senddata(fid_ep* ep, const void* buffer, size_t size, void* descriptor, uint64_t data, fi_addr_t peer,
                 void* context) {
    return post_one(AnyCall::plain(ep, FI_REMOTE_CQ_DATA), untagged_send, buffer, size, descriptor,
                    {.peer = peer, .context = context, .data = data});
}
template <class AnyCall>
ssize_t injectdata(fid_ep* ep, const void* buffer, size_t size, uint64_t data, fi_addr_t peer) {
    return post_one(AnyCall::inject(ep, FI_REMOTE_CQ_DATA), untagged_send, buffer, size, nullptr,
                    {.peer = peer, .data = data});
}

template <class AnyCall>
ssize_t trecv(fid_ep* ep, void* buffer, size_t size, void* descriptor, fi_addr_t peer, uint64_t tag,
              uint64_t ignore, void* context) {
    return post_one(AnyCall::plain(ep), tagged_receive, buffer, size, descriptor,
                    {peer, context, tag, ignore});
}
template <class AnyCall>
ssize_t trecvv(fid_ep* ep, const iovec* parts, void** descriptors, size_t count, fi_addr_t peer, uint64_t tag,
               uint64_t ignore, void* context) {
    return post_vector(AnyCall::plain(ep), tagged_receive, parts, descriptors, count,
                       {peer, context, tag, ignore});
}
template <class AnyCall>
ssize_t tsend(fid_ep* ep, const void* buffer, size_t size, void* descriptor, fi_addr_t peer, uint64_t tag,
              void* context) {
    return post_one(AnyCall::plain(ep), tagged_send, buffer, size, descriptor, {peer, context, tag});
}
ssize_t tsendv(fid_ep* ep, const iovec* parts, void** descriptors, size_t count, fi_addr_t peer, uint64_t tag,
               void* context) {
    return post_vector(Call::plain(ep), tagged_send, parts, descriptors, count, {peer, context, tag});
}
template <class AnyCall>
ssize_t tinject(fid_ep* ep, const void* buffer, size_t size, fi_addr_t peer, uint64_t tag) {
    return post_one(AnyCall::inject(ep), tagged_send, buffer, size, nullptr, {.peer = peer, .tag = tag});
}
template <class AnyCall>
ssize_t tsenddata(fid_ep* ep, const void* buffer, size_t size, void* descriptor, uint64_t data,
                  fi_addr_t peer, uint64_t tag, void* context) {
    return post_one(AnyCall::plain(ep, FI_REMOTE_CQ_DATA), tagged_send, buffer, size, descriptor,
                    {.peer = peer, .context = context, .tag = tag, .data = data});
}
template <class AnyCall>
ssize_t tinjectdata(fid_ep* ep, const void* buffer, size_t size, uint64_t data, fi_addr_t peer,
                    uint64_t tag) {
    return post_one(AnyCall::inject(ep, FI_REMOTE_CQ_DATA), tagged_send, buffer, size, nullptr,
                    {.peer = peer, .tag = tag, .data = data});
}

ssize_t post_described(const auto& call, uint64_t direction, const fi_msg& message) {
    const uint64_t data = direction == FI_SEND ? message.data : 0;
    return post_vector(call, FI_MSG | direction, message.msg_iov, message.desc, message.iov_count,
                       {message.addr, message.context, 0, 0, data});
}

ssize_t post_described(const auto& call, uint64_t direction, const fi_msg_tagged& message) {
    const uint64_t data = direction == FI_SEND ? message.data : 0;
    // A probe takes no bytes, and programs leave its buffers unset.
    const size_t count = direction == FI_RECV && call.has_flag(FI_PEEK | FI_DISCARD) ? 0 : message.iov_count;
    return post_vector(call, FI_TAGGED | direction, message.msg_iov, message.desc, count,
                       {message.addr, message.context, message.tag, message.ignore, data});
}

template <class Message, uint64_t direction, class AnyCall = Call>
ssize_t with_flags(fid_ep* ep, const Message* message, uint64_t flags) {
    return post_described(AnyCall::with_flags(ep, flags), direction, required(message, "msg"));
}

}  // namespace

ssize_t post_message(const Call& call, uint64_t direction, const fi_msg& message) {
    return post_described(call, direction, message);
}

ssize_t post_message(const Call& call, uint64_t direction, const fi_msg_tagged& message) {
    return post_described(call, direction, message);
}

constinit fi_ops_msg shared_message_ops{
    .size = sizeof(fi_ops_msg),
    .recv = guarded_quick<recv<SharedCall>>,
    .recvv = guarded_quick<recvv<SharedCall>>,
    .recvmsg = guarded_quick<with_flags<fi_msg, FI_RECV, SharedCall>>,
    .send = unsupported,
    .sendv = unsupported,
    .sendmsg = unsupported,
    .inject = unsupported,
    .senddata = unsupported,
    .injectdata = unsupported,
};

constinit fi_ops_tagged shared_tagged_ops{
    .size = sizeof(fi_ops_tagged),
    .recv = guarded_quick<trecv<SharedCall>>,
    .recvv = guarded_quick<trecvv<SharedCall>>,
    .recvmsg = guarded_quick<with_flags<fi_msg_tagged, FI_RECV, SharedCall>>,
    .send = unsupported,
    .sendv = unsupported,
    .sendmsg = unsupported,
    .inject = unsupported,
    .senddata = unsupported,
    .injectdata = unsupported,
};

constinit fi_ops_msg message_ops{
    .size = sizeof(fi_ops_msg),
    .recv = guarded_both<recv<QuickCall>, recv<Call>>,
    .recvv = guarded_quick<recvv<Call>>,
    .recvmsg = guarded_quick<with_flags<fi_msg, FI_RECV>>,
    .send = guarded_both<send<QuickCall>, send<Call>>,
    .sendv = guarded_quick<sendv>,
    .sendmsg = guarded_quick<with_flags<fi_msg, FI_SEND>>,
    .inject = guarded_both<inject<QuickCall>, inject<Call>>,
    .senddata = guarded_both<senddata<QuickCall>, senddata<Call>>,
    .injectdata = guarded_both<injectdata<QuickCall>, injectdata<Call>>,
};

constinit fi_ops_tagged tagged_ops{
    .size = sizeof(fi_ops_tagged),
    .recv = guarded_both<trecv<QuickCall>, trecv<Call>>,
    .recvv = guarded_quick<trecvv<Call>>,
    .recvmsg = guarded_quick<with_flags<fi_msg_tagged, FI_RECV>>,
    .send = guarded_both<tsend<QuickCall>, tsend<Call>>,
    .sendv = guarded_quick<tsendv>,
    .sendmsg = guarded_quick<with_flags<fi_msg_tagged, FI_SEND>>,
    .inject = guarded_both<tinject<QuickCall>, tinject<Call>>,
    .senddata = guarded_both<tsenddata<QuickCall>, tsenddata<Call>>,
    .injectdata = guarded_both<tinjectdata<QuickCall>, tinjectdata<Call>>,
};

}  // namespace srd::api
