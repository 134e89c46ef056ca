#include "rdm/sender.hpp"

#include "base/log.hpp"
#include "rdm/census.hpp"
#include "rdm/rendezvous.hpp"

namespace srd::rdm {
namespace {

// Such a send is complete as soon as its buffer is free.
bool ends_when_copied(const Report& report) {
    return (report.flags & (FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | receipt_levels)) ==
               FI_INJECT_COMPLETE &&
           report.observed();
}

}  // namespace

void Sender::LongRequest::finish(const Report&, Status status) const {
    Sender& sender = *request.sender;
    --sender.long_count_;
    if (status == Status::ok) sender.stop_following_messages();
    if (!(request.report.kind & FI_SEND)) sender.held_by_access_ = false;
    sender.update_gate();
    sender.finish(request, status);
    if (!sender.backlog_.empty()) sender.channel_.wake();  // a fence may have lifted
}

// Posting.

void Sender::enqueue(const Request& request) {
    Queued& message = pools_.queued_.create(*this, request, Buffers());
    message.payload = request.buffers;
    // A copy of accelerator memory takes as long as the delivery.
    if (ends_when_copied(message.report) && !message.payload.accelerator()) message.packer.never_lend();
    accept(message, request.flags & FI_INJECT ? &request.buffers : nullptr);
}

void Sender::enqueue(const RemoteRequest& request) {
    Queued& access = pools_.queued_.create(*this, request, request.destination());
    if (request.is_read()) return accept(access, nullptr);
    access.payload = request.buffers;
    const bool keep = (request.kind & FI_ATOMIC) || (request.flags & FI_INJECT);
    accept(access, keep ? &request.buffers : nullptr, request.compares);
}

void Sender::accept(Queued& request, const Buffers* first_to_keep, const Buffers& second) {
    bool copied = true;
    try {
        if (first_to_keep) copied = keep_payload(request, *first_to_keep, second);
    } catch (const std::bad_alloc&) {
        pools_.queued_.destroy(request);
        throw;
    }
    ++unsent_count_;
    if (!copied) return finish(request, Status::local_access);
    const Report report = request.report;
    count(report.kind);
    backlog_.push_back(request);
    pools_.unsent_.add(request);
    pools_.by_region_.add(request);
    update_gate();
    pump();
    kick(report.flags);
}

// Copies what the request will send, so that the program's buffers are free. False if it cannot read them.
bool Sender::keep_payload(Queued& request, const Buffers& first, const Buffers& second) {
    const MutableBytes copy =
        request.stash.allocate(channel_.context().stashes, first.size() + second.size());
    const bool copied = first.read(0, copy.first(first.size())) && second.read(0, copy.subspan(first.size()));
    request.payload = Buffers(copy.data(), copy.size());
    request.packer.never_lend();
    return copied;
}

void Sender::kick(std::uint64_t flags) {
    if (!(flags & FI_MORE) && !channel_.failed()) channel_.link().ring_doorbell();
    channel_.context().activity.wake_soon();
}

// Sending.

bool Sender::pump_backlog() {
    while (Queued* request = backlog_.front()) {
        if (request->stage == Queued::Stage::half_sent) {
            if (send_segments(*request, Handover::staged) == Step::blocked) return false;
            continue;
        }
        if (held_by_access_) return true;
        const bool fenced = request->report.flags & FI_FENCE;
        if ((request->report.kind & FI_SEND) && throttle_ == wire::Throttle::pause_messages) {
            if (fenced || channel_.context().order.accesses_after_sends) return true;  // nothing may pass it
            request->stage = Queued::Stage::paused;
            paused_.push_back(*request);
            ++paused_count_;
            continue;
        }
        if ((fenced && (has_started() || !paused_.empty())) || !channel_.has_credit()) return true;
        if (fenced && !request->probed) {
            by_packets_ |= sent_since_fence_ || !channel_.link().abilities().program_regions;
            sent_since_fence_ = false;
        }
        try {
            const Step step =
                std::visit([&](const auto& head) { return start(*request, head); }, request->head);
            if (step != Step::done) return step == Step::waiting;
        } catch (const std::bad_alloc&) {  // for a transfer, of which nothing has been sent
            return false;                  // until the next tick
        }
    }
    return true;
}

Sender::Step Sender::start(Queued& request, wire::Message head) {
    if ((throttled() && head.length > Stash::inline_size) ||
        Source::is_long(channel_.link(), request.payload, head.size()))
        return announce(request, head);
    if (request.report.flags & receipt_levels) {
        head.flags |=
            wire::extended | (request.report.flags & FI_MATCH_COMPLETE ? wire::receipt_on_match : 0);
        head.id = Pool<Queued>::id_of(request);
    }
    if (head.size() + head.length <= channel_.link().abilities().packet_size)
        return send_eagerly(request, head, Packer::Split::never);
    head.flags |= wire::extended;
    return send_eagerly(request, head, Packer::Split::allowed);
}

Sender::Step Sender::start(Queued& request, const wire::Access& head) {
    const bool reading = head.kind == wire::Kind::read;
    const std::size_t size = (reading ? request.in_use : request.payload).size();
    if (channel_.context().write_order == WriteOrder::aligned_blocks && head.kind == wire::Kind::write &&
        size > 0)
        return start_by_device_alone(request, head);
    const bool by_packets = by_packets_ || (throttled() && (head.flags & wire::has_data));
    if (const auto step = by_packets ? std::nullopt : start_directly(request, head)) return *step;
    if (reading ? size > wire::max_short_read_size
                : Source::is_long(channel_.link(), request.payload, head.size()))
        return announce(request, head);
    const bool whole = head.size() + request.payload.size() <= channel_.link().abilities().packet_size;
    return send_eagerly(request, head, whole ? Packer::Split::never : Packer::Split::allowed);
}

// Nothing if the device cannot do it.
std::optional<Sender::Step> Sender::start_directly(Queued& request, const wire::Access& head) {
    const bool reading = head.kind == wire::Kind::read;
    const Buffers& local = reading ? request.in_use : request.payload;
    auto rdma = DirectAccess::plan(channel_.link().abilities(), head, local, channel_.context().write_order);
    if (!rdma || request.unregistrable) return std::nullopt;
    const auto memory = transfers_.registered(request.lease, rdma->local, {.local_write = reading});
    if (!memory) return Step::blocked;
    request.unregistrable = memory->size == 0;
    if (request.unregistrable) return std::nullopt;
    rdma->local = *memory;
    auto& direct = transfers_.open<DirectAccess>(request.report, local, LongRequest{request});
    if (!direct.start(*rdma, request.lease)) {
        transfers_.discard(direct);
        return Step::blocked;
    }
    leave_backlog(request);
    ++long_count_;
    return Step::done;
}

// For an access that packets must not carry. Where they would, for a fence or a throttle, a probe goes ahead.
Sender::Step Sender::start_by_device_alone(Queued& request, const wire::Access& head) {
    if ((by_packets_ || (throttled() && (head.flags & wire::has_data))) && !request.probed) {
        if (!send_probe()) return Step::blocked;
        request.probed = true;
    }
    if (by_packets_) return Step::waiting;
    if (const auto step = start_directly(request, head)) return *step;
    if (channel_.link().reserve(1, 1).empty()) return Step::blocked;  // it may not be up yet
    log::warn("a write to ", channel_.peer().address.place(),
              " cannot keep blocks of 128 bytes in order, since the devices cannot do it by themselves");
    finish(request, Status::unsupported);
    return Step::done;
}

// An empty write, of which the program hears nothing. It takes credit, and its answer shows that the peer has
// handled all before it.
bool Sender::send_probe() {
    pools_.pending_.reserve();
    const wire::Access head(wire::Kind::write, 0, channel_.next_number());
    MutableBytes packet = channel_.link().reserve(head.size(), head.size());
    if (packet.empty()) return false;
    head.write(packet);
    channel_.link().commit(head.size());
    channel_.count_request(head.size());
    Pending& probe = pools_.pending_.create_in_spare(Report{}, Buffers());
    probe.number = head.number;
    probe.reported = true;
    unanswered_.push_back(probe);
    return true;
}

// Hands the request to a transfer.
Sender::Step Sender::announce(Queued& request, auto head) {
    const auto memory =
        request.has_results() ? Slice{} : Source::prepare(transfers_, request.lease, request.payload);
    if (!memory) return Step::blocked;
    head.announce({}, {});  // for its size
    const std::size_t size = head.size();
    MutableBytes packet = channel_.link().reserve(size, size);
    if (packet.empty()) return Step::blocked;
    if (request.has_results()) {
        head.announce(transfers_.open<Sink>(request.report, request.in_use, LongRequest{request}).id(), {});
    } else {
        auto& source = transfers_.open<Source>(request.report, request.payload, LongRequest{request});
        head.announce(source.id(), source.announce(*memory, std::move(request.lease)));
        channel_.context().stats.rendezvous_sent += (request.report.kind & FI_SEND) != 0;
    }
    head.number = channel_.next_number();
    head.write(packet);
    request.head = head;
    channel_.link().commit(size);
    channel_.count_request(size);
    held_by_access_ = channel_.context().order.among_accesses && !(request.report.kind & FI_SEND);
    leave_backlog(request);
    ++long_count_;
    return Step::done;
}

Sender::Step Sender::send_eagerly(Queued& request, auto head, Packer::Split split) {
    request.number = head.number = channel_.next_number();
    const auto [result, size, handover] = request.packer.send(channel_.link(), head, request.payload,
                                                              request.next, request.payload.size(), split);
    if (result == Packer::Result::no_room) return Step::blocked;
    if (result == Packer::Result::unreadable) {
        finish(request, Status::local_access);
        return Step::done;
    }
    channel_.count_request(size);
    request.stage = Queued::Stage::half_sent;
    request.Hook<Unsent>::unlink();
    return send_segments(request, handover);
}

Sender::Step Sender::send_segments(Queued& request, Handover handover) {
    Link& link = channel_.link();
    const std::uint64_t end = request.payload.size();
    while (request.next < end) {
        const Packer::Packed packed =
            request.packer.send(link, wire::Segment{channel_.next_number()}, request.payload, request.next,
                                end, Packer::Split::allowed);
        if (packed.result == Packer::Result::unreadable)
            channel_.fail(Status::local_access);  // for its peer waits
        if (packed.result != Packer::Result::sent) break;
        channel_.count_request(packed.size);
        handover = packed.handover;
    }
    if (request.packer.take_loan()) {
        request.in_use = request.payload;
        request.ticket = link.take_ticket(Urgency::relaxed);
    }
    if (request.next < end) return Step::blocked;

    leave_backlog(request);
    if (!(request.report.kind & FI_SEND)) {
        unanswered_.push_back(request);
    } else if (request.report.flags & receipt_levels) {
        request.stage = Queued::Stage::awaiting_receipt;
        unreceipted_.push_back(request);
    } else {
        await_delivery(request, request.in_use.size() > 0 ? Handover::staged : handover);
    }
    return Step::done;
}

void Sender::leave_backlog(Queued& request) {
    if (request.stage >= Queued::Stage::sent) return;
    paused_count_ -= std::exchange(request.stage, Queued::Stage::sent) == Queued::Stage::paused;
    --unsent_count_;
    request.Hook<>::unlink();
    request.Hook<Unsent>::unlink();
    update_gate();
}

void Sender::on_throttle(wire::Throttle level) {
    wire::require(level <= wire::Throttle::pause_messages, "a throttle is of no known level");
    if (said_farewell_) level = wire::Throttle::none;
    throttle_ = level;
    update_gate();
    if (level == wire::Throttle::pause_messages) return;
    // Paused messages go before all but a request that is half sent.
    Queued* const half_sent = backlog_.front();
    for (Queued& message : paused_) message.stage = Queued::Stage::waiting;
    paused_count_ = 0;
    if (paused_.empty()) return;
    if (half_sent && half_sent->stage == Queued::Stage::half_sent) paused_.push_front(*half_sent);
    paused_.append(backlog_);
    backlog_.append(paused_);
}

// Completing.

// The quick way has set no memory aside, but comes here only when its peer is closing.
void Sender::await_delivery(const Report& report) try {
    await_delivery(pools_.pending_.create(report, Buffers()), Handover::staged);
    kick(report.flags);
} catch (const std::bad_alloc&) {
    channel_.context().reporter.failed(report, Status::internal_error, channel_.peer());
}

void Sender::await_delivery(Pending& message, Handover handover) {
    const Report& report = message.report;
    sent_since_fence_ = true;
    if (handover == Handover::done && !(report.flags & FI_TRANSMIT_COMPLETE))
        return finish(message, Status::ok);
    // It may still fail, and that is a second entry.
    if (ends_when_copied(report) && message.in_use.size() == 0 && channel_.context().reporter.try_admit()) {
        channel_.context().reporter.transmitted(report);
        // From here on it is like an inject, of which only a failure is heard. Its context is free again.
        message.report = {
            .kind = report.kind, .flags = FI_INJECT, .length = report.length, .tag = report.tag};
    }
    message.ticket = channel_.link().take_ticket(report.observed() ? Urgency::prompt : Urgency::relaxed);
    undelivered_.push_back(message);
}

void Sender::on_advance() {
    while (Pending* request = undelivered_.front()) {
        if (!channel_.link().delivered(request->ticket)) return;
        finish(*request, request->answer.value_or(Status::ok));
    }
}

// The peer has had the payload, but the link may not know that yet, and could read it again.
[[gnu::always_inline]] inline void Sender::conclude(Pending& request, Status status) {
    if (request.has_results() || request.in_use.size() == 0 || channel_.link().recall(request.ticket))
        return finish(request, status);
    request.answer = status;
    undelivered_.push_back(request);
}

void Sender::on_answer(Status status, Bytes body) {
    const std::uint32_t number = wire::expect<wire::Answer>(body).request;
    stop_following_messages();
    for (bool last = false; !last;) {
        Pending* const request = unanswered_.front();
        wire::require(request && static_cast<std::int32_t>(number - request->number) >= 0,
                      "an answer is to no request");
        last = request->number == number;
        if (!last && !request->has_results() && request->in_use.size() == 0) [[likely]] {
            finish(*request, Status::ok);
            continue;
        }
        Status result = last ? status : Status::ok;
        const Bytes fetched = last ? body : Bytes();
        wire::require(
            fetched.size() == (result == Status::ok && request->has_results() ? request->report.length : 0),
            "an answer has the wrong size");
        if (!fetched.empty() && !request->in_use.write(0, fetched)) result = Status::local_access;
        conclude(*request, result);
    }
    if (!backlog_.empty()) channel_.wake();  // a fence may have lifted
}

void Sender::on_receipt(Status status, Bytes body) {
    Queued* const message = pools_.queued_.find(wire::expect<wire::Receipt>(body).message);
    wire::require(message && message->sender == this && message->stage == Queued::Stage::awaiting_receipt,
                  "a receipt is for no message");
    message->stage = Queued::Stage::sent;
    conclude(*message, status);
    if (!backlog_.empty()) channel_.wake();
}

std::size_t Sender::Pools::trim() {
    by_region_.trim();
    unsent_.trim();
    return pending_.trim() + queued_.trim();
}

void Sender::describe(Census& census) {
    const auto add = [&](auto& requests, fi_srd_wait wait) {
        for (Pending& request : requests) {
            const bool reading = request.report.kind == (FI_RMA | FI_READ) && wait == FI_SRD_WAIT_ANSWER;
            for (std::uint32_t left = request.reported ? 0 : request.count; left > 0; --left)
                census.add_operation(request.report, reading ? FI_SRD_WAIT_DATA : wait, request.seen);
        }
    };
    add(unreceipted_, FI_SRD_WAIT_RECEIVE);
    add(unanswered_, FI_SRD_WAIT_ANSWER);
    add(undelivered_, FI_SRD_WAIT_ANSWER);
    add(paused_, FI_SRD_WAIT_RECEIVE);
    add(backlog_, FI_SRD_WAIT_ROOM);
}

}  // namespace srd::rdm
