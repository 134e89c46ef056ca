// Messages that come before their receive, and the flow control that bounds them.
//
// Past the budget for payloads, senders are asked to keep theirs and send only envelopes. Past a far larger
// number of envelopes, the peers that hold many are asked to pause. RMA, replies and other peers still pass.
#include "base/log.hpp"
#include "rdm/endpoint.hpp"

namespace srd::rdm {
namespace {

using wire::Throttle;

constexpr std::size_t max_envelopes = 200'000;
constexpr std::size_t envelopes_for_any_peer = 1024;

// Credit that is given after a throttle is heard after it, so a peer can overrun one by its window at most.
void check_restraint(Channel& channel, std::size_t payload) {
    if (channel.asked_of_peer == Throttle::none ||
        (channel.asked_of_peer == Throttle::keep_payloads && payload <= Stash::inline_size))
        return;
    channel.unheeded += Credit::cost(payload);
    wire::require(channel.unheeded <= Credit::most_in_use, "the peer ignores a throttle");
}

}  // namespace

void Endpoint::store(Channel& channel, const Arrival& arrival, Bytes payload) {
    // The sender of a datagram cannot be asked to hold back.
    if (channel.link->abilities().lossy &&
        (stats_.unexpected_bytes + arrival.length > settings_.unexpected_bytes ||
         unexpected_count_ >= max_envelopes))
        return;
    const bool eager = !(arrival.flags & wire::rendezvous);
    check_restraint(channel, eager ? arrival.length : 0);
    Unexpected& message = unexpected_.create(arrival, channel.peer);
    ++channel.peer.unexpected;
    ++unexpected_count_;
    try {
        if (eager) stats_.unexpected_bytes += message.payload.allocate(stash_pool_, arrival.length).size();
        matcher_for(arrival.flags & wire::tagged).add(message);
    } catch (...) {
        discard(message);
        throw;
    }
    ++stats_.unexpected_messages;
    message.channel = &channel;
    channel.unexpected.push_back(message);
    if (eager) store_more(channel, message, payload);
    if (stats_.unexpected_bytes > settings_.unexpected_bytes || unexpected_count_ > max_envelopes)
        adjust_throttle(channel);
}

void Endpoint::store_more(Channel& channel, Unexpected& message, Bytes payload) {
    Arrival& arrival = message.arrival;
    wire::require(payload.size() <= arrival.length - message.stored, "a message is longer than it said");
    copy_bytes(message.payload.bytes().data() + message.stored, payload.data(), payload.size());
    message.stored += payload.size();
    channel.storing = message.stored < arrival.length ? &message : nullptr;
    if (channel.storing || (arrival.flags & wire::done_on_match)) return;

    if (arrival.sender != PoolId::none) send_done(channel, arrival.sender, Status::ok);
    message.channel = nullptr;
    channel.unexpected.remove(message);
}

void Endpoint::discard(Unexpected& message) {
    Peer& peer = message.peer;
    stats_.unexpected_bytes -= message.payload.bytes().size();
    --unexpected_count_;
    --peer.unexpected;
    unexpected_.destroy(message);
    peers_.forget_if_unused(peer);
    for (Channel& channel : throttled_) adjust_throttle(channel);
}

// A limit that has been passed holds until usage has halved, so that the level does not flutter.
void Endpoint::adjust_throttle(Channel& channel) {
    const Throttle before = channel.asked_of_peer;
    const auto over = [&](std::size_t used, std::size_t limit, Throttle level) {
        return used > (before >= level ? limit / 2 : limit);
    };
    Throttle level = Throttle::none;
    if (over(stats_.unexpected_bytes, settings_.unexpected_bytes, Throttle::keep_payloads))
        level = Throttle::keep_payloads;
    if (over(unexpected_count_, max_envelopes, Throttle::pause_messages) &&
        over(channel.peer.unexpected, envelopes_for_any_peer, Throttle::pause_messages))
        level = Throttle::pause_messages;
    if (level == before || channel.broken != Status::ok || channel.link->abilities().lossy) return;

    if (before == Throttle::none) {
        ++stats_.peers_throttled;
        throttled_.push_back(channel);
    }
    if (level == Throttle::none) throttled_.remove(channel);
    if (level == Throttle::pause_messages) {
        ++stats_.peers_paused;
        log::warn(channel.peer.address.place(), " has sent ", channel.peer.unexpected,
                  " messages that no receive matches; it must wait until receives are posted");
    }
    if (level > before) channel.unheeded = 0;
    channel.asked_of_peer = level;
    reply(channel, {.kind = wire::Kind::throttle,
                    .detail = static_cast<std::uint16_t>(level),
                    .number = channel.next_number++});
    attention_.rouse();
}

}  // namespace srd::rdm
