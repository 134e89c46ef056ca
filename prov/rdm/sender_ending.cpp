// Requests that end before their time: cancelled, with their region closed, or with their session.
#include "rdm/sender.hpp"

namespace srd::rdm {

void Sender::withdraw(Queued& request) {
    channel_.wake();  // it may have held up others
    channel_.context().reporter.failed(request.report, FI_ECANCELED);
    destroy(request);
}

void Sender::shed() {
    for (Pending& message : undelivered_) {
        if (message.in_use.size() == 0) finish(message, Status::ok);
    }
    for (Queued& message : backlog_) {
        if (message.stage != Queued::Stage::waiting || (message.report.flags & receipt_levels)) continue;
        ++channel_.context().stats.datagrams_dropped;
        finish(message, Status::ok);
    }
}

void Sender::Pools::disown() {
    pending_.for_each([](Pending& request) { request.report.disown(); });
    queued_.for_each([](Queued& request) { request.report.disown(); });
}

bool Sender::Pools::cancel(const void* context) {
    Queued* const request =
        unsent_.find(as_key(context), [&](const Queued& other) { return other.report.context == context; });
    if (request) request->sender->withdraw(*request);
    return request;
}

bool Sender::Pools::revoke(const MemoryOwner& region) {
    bool free = true;
    by_region_.for_candidates(region,
                              [&](Pending& request) { free &= request.sender->revoke(request, region); });
    return free;
}

bool Sender::revoke(Pending& request, const MemoryOwner& region) {
    if (!request.Hook<>::linked()) return true;  // its transfer has the buffers
    channel_.context().activity.wake_soon();
    if (Queued* const queued = request.queued ? static_cast<Queued*>(&request) : nullptr) {
        if (queued->stage < Queued::Stage::half_sent) {
            if (queued->payload.belongs_to(region) || queued->in_use.belongs_to(region)) withdraw(*queued);
            return true;
        }
        if (queued->stage == Queued::Stage::half_sent && queued->payload.belongs_to(region) &&
            !keep_rest(*queued))
            return false;
    }
    if (!request.in_use.belongs_to(region)) return true;
    // It keeps its place, for the answer will still come.
    if (request.has_results() && !std::exchange(request.reported, true))
        channel_.context().reporter.failed(request.report, Status::local_access, channel_.peer());
    if (!request.has_results() && !channel_.link().recall(request.ticket)) return false;
    request.in_use = {};
    return true;
}

// Its peer expects the rest, which is little enough to keep. False if there is no memory for it now.
bool Sender::keep_rest(Queued& request) try {
    if (!keep_payload(request, request.payload)) channel_.fail(Status::local_access);
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

// Closing.

void Sender::Pools::copy_kept_injects() {
    queued_.for_each([&](Queued& kept) {
        auto* const announced = std::get_if<wire::Message>(&kept.head);
        if (!announced || !(announced->flags & wire::rendezvous) || !(kept.report.flags & FI_INJECT)) return;
        Sender& sender = *kept.sender;
        if (!sender.said_farewell_) return;
        Queued& copy = queued_.create(
            sender, Request{.kind = FI_SEND, .flags = FI_INJECT, .buffers = kept.payload}, Buffers());
        copy.head = wire::Message{
            .flags = wire::extended | wire::belated, .length = announced->length, .id = announced->id};
        try {
            std::ignore = sender.keep_payload(copy, kept.payload);  // which is in host memory
        } catch (const std::bad_alloc&) {
            queued_.destroy(copy);
            throw;
        }
        announced->flags &= ~wire::rendezvous;  // so that it is copied once
        sender.paused_.push_front(copy);
        ++sender.unsent_count_;
        sender.on_throttle(wire::Throttle::none);
        sender.channel_.wake();
    });
}

bool Sender::say_farewell() {
    if (said_farewell_ || !owes_delivery() || !channel_.can_reply()) return false;
    channel_.signal(wire::Kind::farewell);
    said_farewell_ = true;
    on_throttle(wire::Throttle::none);
    channel_.wake();
    return true;
}

void Sender::begin_closing() {
    for (List<Queued>* unsent : {&paused_, &backlog_}) {
        for (Queued& request : *unsent) {
            if (request.stage != Queued::Stage::half_sent && !(request.report.flags & FI_INJECT))
                destroy(request);
        }
    }
    for (Pending& request : unanswered_) {
        if (request.has_results()) request.in_use = {};
    }
    // The device sees to these, and they must not hold up a fence.
    for (Pending& request : undelivered_) {
        if (!request.is_taken_for_sent()) destroy(request);
    }
}

bool Sender::owes_injects() {
    const auto owed = [](const Pending& request) { return request.is_taken_for_sent(); };
    return long_count_ > 0 || backlog_.find(owed) || paused_.find(owed) || undelivered_.find(owed) ||
           unanswered_.find(owed) || unreceipted_.find(owed);
}

void Sender::end_all(Status status) {
    for (List<Pending>* sent : {&unreceipted_, &unanswered_, &undelivered_}) {
        while (Pending* request = sent->front()) finish(*request, request->answer.value_or(status));
    }
    for (List<Queued>* unsent : {&paused_, &backlog_}) {
        for (Queued& request : *unsent) finish(request, status);
    }
}

void Sender::reroute(const std::function<void(const Request&)>& send) {
    for (Queued& message : backlog_) {
        const Report& report = message.report;
        send({report.kind, report.flags, channel_.peer().index, report.context, report.tag, 0,
              std::get<wire::Message>(message.head).data, report.counter, message.payload});
        --channel_.context().stats.messages_sent;  // it has been counted again
        destroy(message);
    }
}

}  // namespace srd::rdm
