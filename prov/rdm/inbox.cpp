#include "rdm/inbox.hpp"

#include "base/log.hpp"
#include "rdm/assembly.hpp"
#include "rdm/rendezvous.hpp"

namespace srd::rdm {
namespace {

using wire::Throttle;

// For all closing peers together. It is more than the injects that an endpoint can have had them keep.
constexpr std::size_t most_after_farewells = 1024 * MiB;

}  // namespace

void Inbox::on_message(const wire::Header& header, Bytes body) {
    const auto head = wire::Message::read(header, body);
    const bool eager = !(head.flags & wire::rendezvous);
    if (eager) channel().expect_segments(head.length - body.size());
    if (head.id != PoolId::none) channel().reserve_replies();
    if (head.flags & wire::belated) return on_belated(head, body);
    Receive* const receive = receiver_.find_receive(head, channel().peer());
    if (!receive) return hold(head, body);

    const bool whole = eager && body.size() == head.length;
    wire::or_come_again([&] {
        if (!whole) reserve();
        receiver_.prepare_to_take(*receive);
    });
    if (receive->request.flags & FI_MULTI_RECV) mind_queue();
    const Receiver::Match match = receiver_.take(*receive, head);
    whole ? send_receipt(head.id, receiver_.deliver(match, body, channel().peer()))
          : begin(head, match, body);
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
    if (!eager && channel().context().closing)
        return channel().reply(wire::Done{head.id}, Status::no_destination);
    if (eager && receiver_.drops(size)) return send_receipt(head.id, Status::receiver_not_ready);
    if (lifted_) require_room_past_limits();
    Unexpected& message =
        wire::or_come_again([&]() -> Unexpected& { return receiver_.hold(head, channel().peer()); });
    message.inbox = this;
    unexpected_.push_back(message);
    if (eager) {
        storing_ = true;
        on_segment(payload);
    }
    if (throttle_ == Throttle::pause_messages || (throttles() && size > Stash::inline_size))
        count_unheeded(size);
    if (receiver_.unexpected_bytes() > channel().context().settings.unexpected_bytes ||
        receiver_.unexpected_messages() > Receiver::max_unexpected_messages)
        adjust_throttle();
}

// Credit that is given after a throttle is heard after it, so a peer can overrun one by its window at most.
void Inbox::count_unheeded(std::size_t size) {
    unheeded_ += Credit::cost(size);
    wire::require(unheeded_ <= channel().most_credit_in_use(), "the peer ignores a throttle");
}

void Inbox::require_room_past_limits() {
    const Context& context = channel().context();
    const CompletionQueue* const queue = context.reporter.receive_queue();
    const std::size_t things = receiver_.unexpected_messages() + (queue ? queue->size() : 0);
    const std::size_t held = receiver_.unexpected_bytes() + things * Credit::cost(0);
    if (held > most_after_farewells && held - most_after_farewells > context.settings.unexpected_bytes)
        throw wire::NotNow{};
}

void Inbox::on_farewell() {
    if (std::exchange(lifted_, true)) return;
    for (Unexpected& message : unexpected_) {
        if (message.head.flags & wire::rendezvous)
            receiver_.expect_payload(message);
        else if (message.stored == message.head.length && channel().can_reply())
            release(message, Status::ok);
    }
    adjust_throttle();
}

// A receive may have taken the message meanwhile, and then fetches the payload in the usual way.
void Inbox::on_belated(const wire::Message& head, Bytes payload) {
    wire::require(lifted_ && !(head.flags & wire::rendezvous), "a payload came that was not announced");
    Unexpected* const message = receiver_.find_announced(*this, head.id);
    if (!message) return;
    wire::require(message->head.length == head.length, "a payload is not as long as was announced");
    require_room_past_limits();
    wire::or_come_again([&] { receiver_.make_eager(*message); });
    channel().reply(wire::Done{std::exchange(message->head.id, PoolId::none)});
    unexpected_.push_back(*message);
    storing_ = true;
    on_segment(payload);
}

void Inbox::mind_queue() {
    const CompletionQueue* const queue = channel().context().reporter.receive_queue();
    if (!queue || !queue->is_crowded() || channel().withholds_credit() || channel().failed()) return;
    if (lifted_) return require_room_past_limits();
    ++channel().context().stats.peers_paused;
    log::warn(channel().peer().address.place(), " must wait until the completion queue is read");
    channel().withhold_credit(true);
    adjust_throttle();
}

void Inbox::on_segment(Bytes payload) {
    if (!storing_) return;  // it is of a datagram that was dropped, or a belated payload that nobody needs
    Unexpected& message = *unexpected_.back();
    copy_bytes(message.payload.bytes().data() + message.stored, payload.data(), payload.size());
    message.stored += static_cast<std::uint32_t>(payload.size());
    if (message.stored < message.head.length) return;
    storing_ = false;
    if (!(message.head.flags & wire::receipt_on_match) || lifted_) release(message, Status::ok);
}

// Tells the peer, if it waits to hear of the message, which then no longer needs the session.
void Inbox::release(Unexpected& message, Status status) {
    if (message.head.flags & wire::rendezvous) {
        channel().reply(wire::Done{message.head.id}, message.status = status);
    } else {
        send_receipt(message.head.id, status);
    }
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
        over(peer.unexpected, Receiver::messages_for_any_peer, Throttle::pause_messages))
        level = Throttle::pause_messages;
    const CompletionQueue* const queue = context.reporter.receive_queue();
    if (lifted_ || !queue || queue->has_thinned()) channel().withhold_credit(false);
    // A device's writes with data take no credit, but a peer that is throttled makes none.
    if (channel().withholds_credit()) level = std::max(level, Throttle::keep_payloads);
    if (lifted_) level = Throttle::none;
    if (level == throttle_ || !channel().can_reply()) return;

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

void Inbox::begin_closing() {
    for (Unexpected& message : unexpected_) {
        if (!channel().can_reply()) break;  // the rest fail at the goodbye
        const bool kept =
            (message.head.flags & wire::rendezvous) && message.head.length <= wire::usual_eager_size;
        if (kept || (message.head.flags & wire::receipt_on_match && message.stored == message.head.length))
            release(message, Status::no_destination);
    }
    adjust_throttle();
}

void Inbox::end_all(Status status) {
    channel().withhold_credit(false);
    storing_ = false;
    while (Unexpected* message = unexpected_.pop_front()) {
        message->status = message->stored == message->head.length ? Status::ok : status;
        message->inbox = nullptr;
    }
}

}  // namespace srd::rdm
