// How channels and their operations begin and end, and how a peer is found to be dead.
#include "base/log.hpp"
#include "device/shm/link.hpp"
#include "rdm/endpoint.hpp"

namespace srd::rdm {

// Null if no device can reach the peer.
Channel* Endpoint::connect(Peer& peer) {
    Link* const link = queue_pairs_.connect(peer.address);
    try {
        return link ? &add_channel(peer, *link) : nullptr;
    } catch (const std::bad_alloc&) {
        link->close();
        throw;
    }
}

bool Endpoint::on_accept(Link& link, const Address& address) try {
    Peer* peer = peers_.meet(address);
    if (peer)
        add_channel(*peer, link);
    else
        log::warn("refused ", address.place(), ": too many peers are not in the address vector");
    return peer;
} catch (const std::bad_alloc&) {
    return false;
}

Channel& Endpoint::add_channel(Peer& peer, Link& link) {
    auto* const rings = dynamic_cast<shm::ShmLink*>(&link);
    auto express = rings ? std::make_unique<Express>(Express{*rings}) : nullptr;
    Channel& channel = channel_pool_.create(peer, link);
    channel.express = std::move(express);
    link.owner = &channel;
    channels_.push_back(channel);
    ++peer.channels;
    if (!peer.channel) peer.channel = &channel;
    return channel;
}

void Endpoint::on_advance(Link& link) {
    Channel& channel = *static_cast<Channel*>(link.owner);
    channel.ever_heard = true;
    channel.heard |= !link.abilities().device_acknowledges;
    while (Operation* send = channel.unconfirmed.front()) {
        if (!link.delivered(Ticket{send->order})) break;
        finish(*send, Status::ok);
    }
    if (!channel.fetches.empty()) fetch(channel);
    pump(channel);
}

void Endpoint::on_failure(Link& link, Status status) { fail(*static_cast<Channel*>(link.owner), status); }

// Nothing has been sent, so the requests can simply take another way.
void Endpoint::on_declined(const QueuePair& by, Link& link) {
    Channel& channel = *static_cast<Channel*>(link.owner);
    Link* other = nullptr;
    try {
        if (channel.backlog > 0) other = queue_pairs_.connect(channel.peer.address, &by);
    } catch (const std::exception&) {
        return fail(channel, Status::internal_error);
    }
    if (!other) return fail(channel, Status::unreachable);
    other->owner = &channel;
    channel.link = other;
    channel.express.reset();
    mark_busy(channel);  // the link may be up already
}

// The link is closed already, or is about to be.
void Endpoint::fail(Channel& channel, Status status) {
    Peer& peer = channel.peer;
    if (channel.broken != Status::ok) status = channel.broken;
    if ((!channel.operations.empty() || channel.awaits_answers()) && !closing_)
        log::warn(peer.address.place(), ": ", describe(status).cause);
    channel.broken = status;
    if (owed_.channel == &channel) owed_ = {};
    fail_unanswered(channel, status);
    while (Operation* operation = channel.operations.front()) {
        operation->copying = 0;
        finish(*operation, status);
    }
    // They stay, so that a receive for a message that the program has already probed gets its error.
    while (Unexpected* message = channel.unexpected.pop_front()) {
        const bool whole = message->stored == message->arrival.length;
        message->status = whole ? Status::ok : status;
        message->channel = nullptr;
    }
    if (peer.channel == &channel) peer.channel = nullptr;
    channel_pool_.destroy(channel);
    if (--peer.channels > 0 && !peer.channel)
        peer.channel = channels_.find([&](const Channel& other) { return &other.peer == &peer; });
    peers_.forget_if_unused(peer);
}

// Fails the channel as soon as that is safe.
void Endpoint::give_up(Channel& channel, Status status) {
    if (channel.broken == Status::ok) channel.broken = status;
    mark_busy(channel);
}

void Endpoint::mark_busy(Channel& channel) {
    if (!channel.Hook<Busy>::linked()) busy_.push_back(channel);
}

bool Endpoint::tend_busy_channels() {
    List<Channel, Busy> turn;
    turn.append(busy_);
    while (Channel* channel = turn.pop_front()) {
        if (channel->broken == Status::ok) {
            fetch(*channel);
            pump(*channel);
        } else if (channel->copies == 0) {  // until then, the device is still using the program's buffers
            Link& link = *channel->link;
            fail(*channel, channel->broken);
            link.close();
        }
    }
    return true;
}

Duration Endpoint::tick_interval() const {
    return settings_.timeout == 0s ? 250ms : std::clamp<Duration>(settings_.timeout / 10, 1ms, 250ms);
}

bool Endpoint::depends_on_peers() {
    return settings_.timeout > 0s &&
           channels_.find([](const Channel& channel) { return channel.depends_on_peer(); });
}

// Silence is counted in ticks and not by the clock, so that a job which was suspended whole resumes unharmed.
// A busy peer's progress thread answers the pings.
void Endpoint::tick() {
    for (Channel& channel : channels_) {
        const bool heard = std::exchange(channel.heard, false);
        channel.ever_heard |= heard;
        const bool silent = !heard && channel.depends_on_peer() && settings_.timeout > 0s;
        channel.silence = silent ? channel.silence + tick_interval() : 0s;
        if (channel.silence > settings_.timeout) {
            give_up(channel, channel.ever_heard ? Status::unresponsive : Status::unreachable);
        } else if (silent && channel.silence % (settings_.timeout / 4) < tick_interval() &&
                   channel.ever_heard && channel.replies.empty()) {
            reply(channel, {wire::Kind::ping});
        }
    }
}

void Endpoint::join(Operation& operation, Channel& channel) {
    operation.channel = &channel;
    channel.operations.push_back(operation);
    long_transfers_ += operation.is_long();
}

// Reports the operation to whoever waits for it, here or at the peer, and releases it.
void Endpoint::finish(Operation& operation, Status status) {
    if (operation.copying > 0) [[unlikely]] {
        operation.status = status;
        if (!std::exchange(operation.ending, true)) ++ending_;
        return;
    }
    Channel& channel = *operation.channel;
    const Request& request = operation.request;
    if (status == Status::ok && !operation.is_source()) status = operation.status;
    operation.status = status;
    // A sink tells the source that it has finished. A source need only speak up when it gives up.
    const bool tell_partner =
        operation.partner != PoolId::none && (!operation.is_source() || status != Status::ok);
    if (operation.role == Role::receive) {
        end_receive(operation, status, channel.peer);
    } else if (is_server(operation.role)) {
        if (status == Status::ok)
            report_served(request, operation.ranges, !operation.is_source(), channel.peer);
    } else if (status == Status::ok) {
        reporter_.transmitted(request, operation.length);
    } else {
        reporter_.failed(request, operation.length, status, channel.peer);
    }
    if (tell_partner)
        send_done(channel, operation.partner,
                  status == Status::local_access ? Status::remote_access : status);
    release(operation);
}

void Endpoint::release(Operation& operation) {
    if (Channel* channel = operation.channel) {
        const Stage stage = operation.stage;
        const bool unstarted = stage == Stage::waiting || stage == Stage::paused;
        if (stage == Stage::paused) --channel->paused_count;
        if (unstarted || stage == Stage::segmenting) --channel->backlog;
        if (is_initiator(operation.role) && !unstarted) --channel->started;
        if (channel->started == 0 && !channel->requests.empty())
            mark_busy(*channel);  // a fence may have lifted
        if (is_server(operation.role)) {
            channel->credit.release(0);
            if (channel->credit.due()) mark_busy(*channel);
        }
        if (channel->assembling == &operation) channel->assembling = nullptr;
        if (operation.exposed)
            channel->link->withdraw(operation.exposed,
                                    operation.is_source() ? Direction::read : Direction::write);
        ending_ -= operation.ending;
        long_transfers_ -= operation.is_long();
        if (operation.timed) {
            channel->express->fetch_policy.end(*operation.timed, operation.wanted(), Clock::now());
            if (!channel->fetches.empty()) mark_busy(*channel);
        }
    }
    operations_.destroy(operation);
}

}  // namespace srd::rdm
