#include "rdm/receiver.hpp"

#include "base/error.hpp"
#include "rdm/address_log.hpp"
#include "rdm/census.hpp"
#include "rdm/inbox.hpp"

namespace srd::rdm {

Report Receiver::report_for(const Request& receive) const {
    Report report = receive.report();
    if (!sharer_) return report;
    report.flags |= sharer_->forced_flags;
    report.counter = sharer_->counter;
    return report;
}

Report Receiver::report_for(const Request& receive, const wire::Message& head) const {
    Report report = report_for(receive);
    report.length = head.length;
    report.tag = head.tag;
    if (!(head.flags & wire::has_data)) return report;
    report.flags |= FI_REMOTE_CQ_DATA;
    report.data = head.data;
    return report;
}

Unexpected* Receiver::find_message(const Request& request) {
    InlineVector<const Peer*, Name::max_contexts> senders;
    senders.push_back(request.peer == FI_ADDR_UNSPEC ? nullptr : &peers_.at(request.peer));
    if (senders[0])
        peers_.for_each_sibling(*senders[0], [&](const Peer& other) { senders.push_back(&other); });
    return messages_[(request.kind & FI_TAGGED) != 0].find(Pattern::of(request), senders);
}

// So that nothing can fail once the message has left its place.
void Receiver::prepare_to_deliver(const Unexpected& message) {
    if (sharer_ && context_.mirror) context_.mirror->catch_up();  // as other receives do when they are posted
    context_.reporter.admit_relief();
    if (message.inbox) message.inbox->reserve();
}

void Receiver::post(const Request& request) {
    if (request.flags & (FI_PEEK | FI_CLAIM)) return probe(request);
    Unexpected* const message = find_message(request);
    if (!message || (request.flags & FI_MULTI_RECV)) {
        message ? context_.reporter.admit_relief() : context_.reporter.admit();
        Receive& receive = add(request);
        if (message) offer(receive);
        return;
    }
    prepare_to_deliver(*message);
    ++posts_;
    messages_[(request.kind & FI_TAGGED) != 0].remove(*message);
    deliver_unexpected(*message, {report_for(request, message->head), request.buffers});
}

void Receiver::share(SharedReceives& shared, std::uint64_t forced_flags, Tally* counter) {
    sharer_ = std::make_unique<Sharer>(shared, *this, forced_flags, counter);
}

bool Receiver::offer(Receive& receive) {
    const bool is_multi = receive.request.flags & FI_MULTI_RECV;
    while (Unexpected* message = find_message(receive.request)) {
        try {
            prepare_to_deliver(*message);
        } catch (const std::bad_alloc&) {
            if (receive.used == 0 && receive.slices == 0) {
                receives().discard(receive);
                throw;
            }
            withdraw(receive);  // or later messages would reach it first
            return false;
        }
        messages_[(receive.request.kind & FI_TAGGED) != 0].remove(*message);
        const Match taken = match(receive, message->head);
        const bool takes_more = is_multi && receive.state == Receive::State::posted;
        deliver_unexpected(*message, taken);
        if (!takes_more) return false;
    }
    return true;
}

Receiver::Match Receiver::match(Receive& receive, const wire::Message& head) {
    const Request& request = receive.request;
    Match match{report_for(request, head), request.buffers};
    if (!(request.flags & FI_MULTI_RECV)) {
        receives().discard(receive);
        return match;
    }
    const std::size_t free = request.buffers.size() - receive.used;
    match.buffers = request.buffers.part(receive.used, std::min<std::size_t>(head.length, free));
    match.report.buffer = match.buffers.start();
    match.parent = &receive;
    ++receive.slices;
    receive.used += match.buffers.size();
    if (free - match.buffers.size() < std::max<std::size_t>(receives().min_multi_receive, 1)) {
        PostedReceives::remove(receive);
        receive.state = Receive::State::full;
    }
    return match;
}

Status Receiver::deliver(const Match& match, Bytes payload, const Peer& from) {
    const Status status = match.buffers.write(0, payload) ? Status::ok : Status::local_access;
    finish(match.report, match.buffers.size(), match.parent, status, from);
    return status;
}

void Receiver::finish(Report report, std::size_t capacity, Receive* parent, Status status, const Peer& from) {
    const bool last = parent && --parent->slices == 0 && parent->state != Receive::State::posted;
    const bool withdrawn = last && parent->state == Receive::State::withdrawn;
    if (last && !withdrawn) report.flags |= releases_buffer;

    if (sharer_ && context_.closing) {
        if (!parent || (last && !withdrawn)) sharer_->shared.report_cancelled(report);
    } else if (status == Status::ok) {
        context_.reporter.received(report, capacity, from);
    } else if (!(report.flags & FI_PEEK)) {
        report.length = std::min(report.length, capacity);
        context_.reporter.failed(report, status, from);
    }

    if (withdrawn)
        retire_withdrawn(*parent);
    else if (last)
        receives().pool.destroy(*parent);
}

// The message has left its queue.
void Receiver::deliver_unexpected(Unexpected& message, const Match& match) {
    if (message.inbox)
        message.inbox->on_matched(message, match);
    else if (message.status == Status::ok)
        deliver(match, message.payload.bytes(), message.peer);
    else
        finish(match.report, match.buffers.size(), match.parent, message.status, message.peer);
    discard(message);
}

Unexpected* Receiver::find_probed(const Request& request) {
    if (request.flags & FI_PEEK) return find_message(request);
    return by_claimant_.find(as_key(request.context),
                             [&](const Unexpected& other) { return other.claimant == request.context; });
}

// FI_PEEK, FI_CLAIM and FI_DISCARD.
void Receiver::probe(const Request& request) {
    const bool peeking = request.flags & FI_PEEK, discarding = request.flags & FI_DISCARD;
    Unexpected* const message = find_probed(request);
    if (!message && !peeking) refuse(FI_EINVAL, "no message was claimed with this context");
    message ? prepare_to_deliver(*message) : context_.reporter.admit_relief();

    Match match{message ? report_for(request, message->head) : report_for(request), request.buffers};
    if (peeking || discarding) {
        match.buffers = {};
        match.report.buffer = nullptr;
        match.report.counter = nullptr;
    }
    if (peeking) {
        // A peek is no receive: it is not counted, and its answer always makes an entry.
        match.report.flags |= FI_COMPLETION;
        if (!message) return context_.reporter.failed(match.report, FI_ENOMSG);
        context_.reporter.received(match.report, 0, message->peer);
        match.report.flags &= ~FI_COMPLETION;
        if (!discarding && !(request.flags & FI_CLAIM)) return;
        messages_[1].remove(*message);
        message->claimant = request.context;
        if (!discarding) {
            claimed_.push_back(*message);
            return by_claimant_.add(*message);
        }
    }
    deliver_unexpected(*message, match);
}

bool Receiver::drops(std::size_t size) {
    const bool full = context_.datagrams && (unexpected_bytes() + size > context_.settings.unexpected_bytes ||
                                             unexpected_messages() >= max_unexpected_messages);
    context_.stats.datagrams_dropped += full;
    return full;
}

Unexpected& Receiver::hold(const wire::Message& head, Peer& from) {
    Unexpected& message = unexpected_.create(head, from);
    try {
        if (!(head.flags & wire::rendezvous)) make_eager(message);
    } catch (...) {
        unexpected_.destroy(message);
        throw;
    }
    ++from.unexpected;
    messages_[head.flags & wire::tagged].add(message);
    if (sharer_ && !context_.closing) sharer_->shared.note_held_message(*sharer_);
    ++context_.stats.messages_received;
    ++context_.stats.unexpected_messages;
    return message;
}

Unexpected* Receiver::find_announced(const Inbox& inbox, PoolId id) {
    return by_id_.find(static_cast<std::uint64_t>(id), [&](const Unexpected& message) {
        return message.inbox == &inbox && message.head.id == id && (message.head.flags & wire::rendezvous);
    });
}

void Receiver::make_eager(Unexpected& message) {
    context_.stats.unexpected_bytes += message.payload.allocate(context_.stashes, message.head.length).size();
    message.head.flags &= ~wire::rendezvous;
    message.Hook<ById>::unlink();
}

void Receiver::discard(Unexpected& message) {
    Peer& peer = message.peer;
    const std::size_t size = message.payload.bytes().size(),
                      half_budget = context_.settings.unexpected_bytes / 2;
    const bool bytes_halved = unexpected_bytes() > half_budget && unexpected_bytes() - size <= half_budget;
    context_.stats.unexpected_bytes -= size;
    unexpected_.destroy(message);
    const bool halved = --peer.unexpected == messages_for_any_peer / 2 || bytes_halved ||
                        unexpected_messages() == max_unexpected_messages / 2;
    peers_.forget_if_unused(peer);
    context_.activity.wake_soon();  // so that its memory goes back
    if (!halved) return;
    for (Inbox& inbox : throttling_) inbox.adjust_throttle();
}

bool Receiver::cancel(const void* context) {
    Receive* const receive = receives().find_with_context(context);
    if (receive) withdraw(*receive);
    return receive;
}

void Receiver::revoke(const MemoryOwner& region) {
    own_.for_users_of(region, [&](Receive& user) { withdraw(user); });
}

void Receiver::cancel_all() {
    for (PostedReceives& receives : own_.by_kind)
        receives.for_each([&](Receive& receive) { withdraw(receive); });
}

void Receiver::report_cancelled(Report report) {
    report.counter = sharer_->counter;
    if (context_.reporter.try_admit()) context_.reporter.failed(report, FI_ECANCELED);
}

void Receiver::disown() {
    own_.pool.for_each([](Receive& receive) {
        receive.request.flags |= disowned;
        receive.request.counter = nullptr;
    });
    cancel_all();
}

void Receiver::warm_buffers() {
    warmed_at_ = posts_;
    for (PostedReceives& receives : own_.by_kind) {
        const Receive* const receive = receives.oldest_unfiled();
        const std::size_t size = receive ? std::min(receive->simple_below, 4 * KiB) : 0;
        for (std::size_t at = 0; at + 1 < size; at += cache_line)
            __builtin_prefetch(receive->request.buffers.start() + at, 1);
    }
}

bool Receiver::awaits(const Peer& peer) {
    return peer.inserted() && std::ranges::any_of(own_.by_kind, [&](PostedReceives& receives) {
               return receives.find_directed_at(peer.index) != nullptr;
           });
}

void Receiver::fail_directed(const Peer& peer, Status status) {
    for (PostedReceives& receives : own_.by_kind) {
        while (Receive* receive = peer.inserted() ? receives.find_directed_at(peer.index) : nullptr) {
            receive->peer_ended = status;
            withdraw(*receive);
        }
    }
}

void Receiver::watch_again(fi_addr_t peer) {
    for (PostedReceives& receives : own_.by_kind) receives.watch_again(peer);
    if (wants_tick()) context_.activity.wake_soon();
}

void Receiver::withdraw(Receive& receive) {
    PostedReceives::remove(receive);
    receive.state = Receive::State::withdrawn;
    if (receive.slices == 0) retire_withdrawn(receive);
}

void Receiver::retire_withdrawn(Receive& receive) {
    const Peer* const peer = receive.peer_ended == Status::ok ? nullptr : peers_.find(receive.request.peer);
    if (peer)
        context_.reporter.unmatched(receive.request.report(), receive.peer_ended, *peer);
    else if (sharer_)
        sharer_->shared.report_cancelled(receive.request.report());
    else
        context_.reporter.failed(receive.request.report(), FI_ECANCELED);
    receives().pool.destroy(receive);
}

std::size_t Receiver::trim() {
    for (UnexpectedMessages& messages : messages_) messages.trim();
    by_claimant_.trim();
    by_id_.trim();
    return receives().trim() + unexpected_.trim();
}

void Receiver::describe(Census& census) {
    for (PostedReceives& posted : own_.by_kind) {
        std::uint64_t order = 0;
        posted.for_each(
            [&](Receive& receive) { census.add_receive(receive.request, ++order, receive.seen); });
    }
    for (auto* arrivals : {&claimed_, &messages_[1].arrivals(), &messages_[0].arrivals()}) {
        for (Unexpected& message : *arrivals) census.add_message(message.head, message.peer, message.seen);
    }
}

}  // namespace srd::rdm
