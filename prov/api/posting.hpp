// The checks and defaults that every data-transfer call shares, between its arguments and the protocol.
#pragma once

#include <rdma/fi_trigger.h>

#include "api/endpoint.hpp"
#include "rdm/endpoint.hpp"

namespace srd::api {

// One call on an endpoint, and where its operation flags come from.
class Call {
public:
    // A call with no flags argument takes the endpoint's defaults.
    static Call plain(fid_ep* handle, std::uint64_t extra_flags = 0) {
        return {handle, Style::plain, extra_flags};
    }
    // An inject makes an entry only if it fails.
    static Call inject(fid_ep* handle, std::uint64_t extra_flags = 0) {
        return {handle, Style::inject, extra_flags};
    }
    static Call with_flags(fid_ep* handle, std::uint64_t flags) { return {handle, Style::with_flags, flags}; }
    static Call deferred(fid_ep* handle, std::uint64_t flags, const fi_deferred_work& work) {
        return {handle, Style::with_flags, flags, &work};
    }

    static bool may_send(std::size_t /*size*/) { return true; }
    // A receive into null as one of no bytes, since upstream's fi_shared_ctx posts those.
    bool takes_null() const { return handle_.setup().is_connected(); }
    bool has_flag(std::uint64_t flags) const { return flags_ & flags; }
    void** heed(void** descriptors, std::size_t count) const {
        return handle_.descriptor_arrays().heed(descriptors, count);
    }

    // Only with FI_MR_HMEM do descriptors say what memory a buffer is.
    void inspect(Buffers& buffers) const {
        buffers.trust_owners(handle_.setup().trusts_descriptors());
        if (!handle_.setup().has_accelerators()) [[likely]]
            return;
        buffers.find_accelerator();
        if (!handle_.setup().permits_cuda() && buffers.need_driver()) refuse_driver();
    }

    // `request` has its kind, peer, context and buffers. Gives 0 or -FI_EAGAIN.
    template <class Request>
    ssize_t post(Request& request) const {
        inspect(request.buffers);
        complete(request);
        if (request.flags & (FI_MULTI_RECV | FI_DISCARD)) check_special_receive(request);
        if (work_ || (request.flags & FI_TRIGGER)) return arm({request});
        const auto worker = handle_.lock();
        rdm::Endpoint& core = handle_.setup().core();
        bool accepted = true;
        if constexpr (std::is_same_v<Request, rdm::RemoteRequest>)
            accepted = core.access(request);
        else if (request.kind & FI_SEND)
            accepted = core.send(request);
        else
            core.receive(request);
        // Some programs try again without reading a queue.
        if (!accepted) worker->progress(core);
        return accepted ? 0 : -FI_EAGAIN;
    }

private:
    friend class QuickCall;
    friend class SharedCall;

    enum class Style { plain, inject, with_flags };
    static constexpr std::uint64_t kinds = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;

    Call(fid_ep* handle, Style style, std::uint64_t flags, const fi_deferred_work* work = nullptr)
        : handle_(EndpointHandle::from(handle)), style_(style), flags_(flags), work_(work) {}

    // Inlined into each quick call, where the kind and the style are constants.
    [[gnu::always_inline]] void complete(rdm::Request& request) const {
        const EndpointSetup& endpoint = handle_.setup();
        const std::uint64_t kind = request.kind;
        const EndpointSetup::Side side = kind & FI_RECV ? EndpointSetup::receive : EndpointSetup::transmit;
        if ((handle_.caps() & kind) != kind || !(endpoint.usable_caps(side) & kind & ~kinds)) [[unlikely]]
            refuse_kind(handle_, kind);

        // FI_INJECT means nothing to a read, and FI_MULTI_RECV nothing to a tagged receive.
        const std::uint64_t inapplicable =
            (kind == (FI_RMA | FI_READ) ? FI_INJECT : 0) | (kind & FI_TAGGED ? FI_MULTI_RECV : 0);
        std::uint64_t flags = flags_;
        if (style_ == Style::with_flags) allow_only(flags, allowed_flags(kind));
        if (style_ == Style::plain) flags |= handle_.default_flags(side) & ~inapplicable;
        if (style_ == Style::inject)
            flags |=
                FI_INJECT | (counter_for(kind) ? handle_.default_flags(side) & limits::completion_levels : 0);
        else if (!work_)
            flags |= endpoint.forced_flags(side);
        request.flags = flags;
        request.counter = counter_for(kind);

        if (side == EndpointSetup::receive) {
            const bool claims = (flags & (FI_CLAIM | FI_PEEK)) == FI_CLAIM;
            if (!(endpoint.directed_kinds() & kind) || claims) request.peer = FI_ADDR_UNSPEC;
            return;
        }
        if (style_ == Style::with_flags && (kind & FI_SEND) && (flags & FI_FENCE) &&
            (flags & FI_MATCH_COMPLETE))
            refuse(FI_EBADFLAGS, "a fence cannot wait for earlier sends to be matched");
        if (rarely(endpoint.is_connected())) request.peer = 0;
        const std::size_t limit =
            std::min(flags & FI_INJECT ? limits::inject_size : SIZE_MAX, endpoint.max_message_size());
        if (request.buffers.size() > limit) [[unlikely]]
            refuse(FI_EMSGSIZE, "the operation takes at most ", limit, " bytes, and was given ",
                   request.buffers.size());
    }

