// Work in progress: a program's request, or our part in a peer's RMA.
#pragma once

#include "base/list.hpp"
#include "base/pool.hpp"
#include "device/shm/fetch_policy.hpp"
#include "memory/staging.hpp"
#include "memory/stash.hpp"
#include "rdm/request.hpp"

namespace srd::rdm {

struct Channel;
struct Receive;
struct Queued;     // in the queue that its Stage names
struct OfChannel;  // ends with the channel

enum class Role : std::uint8_t { send, write, read, atomic, receive, serve_write, serve_read };

constexpr bool is_initiator(Role role) { return role <= Role::atomic; }
constexpr bool is_server(Role role) { return role >= Role::serve_write; }

enum class Stage : std::uint8_t {
    matched,      // a receive that has just taken a message
    waiting,      // Channel::requests: nothing has been sent
    paused,       // Channel::paused
    segmenting,   // the front of Channel::requests
    unconfirmed,  // Channel::unconfirmed: sent, and not known to be delivered
    announced,    // awaits the peer's pull or done
    pushing,      // Channel::pushes
    assembling,   // Channel::assembling: awaits segments
    fetching,     // a sink: in Channel::fetches, or awaiting what it has asked for
    direct,       // the device is doing it all by RDMA
};

struct Operation : Hook<Queued>, Hook<OfChannel> {
    Operation(Role role, Stage stage, const Request& from) : role(role), stage(stage), request(from.copy()) {}

    Role role;
    Stage stage;
    Status status = Status::ok;
    bool ending = false;                       // with `status`, once its RDMA has
    std::optional<FetchPolicy::Method> timed;  // a fetch that the channel's policy is timing
    Request request;
    Channel* channel = nullptr;

    std::uint64_t length = 0;       // of the whole payload, which may be more than the buffers take
    std::uint64_t next = 0;         // the bytes that this side has yet to send, take or ask for...
    std::uint64_t end = 0;          // ...end here
    std::uint64_t missing = 0;      // bytes that a fetching sink lacks
    std::uint64_t copying = 0;      // bytes from `next` on that RDMA is moving
    PoolId partner = PoolId::none;  // the peer's side of the transfer
    Window exposed;                 // our buffers, to the peer
    Window remote;                  // the peer's, to us, from byte `remote_start` of the payload on
    std::uint64_t remote_start = 0;
    std::uint64_t order = 0;    // a send's Ticket
    Receive* parent = nullptr;  // the multi-receive buffer that this is a slice of

    Staging staging;
    Atomic atomic;
    RemoteRanges ranges;
    Stash stash;  // an inject's payload, or an atomic's operands

    std::size_t wanted() const { return std::min<std::size_t>(length, request.buffers.size()); }
    const std::byte* next_address() const { return request.buffers.contiguous_at(next).data(); }
    // A sink carries on after a failed copy, so that the transfer still ends on both sides.
    void take(std::size_t offset, Bytes payload) {
        if (!staging.write(request.buffers, offset, payload, wanted())) status = Status::local_access;
    }
    bool is_long() const { return length > 4 * KiB; }
    bool is_source() const { return role == Role::send || role == Role::write || role == Role::serve_read; }
};

}  // namespace srd::rdm
