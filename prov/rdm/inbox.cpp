#include "rdm/inbox.hpp"

#include "base/log.hpp"
#include "rdm/assembly.hpp"
#include "rdm/rendezvous.hpp"

namespace srd::rdm {
namespace {

using wire::Throttle;

constexpr std::size_t messages_for_any_peer = 1024;

}  // namespace

void Inbox::on_message(const wire::Header& header, Bytes body) {
    const auto head = wire::Message::read(header, body);
    const bool eager = !(head.flags & wire::rendezvous);
    if (eager) channel().expect_segments(head.length - body.size());
    Receive* const receive = receiver_.find_receive(head, channel().peer());
    if (!receive) return hold(head, body);
    if (eager && body.size() == head.length)
        return send_receipt(head.id,
                            receiver_.deliver(receiver_.take(*receive, head), body, channel().peer()));
    reserve();
    begin(head, receiver_.take(*receive, head), body);
}

void Inbox::begin(const wire::Message& head, const Receiver::Match& match, Bytes payload) {
    const bool eager = !(head.flags & wire::rendezvous);
    const Incoming client{*this, match.buffers.size(), match.parent, eager ? head.id : PoolId::none};
    if (eager) return transfers_.open<Assembly>(match.report, match.buffers, client).begin(payload);
    transfers_.open<Sink>(match.report, match.buffers, client).begin(head.id, head.window);
}

void Inbox::Incoming::finish(const Report& report, Status status) const {
    inbox.receiver_.finish(report, capacity, parent, status, inbox.channel().peer());
    inbox.send_receipt(receipt, status);
}

void Inbox::send_receipt(PoolId message, Status status) {
    if (message != PoolId::none) channel().reply(wire::Receipt{message}, wire::for_peer(status));
}

void Inbox::hold(const wire::Message& head, Bytes payload) {
    const bool eager = !(head.flags & wire::rendezvous);
    const std::size_t size = eager ? head.length : 0;
    // Credit that is given after a throttle is heard after it, so a peer can overrun one by its window at
    // most.
    if (throttle_ == Throttle::pause_messages || (throttles() && size > Stash::inline_size)) {
        unheeded_ += Credit::cost(size);
        wire::require(unheeded_ <= Credit::most_in_use, "the peer ignores a throttle");
    }
    Unexpected& message = receiver_.hold(head, channel().peer());
    message.inbox = this;
    unexpected_.push_back(message);
    if (eager) {
        storing_ = true;
        on_segment(payload);
    }
    if (receiver_.unexpected_bytes() > channel().context().settings.unexpected_bytes ||
        receiver_.unexpected_messages() > Receiver::max_unexpected_messages)
        adjust_throttle();
}

void Inbox::on_segment(Bytes payload) {
    Unexpected& message = *unexpected_.back();
    copy_bytes(message.payload.bytes().data() + message.stored, payload.data(), payload.size());
    message.stored += static_cast<std::uint32_t>(payload.size());
    if (message.stored < message.head.length) return;
    storing_ = false;
    if (message.head.flags & wire::receipt_on_match) return;
    send_receipt(message.head.id, Status::ok);
    message.inbox = nullptr;
    unexpected_.remove(message);
}

void Inbox::on_matched(Unexpected& message, const Receiver::Match& match) {
    if (unexpected_.back() == &message) storing_ = false;
    begin(message.head, match, message.payload.bytes().first(message.stored));
    channel().link().ring_doorbell();
    channel().context().activity.wake_soon();
}

// A limit that has been passed holds until usage has halved, so that the level does not flutter.
void Inbox::adjust_throttle() {
    Context& context = channel().context();
    const Peer& peer = channel().peer();
    const auto over = [&](std::size_t used, std::size_t limit, Throttle level) {
        return used > (throttle_ >= level ? limit / 2 : limit);
    };
    Throttle level = Throttle::none;
    if (over(receiver_.unexpected_bytes(), context.settings.unexpected_bytes, Throttle::keep_payloads))
        level = Throttle::keep_payloads;
    if (over(receiver_.unexpected_messages(), Receiver::max_unexpected_messages, Throttle::pause_messages) &&
        over(peer.unexpected, messages_for_any_peer, Throttle::pause_messages))
        level = Throttle::pause_messages;
    if (level == throttle_ || channel().failed()) return;

    if (!throttles()) {
        ++context.stats.peers_throttled;
        receiver_.throttling().push_back(*this);
    }
    if (level == Throttle::none) unlink();
    if (level == Throttle::pause_messages) {
        ++context.stats.peers_paused;
        log::warn(peer.address.place(), " has sent ", peer.unexpected,
                  " messages that no receive matches; it must wait until receives are posted");
    }
    if (level > throttle_) unheeded_ = 0;
    throttle_ = level;
    channel().signal(wire::Kind::throttle, static_cast<std::uint16_t>(level));
    context.activity.wake_soon();
}

void Inbox::end_all(Status status) {
    storing_ = false;
    while (Unexpected* message = unexpected_.pop_front()) {
        message->status = message->stored == message->head.length ? Status::ok : status;
        message->inbox = nullptr;
    }
}

}  // namespace srd::rdm
