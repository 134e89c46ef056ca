#include "rdm/receiver.hpp"

#include "base/error.hpp"
#include "rdm/census.hpp"
#include "rdm/inbox.hpp"

namespace srd::rdm {

Unexpected* Receiver::find_message(Queues& queues, const Request& request) {
    return queues.messages.find(Pattern::of(request),
                                request.peer == FI_ADDR_UNSPEC ? nullptr : &peers_.at(request.peer));
}

// So that nothing can fail once the message has left its place.
void Receiver::prepare_to_deliver(const Unexpected& message) {
    context_.reporter.admit_relief();
    if (message.inbox) message.inbox->reserve();
}

void Receiver::post(const Request& request) {
    if (request.flags & (FI_PEEK | FI_CLAIM)) return probe(request);
    Queues& queues = queues_for(request.kind & FI_TAGGED);
    if (request.flags & FI_MULTI_RECV) return post_multi_receive(queues, request);
    Unexpected* const message = find_message(queues, request);
    if (!message) {
        context_.reporter.admit();
        add(queues, request);
        return;
    }
    prepare_to_deliver(*message);
    ++posts_;
    queues.messages.remove(*message);
    deliver_unexpected(*message, {report_for(request, message->head), request.buffers});
}

void Receiver::post_multi_receive(Queues& queues, const Request& request) {
    Unexpected* message = find_message(queues, request);
    message ? context_.reporter.admit_relief() : context_.reporter.admit();
    Receive& posted = add(queues, request);
    for (bool first = true; message; message = find_message(queues, request), first = false) {
        try {
            prepare_to_deliver(*message);
        } catch (const std::bad_alloc&) {
            if (!first) return withdraw(posted);  // or later messages would reach it first
            PostedReceives::remove(posted);
            receives_.destroy(posted);
            throw;
        }
        const Match slice = match(posted, message->head);
        const bool takes_more = posted.state == Receive::State::posted;
        queues.messages.remove(*message);
        deliver_unexpected(*message, slice);
        if (!takes_more) return;
    }
}

Receiver::Match Receiver::match(Receive& receive, const wire::Message& head) {
    const Request& request = receive.request;
    Match match{report_for(request, head), request.buffers};
    if (!(request.flags & FI_MULTI_RECV)) {
        PostedReceives::remove(receive);
        receives_.destroy(receive);
        return match;
    }
    const std::size_t free = request.buffers.size() - receive.used;
    match.buffers = request.buffers.part(receive.used, std::min<std::size_t>(head.length, free));
    match.report.buffer = match.buffers.start();
    match.parent = &receive;
    ++receive.slices;
    receive.used += match.buffers.size();
    if (free - match.buffers.size() < std::max<std::size_t>(min_multi_receive_, 1)) {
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

    if (status == Status::ok)
        context_.reporter.received(report, capacity, from);
    else if (!(report.flags & FI_PEEK))
        context_.reporter.failed(report, status, from);

    if (withdrawn)
        retire_withdrawn(*parent);
    else if (last)
        receives_.destroy(*parent);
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

// FI_PEEK, FI_CLAIM and FI_DISCARD.
void Receiver::probe(const Request& request) {
    const bool peeking = request.flags & FI_PEEK, discarding = request.flags & FI_DISCARD;
    Queues& tagged = queues_for(true);
    const auto is_claimed = [&](const Unexpected& other) { return other.claimant == request.context; };
    Unexpected* const message =
        peeking ? find_message(tagged, request) : by_claimant_.find(as_key(request.context), is_claimed);
    if (!message && !peeking) refuse(FI_EINVAL, "no message was claimed with this context");
    message ? prepare_to_deliver(*message) : context_.reporter.admit_relief();

    Request receive = request;
    if (peeking || discarding) {
        receive.buffers = {};
        receive.counter = nullptr;
    }
    if (peeking) {
        // A peek is no receive: it is not counted, and its answer always makes an entry.
        receive.flags |= FI_COMPLETION;
        if (!message) return context_.reporter.failed(receive.report(), FI_ENOMSG);
        context_.reporter.received(report_for(receive, message->head), 0, message->peer);
        receive.flags &= ~FI_COMPLETION;
        if (!discarding && !(request.flags & FI_CLAIM)) return;
        tagged.messages.remove(*message);
        message->claimant = request.context;
        if (!discarding) {
            claimed_.push_back(*message);
            return by_claimant_.add(*message);
        }
    }
    deliver_unexpected(*message, {report_for(receive, message->head), receive.buffers});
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
    queues_for(head.flags & wire::tagged).messages.add(message);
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
    for (const bool tagged : {true, false}) {
        if (Receive* receive = queues_for(tagged).receives.find_with_context(context)) {
            withdraw(*receive);
            return true;
        }
    }
    return false;
}

void Receiver::revoke(const MemoryOwner& region) {
    for (Queues& queues : queues_)
        queues.receives.for_users_of(region, [&](Receive& user) { withdraw(user); });
}

void Receiver::warm_buffers() {
    warmed_at_ = posts_;
    for (Queues& queues : queues_) {
        const Receive* const receive = queues.receives.oldest_unfiled();
        const std::size_t size = receive ? std::min(receive->simple_below, 4 * KiB) : 0;
        for (std::size_t at = 0; at + 1 < size; at += cache_line)
            __builtin_prefetch(receive->request.buffers.start() + at, 1);
    }
}

bool Receiver::awaits(const Peer& peer) {
    return peer.inserted() && std::ranges::any_of(queues_, [&](Queues& queues) {
               return queues.receives.find_directed_at(peer.index) != nullptr;
           });
}

void Receiver::fail_directed(const Peer& peer, Status status) {
    for (Queues& queues : queues_) {
        while (Receive* receive = peer.inserted() ? queues.receives.find_directed_at(peer.index) : nullptr) {
            receive->peer_ended = status;
            withdraw(*receive);
        }
    }
}

void Receiver::watch_again(fi_addr_t peer) {
    for (Queues& queues : queues_) queues.receives.watch_again(peer);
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
    else
        context_.reporter.failed(receive.request.report(), FI_ECANCELED);
    receives_.destroy(receive);
}

std::size_t Receiver::trim() {
    for (Queues& queues : queues_) {
        queues.receives.trim();
        queues.messages.trim();
    }
    by_claimant_.trim();
    by_id_.trim();
    return receives_.trim() + unexpected_.trim();
}

void Receiver::describe(Census& census) {
    for (Queues& queues : queues_) {
        std::uint64_t order = 0;
        queues.receives.for_each(
            [&](Receive& receive) { census.add_receive(receive.request, ++order, receive.seen); });
    }
    for (auto* arrivals :
         {&claimed_, &queues_for(true).messages.arrivals(), &queues_for(false).messages.arrivals()}) {
        for (Unexpected& message : *arrivals) census.add_message(message.head, message.peer, message.seen);
    }
}

}  // namespace srd::rdm