    static constexpr std::uint64_t allowed_flags(std::uint64_t kind) {
        constexpr std::uint64_t always = FI_COMPLETION | FI_MORE | FI_TRIGGER;
        if (kind & FI_RECV)
            return always | FI_TRANSMIT_COMPLETE |
                   (kind & FI_TAGGED ? FI_PEEK | FI_CLAIM | FI_DISCARD : FI_MULTI_RECV);
        const std::uint64_t carries_data = kind == (FI_RMA | FI_READ) ? 0 : FI_INJECT | FI_REMOTE_CQ_DATA;
        return always | FI_FENCE | limits::completion_levels | carries_data;
    }

    rdm::Counter* counter_for(std::uint64_t kind) const {
        return handle_.setup().counter(kind & FI_SEND   ? EndpointSetup::sends
                                       : kind & FI_RECV ? EndpointSetup::receives
                                       : kind & FI_READ ? EndpointSetup::reads
                                                        : EndpointSetup::writes);
    }

    static void check_special_receive(const rdm::Request& request);
    [[noreturn, gnu::noinline]] static void refuse_kind(const EndpointHandle& handle, std::uint64_t kind);
    [[noreturn]] static void refuse_driver();
    ssize_t arm(rdm::RemoteRequest request) const;

    EndpointHandle& handle_;
    Style style_;
    std::uint64_t flags_;
    const fi_deferred_work* work_;
};

// The same call, tried the quick way (rdm::Way).
class QuickCall {
public:
    static QuickCall plain(fid_ep* handle, std::uint64_t extra_flags = 0) {
        return QuickCall(Call::plain(handle, extra_flags));
    }
    static QuickCall inject(fid_ep* handle, std::uint64_t extra_flags = 0) {
        return QuickCall(Call::inject(handle, extra_flags));
    }

    static bool may_send(std::size_t size) { return size < long_payload_size; }
    void inspect(Buffers& buffers) const { buffers.trust_owners(gate().trusts_descriptors); }

    // These give 0 or `declined`. A message's flags are constants here, so that every test of them goes.
    [[gnu::always_inline]] ssize_t post(rdm::Request& request) const {
        const bool receives = request.kind & FI_RECV, injects = call_.style_ == Call::Style::inject;
        if (!((receives  ? gate().receives
               : injects ? gate().injects
                         : gate().sends) &
              request.kind)) [[unlikely]]
            return declined;
        request.flags = call_.flags_ | (injects ? FI_INJECT : FI_COMPLETION);
        if (receives) request.peer |= gate().undirected;
        return attempt(request);
    }
    [[gnu::always_inline]] ssize_t post(rdm::RemoteRequest& request) const {
        if (!gate().accesses) [[unlikely]]
            return declined;
        call_.complete(request);
        return request.flags & FI_TRIGGER ? declined : attempt(request);
    }

private:
    explicit QuickCall(const Call& call) : call_(call) {}

    const EndpointHandle::Gate& gate() const { return call_.handle_.gate(); }

    [[gnu::always_inline]] ssize_t attempt(auto& request) const {
        inspect(request.buffers);
        progress::QuickLock lock(call_.handle_.worker());
        if (!lock) [[unlikely]]
            return declined;
        rdm::Endpoint& core = *gate().core;
        const bool posted = request.kind & FI_RECV ? core.try_receive(request) : core.try_send(request);
        // Only a counter can have deferred a job.
        posted&& request.counter ? lock.leave() : lock.leave_with_no_job();
        if (!posted) [[unlikely]]
            return declined;
        return 0;
    }

    Call call_;
};

// A receive on a shared context. The endpoint whose message takes it decides how it is reported.
class SharedCall {
public:
    static SharedCall plain(fid_ep* handle) { return {handle, std::nullopt}; }
    static SharedCall with_flags(fid_ep* handle, std::uint64_t flags) { return {handle, flags}; }

    static bool may_send(std::size_t /*size*/) { return false; }
    static bool takes_null() { return true; }
    bool has_flag(std::uint64_t flags) const { return flags_.value_or(0) & flags; }
    void** heed(void** descriptors, std::size_t count) const {
        return context_.descriptor_arrays().heed(descriptors, count);
    }
    ssize_t post(rdm::Request& request) const;

private:
    SharedCall(fid_ep* handle, std::optional<std::uint64_t> flags)
        : context_(SharedReceiveContext::from(handle)), flags_(flags) {}

    SharedReceiveContext& context_;
    std::optional<std::uint64_t> flags_;
};

inline void add_part(Buffers& buffers, const void* start, std::size_t size, void* const* descriptors) {
    if ((rarely(!start) && size > 0) || size > limits::message_size - buffers.size()) [[unlikely]]
        refuse(start ? FI_EMSGSIZE : FI_EINVAL, "a buffer of ", size, " bytes is null or too long");
    const void* const descriptor = descriptors ? descriptors[buffers.count()] : nullptr;
    buffers.add({static_cast<std::byte*>(const_cast<void*>(start)), size,
                 static_cast<const MemoryOwner*>(descriptor)});
}

// One of the program's arrays of at most `limit` parts.
template <class Part>
std::span<const Part> parts_of(const Part* parts, std::size_t count, std::size_t limit = limits::iov_count) {
    if (count > limit || (!parts && count > 0)) [[unlikely]]
        refuse(FI_EINVAL, "a vector of ", count, " parts is null or over the limit of ", limit);
    return {parts, count};
}

inline void add_parts(Buffers& buffers, const iovec* parts, void* const* descriptors, std::size_t count) {
    for (const iovec& part : parts_of(parts, count))
        add_part(buffers, part.iov_base, part.iov_len, descriptors);
}

}  // namespace srd::api
