#include "rdm/receiver.hpp"

#include "base/error.hpp"
#include "rdm/census.hpp"
#include "rdm/inbox.hpp"

namespace srd::rdm {
namespace {

// So that nothing can fail once the message has left its place.
void reserve_for(const Unexpected& message) {
    if (message.inbox) message.inbox->reserve();
}

}  // namespace

void Receiver::post(const Request& request) {
    if (request.flags & (FI_PEEK | FI_CLAIM)) return probe(request);
    Matcher& matcher = matcher_for(request.kind & FI_TAGGED);
    Unexpected* message = matcher.find_message(request);
    if (message) reserve_for(*message);
    Receive& posted = receives_.create(request);
    matcher.add(posted);
    for (; message; message = matcher.find_message(request)) {
        try {
            reserve_for(*message);
        } catch (const std::bad_alloc&) {
            return withdraw(posted);  // a multi-receive buffer, which later messages would reach first
        }
        const Match match = take(posted, message->head);
        const bool takes_more = match.parent && match.parent->state == Receive::State::posted;
        matcher.remove(*message);
        deliver_unexpected(*message, match);
        if (!takes_more) return;
    }
}

Receiver::Match Receiver::take(Receive& receive, const wire::Message& head) {
    const Request& request = receive.request;
    Matcher& matcher = matcher_for(request.kind & FI_TAGGED);
    Match match{report_for(request, head), request.buffers};
    if (!(request.flags & FI_MULTI_RECV)) {
        matcher.remove(receive);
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
        matcher.remove(receive);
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
    const bool cancelled = last && parent->state == Receive::State::cancelled;
    if (last && !cancelled) report.flags |= releases_buffer;

    if (status == Status::ok)
        context_.reporter.received(report, capacity, from);
    else if (!(report.flags & FI_PEEK))
        context_.reporter.failed(report, status, from);

    if (cancelled) context_.reporter.failed(parent->request.report(), FI_ECANCELED);
    if (last) receives_.destroy(*parent);
}

// The message has left the matcher.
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
    Unexpected* const message =
        peeking ? tagged_.find_message(request)
                : claimed_.find([&](const Unexpected& other) { return other.claimant == request.context; });
    if (!message && !peeking) refuse(FI_EINVAL, "no message was claimed with this context");
    if (message) reserve_for(*message);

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
        tagged_.remove(*message);
        message->claimant = request.context;
        if (!discarding) return claimed_.push_back(*message);
    }
    deliver_unexpected(*message, {report_for(receive, message->head), receive.buffers});
}

Unexpected& Receiver::hold(const wire::Message& head, Peer& from) {
    Unexpected& message = unexpected_.create(head, from);
    ++from.unexpected;
    ++unexpected_count_;
    try {
        if (!(head.flags & wire::rendezvous))
            context_.stats.unexpected_bytes += message.payload.allocate(context_.stashes, head.length).size();
    } catch (...) {
        discard(message);
        throw;
    }
    matcher_for(head.flags & wire::tagged).add(message);
    ++context_.stats.unexpected_messages;
    return message;
}

void Receiver::discard(Unexpected& message) {
    Peer& peer = message.peer;
    context_.stats.unexpected_bytes -= message.payload.bytes().size();
    --unexpected_count_;
    --peer.unexpected;
    unexpected_.destroy(message);
    peers_.forget_if_unused(peer);
    for (Inbox& inbox : throttling_) inbox.adjust_throttle();
}

bool Receiver::cancel(const void* context) {
    Receive* receive = tagged_.find_receive(context);
    if (!receive) receive = untagged_.find_receive(context);
    if (receive) withdraw(*receive);
    return receive;
}

void Receiver::revoke(const MemoryOwner& region) {
    receives_.for_each([&](Receive& receive) {
        if (receive.state == Receive::State::posted && receive.request.buffers.belongs_to(region))
            withdraw(receive);
    });
}

void Receiver::withdraw(Receive& receive) {
    matcher_for(receive.request.kind & FI_TAGGED).remove(receive);
    receive.state = Receive::State::cancelled;
    if (receive.slices > 0) return;
    context_.reporter.failed(receive.request.report(), FI_ECANCELED);
    receives_.destroy(receive);
}

void Receiver::describe(Census& census) {
    receives_.for_each([&](Receive& receive) {
        if (receive.state == Receive::State::posted)
            census.add_receive(receive.request, receive.order, receive.seen);
    });
    for (auto* arrivals : {&claimed_, &tagged_.arrivals(), &untagged_.arrivals()}) {
        for (Unexpected& message : *arrivals) census.add_message(message.head, message.peer, message.seen);
    }
}

}  // namespace srd::rdm
