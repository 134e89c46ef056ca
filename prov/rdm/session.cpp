#include "rdm/session.hpp"

#include "base/log.hpp"
#include "rdm/census.hpp"
#include "rdm/overseer.hpp"

namespace srd::rdm {

Session::Session(Shared& shared, Peer& peer, Link& link)
    : Channel(shared.context, peer, link),
      transfers_(shared.transfers, *this),
      sender_(shared.requests, transfers_),
      inbox_(shared.receiver, transfers_),
      target_(shared.regions, transfers_) {
    link.owner = this;
}

[[gnu::always_inline]] inline void Session::dispatch(const wire::Header& header, Bytes body) {
    using wire::Kind;
    switch (header.kind) {
    case Kind::message: return inbox_.on_message(header, body);
    case Kind::write:
    case Kind::atomic:
        if (header.flags & wire::has_data) [[unlikely]]
            inbox_.mind_queue();
        return header.kind == Kind::write ? target_.on_write(header, body) : target_.on_atomic(header, body);
    case Kind::read: target_.on_read(header, body); return pump();
    case Kind::segment: return transfers_.on_segment(body) ? void() : inbox_.on_segment(body);
    case Kind::answer: return sender_.on_answer(Status{header.detail}, body);
    case Kind::receipt: return sender_.on_receipt(Status{header.detail}, body);
    case Kind::throttle: sender_.on_throttle(wire::Throttle{header.detail}); return pump();
    case Kind::farewell: return inbox_.on_farewell();
    case Kind::credit: on_credit(header.detail != 0); return pump();
    case Kind::pull: transfers_.on_packet(header, body); return pump();
    case Kind::offer:
    case Kind::data:
    case Kind::written:
    case Kind::done: return transfers_.on_packet(header, body);
    case Kind::ping: return unsent_replies() == 0 ? signal(Kind::pong) : void();
    case Kind::pong: return header.flags & wire::no_memory ? note_short_peer() : void();
    case Kind::notice: return on_notice(header, body);
    }
    throw wire::Violation{"a packet is of no known kind"};
}

[[gnu::always_inline]] inline void Session::handle(const wire::Header& header, Bytes packet) try {
    dispatch(header, packet.subspan(sizeof header));
} catch (const wire::NotNow&) {
    put_back(header, packet.size());
    throw;
}

// The quick way in, for the usual kinds of packet when they are next in order. If these give false they have
// changed nothing.
template <Way way>
[[gnu::always_inline]] inline bool Session::try_take_message(Receiver& receiver, Bytes packet) {
    const std::optional<wire::Message> head = wire::Message::read_whole(packet);
    if (!head || head->number != expected_number() ||
        !receiver.try_deliver<way>(*head, packet.last(head->length), peer())) [[unlikely]]
        return false;
    take_next(packet.size());
    return true;
}

[[gnu::always_inline]] inline bool Session::try_take(Bytes packet) {
    using wire::Kind;
    Bytes body = packet;
    const auto header = wire::expect<wire::Header>(body);
    if (!takes_quickly() || header.number != expected_number()) return false;
    if (header.kind == Kind::message) return try_take_message<Way::full>(inbox_.receiver(), packet);
    if (header.kind == Kind::answer) {
        sender_.on_answer(Status{header.detail}, body);
        take_next_answer();
        return true;
    }
    const bool taken = header.kind == Kind::write
                           ? target_.try_write(header, body)
                           : header.kind == Kind::atomic && target_.try_atomic(header, body);
    if (taken) take_next(packet.size());
    return taken;
}

bool Session::on_packet(Bytes packet) try {
    liveness_.on_heard();
    if (!try_take(packet)) take_packet(packet);
    if (needs_draining()) drain(packet);
    return true;
} catch (...) {
    return on_exception();
}

bool Session::try_take_from_ring(Bytes packet) noexcept try { return try_take(packet); } catch (...) {
    on_exception();
    return false;
}

unsigned Session::on_ring(RingReader& ring, std::size_t span) {
    if (!takes_quickly()) return 0;
    Receiver& receiver = inbox_.receiver();
    const std::uint32_t first = expected_number();
    unsigned others = 0;
    ring.take_plain(
        span, [&](Bytes packet) __attribute__((always_inline)) {
            return !rarely(!try_take_message<Way::quick>(receiver, packet)) ||
                   (try_take_from_ring(packet) && ++others);
        });
    const unsigned taken = expected_number() - first;
    if (taken == 0) return 0;
    if (taken > others) receiver.after_quick_deliveries(taken - others);
    liveness_.on_heard();
    try {
        if (rarely(needs_draining())) drain({});  // of credit alone, since nothing has come early
    } catch (...) {
        on_exception();
    }
    return taken;
}

void Session::take_packet(Bytes packet) {
    Bytes body = packet;
    const auto header = wire::expect<wire::Header>(body);
    if (admit(header, packet)) handle(header, packet);
}

// If an early packet finds no memory, the one that filled the gap before it is refused in its place. The peer
// then takes neither for delivered.
void Session::drain(Bytes cause) try {
    if (!is_taking()) return;
    for (Bytes packet; !(packet = next_early()).empty();) {
        Bytes body = packet;
        handle(wire::expect<wire::Header>(body), packet);
    }
    flush();
} catch (const wire::NotNow&) {
    await_repeat(wire::expect<wire::Header>(cause));
    throw;
}

bool Session::on_exception() try { throw; } catch (const wire::NotNow&) {
    liveness_.on_refused();
    return false;
} catch (const wire::Violation& violation) {
    if (!is_taking()) return true;
    log::warn(peer().address.place(), " broke the protocol: ", violation.what);
    ++context().stats.protocol_violations;
    fail(Status::bad_response);
    stop_taking();
    return true;
} catch (const std::bad_alloc&) {
    fail(Status::internal_error);
    return true;
}

bool Session::on_immediate(const Immediate& immediate) try {
    if (context().reporter.is_too_early(true)) return false;
    inbox_.mind_queue();
    wire::or_come_again([this] { context().reporter.admit(); });
    context().reporter.served({.kind = FI_RMA | FI_REMOTE_WRITE,
                               .flags = FI_REMOTE_CQ_DATA,
                               .length = immediate.length,
                               .data = immediate.data},
                              immediate.source_is_known ? peer() : Peer{});
    return true;
} catch (...) {
    return on_exception();
}

void Session::on_notice(const wire::Header& header, Bytes data) {
    wire::require(context().overseer && data.size() <= wire::max_notice_size, "a notice is out of place");
    if (context().closing || failed()) return;
    try {
        context().overseer->on_notice(context().peers.name_of(peer()), wire::Notice{header.detail}, data);
    } catch (const std::bad_alloc&) {
        fail(Status::internal_error);
    }
}

void Session::notify(wire::Notice notice, Bytes data) {
    signal(wire::Kind::notice, static_cast<std::uint16_t>(notice), data);
    if (!failed()) link().ring_doorbell();
    context().activity.wake_soon();
}

void Session::on_advance() {
    liveness_.on_advance();
    sender_.on_advance();
    transfers_.resume();
    pump();
}

// The peer may be waiting for a sign of life too, and have no memory for a ping.
void Session::on_alive() {
    liveness_.on_heard();
    liveness_.on_peer_short();
    note_short_peer();
}

// A closing endpoint has no queue to report to.
void Session::tell_of_injects(const char* what, const char* why) try {
    log::tell_user(concat("srd: closing, and ", to_string(peer().address.place()), what, why));
} catch (const std::bad_alloc&) {
    log::warn(peer().address.place(), what, why);
}

void Session::say_farewell() {
    if (sender_.say_farewell() && sender_.owes_injects())
        tell_of_injects(" has not taken all that was injected: ", "it must post receives, or free memory");
}

void Session::note_short_peer() {
    if (context().closing && sender_.owes_injects()) context().injects_wait_for_memory = true;
}

void Session::on_rdma_done(PoolId token, Status status) {
    if (status == Status::ok) liveness_.on_heard();
    transfers_.on_rdma_done(token, status);
}

// Replies go first, then requests in order, then pushes.
void Session::pump() {
    if (sender_.pump() && !transfers_.empty()) transfers_.push();
}

void Session::take_turn() {
    if (failed()) return end(false);
    target_.send_owed_answer();
    transfers_.resume();
    pump();
    link().ring_doorbell();
}

void Session::on_failure(Status status) {
    fail(status);
    end(true);
}

void Session::end(bool link_failed) {
    if (has_link() && !link_failed && is_taking() && !link().seal())
        return transfers_.resume();  // until a tick
    stop_taking();
    if (has_link() && !link_failed && !recall_all()) return wake();
    if (has_link() && !context().closing) explain_failure();
    if (context().closing && failure() != Status::no_destination && failure() != Status::remote_abort &&
        sender_.owes_injects())
        tell_of_injects(" may not have got all that was injected: ", srd::describe(failure()).cause);
    transfers_.end_all(failure(), link_failed);
    sender_.end_all(failure());
    inbox_.end_all(failure());
    if (has_link() && !link_failed) {
        if (!transfers_.empty()) return;
        link().close();
    }
    set_link(nullptr);
}

void Session::explain_failure() {
    const bool never_met = !liveness_.reached();
    const bool by_network = failure() == Status::unreachable || failure() == Status::unresponsive ||
                            (never_met && failure() == Status::no_destination);
    context().reporter.explain(
        peer(), [&](const Gid& gid) { return by_network ? link().trouble_at(gid) : Trouble::none; });
    const bool is_busy = !(sender_.idle() && transfers_.empty()) && !transfers_.is_settling();
    if (is_busy || (context().overseer && never_met && failure() != Status::flushed))
        context().reporter.tell_of_failure(peer(), failure());
}

void Session::move_to(Link& link) {
    link.owner = this;
    set_link(&link);
    wake();  // it may be up already
}

bool Session::peer_may_live() const {
    return failure() == Status::internal_error || failure() == Status::local_access ||
           (failure() == Status::remote_abort && liveness_.reached());
}

bool Session::depends_on_peer() {
    if (failed() || !sender_.idle() || !transfers_.empty() || inbox_.is_storing() || unsent_replies() > 0 ||
        withholds_credit() || starved() || liveness_.in_doubt())
        return true;
    // A closing endpoint has forgotten the sends that only the link still has.
    if (context().closing) return has_link() && !link().delivered(link().take_ticket(Urgency::relaxed));
    return context().overseer || sheds_datagrams() || inbox_.is_awaited();
}

void Session::tick() {
    if (failed()) return wake();
    liveness_.count_stall(context().settings, sender_.waits_for_link());
    liveness_.tick(*this, depends_on_peer());
    if (sheds_datagrams()) sender_.shed();
    const bool was_starved = end_starvation();
    if (was_starved) inbox_.adjust_throttle();
    if (was_starved || sender_.backlog(FI_SEND) > 0) wake();  // that too may have been short of memory
}

bool Session::check_on_stranger() {
    if (failed() || peer().inserted() || link().abilities().sees_death) return false;
    liveness_.doubt(*this);
    wake();
    return true;
}

bool Session::abandon(std::uint64_t directions) {
    const bool transmits = directions & FI_SEND;
    if (transmits) sender_.begin_closing();
    wake();
    return transfers_.abandon(directions) && (!transmits || (!sender_.is_amid_request() && recall()));
}

void Session::begin_closing() {
    sender_.begin_closing();
    transfers_.begin_closing();
    inbox_.begin_closing();
    wake();
}

bool Session::owes_delivery() {
    return transfers_.is_settling() || (!failed() && (unsent_replies() > 0 || sender_.owes_delivery()));
}

void Session::describe(Census& census) {
    if (!has_link()) return;
    census.add_link(peer(), link().health(),
                    {.carries_requests = peer().session == this,
                     .reached = liveness_.reached(),
                     .silence = liveness_.silence(context().settings),
                     .throttled_by_peer = sender_.throttled(),
                     .throttling_peer = inbox_.throttles()});
    transfers_.describe(census);
    sender_.describe(census);
}

}  // namespace srd::rdm
