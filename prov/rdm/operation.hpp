// Work in progress: a program's request, or our part in a peer's RMA.
#pragma once

#include "base/list.hpp"
#include "base/pool.hpp"
#include "memory/stash.hpp"
#include "rdm/request.hpp"

namespace srd::rdm {

struct Channel;
struct Queued;     // in the queue that its Stage names
struct OfChannel;  // ends with the channel

enum class Role : std::uint8_t { send, write, read, atomic, receive, serve_write, serve_read };

constexpr bool is_initiator(Role role) { return role <= Role::atomic; }
constexpr bool is_server(Role role) { return role >= Role::serve_write; }

enum class Stage : std::uint8_t {
    posted,       // a receive, in the Matcher
    waiting,      // Channel::requests: nothing has been sent
    paused,       // Channel::paused
    segmenting,   // the front of Channel::requests
    unconfirmed,  // Channel::unconfirmed: sent, and not known to be delivered
    announced,    // awaits the peer's pull or done
    pushing,      // Channel::pushes
    assembling,   // Channel::assembling: awaits segments
    fetching,     // Channel::fetches
    pulling,      // awaits data packets
    retired,      // a multi-receive buffer that takes no more messages
};

struct Operation : Hook<Queued>, Hook<OfChannel> {
    Operation(Role role, Stage stage, const Request& request) : role(role), stage(stage), request(request) {}

    Role role;
    Stage stage;
    Status status = Status::ok;
    Request request;
    Channel* channel = nullptr;

    std::uint64_t length = 0;       // of the whole payload, which may be more than the buffers take
    std::uint64_t moved = 0;        // bytes so far
    std::uint64_t goal = 0;         // where `moved` stops
    PoolId partner = PoolId::none;  // the peer's side of the transfer
    Window window;                  // a source's own, or for a sink the peer's
    std::uint64_t order = 0;        // a receive's place among those posted, or a send's Ticket

    // A multi-receive buffer hands a slice to one child for each message.
    Operation* parent = nullptr;
    std::size_t children = 0;

    Atomic atomic;
    RemoteRanges ranges;
    Stash stash;  // an inject's payload, or an atomic's operands

    bool is_source() const { return role == Role::send || role == Role::write || role == Role::serve_read; }
};

}  // namespace srd::rdm
