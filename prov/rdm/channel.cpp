#include "rdm/channel.hpp"

namespace srd::rdm {
namespace {

// By which all of an endpoint's peers together may have their windows widened.
constexpr std::size_t max_widenings = 256 * MiB / Credit::step;

}  // namespace

void Channel::fail(Status status) {
    if (!failed()) failure_ = status;
    stalled_ = true;
    update_quick();
    wake();
}

void Channel::send(Bytes head, Bytes tail) try {
    if (failed() || (!stalled_ && try_send(head, tail))) return;
    overflow().replies.push(head, tail);
    stalled_ = true;
} catch (const std::bad_alloc&) {
    fail(Status::internal_error);  // or the peer would wait for ever
}

void Channel::try_signal(wire::Kind kind, std::uint8_t flags) {
    if (!stalled_) try_send(bytes_of(wire::Header{kind, flags}), {});
}

void Channel::reserve_replies() {
    wire::or_come_again([this] { Overflow::prepare(overflow_ ? overflow_ : context_.spare_overflow); });
}

bool Channel::find_room_for_replies() try {
    if (!failed() && !(overflow_ && overflow_->has_room())) reserve_replies();
    return true;
} catch (const wire::NotNow&) {
    starved_ = true;
    context_.activity.wake_soon();
    return false;
}

[[gnu::always_inline]] inline bool Channel::try_send(Bytes head, Bytes tail) {
    const std::size_t size = head.size() + tail.size();
    MutableBytes packet = link_->reserve_in_lane(size);
    const bool in_lane = !packet.empty();
    if (!in_lane) packet = link_->reserve(size, size);
    if (packet.empty()) return false;
    put_bytes(packet, head);
    put_bytes(packet, tail);
    in_lane ? link_->commit_in_lane(size) : link_->commit(size);
    return true;
}

bool Channel::try_send_credit(bool widens) {
    const bool sent = try_send(bytes_of(wire::Header{wire::Kind::credit, 0, widens, next_number_}), {});
    next_number_ += sent;
    return sent;
}

bool Channel::flush_replies() {
    if (failed()) return false;
    if (stalled_) {
        for (PacketQueue& replies = overflow_->replies; !replies.empty(); replies.pop()) {
            if (!try_send(replies.front(), {})) return false;
        }
        stalled_ = false;
        trim_overflow();
    }
    // Credit is never queued, so a peer that does not read gets none.
    while (credit_.due() && !withholding_) {
        if (!try_send_credit(false)) return false;
        credit_.give_back();
        // A window that is being used doubles in each round trip, until it fills the path.
        if (credit_.is_narrower_than(link_->path_capacity()) && context_.widenings < max_widenings &&
            try_send_credit(true)) {
            credit_.widen();
            ++context_.widenings;
        }
    }
    return true;
}

void Channel::withhold_credit(bool withhold) {
    if (withhold == std::exchange(withholding_, withhold)) return;
    // It counts as a long wait, so that idle polls look whether it can end.
    for (std::size_t* count : {&context_.withholding, &context_.long_waits}) withhold ? ++*count : --*count;
    if (!withhold) wake();
}

bool Channel::admit_other(const wire::Header& header, Bytes packet) {
    if (!taking_) return false;
    if (overflow_ || !context_.spare_overflow) reserve_replies();
    if (!wire::is_numbered(header.kind)) return true;
    if (overflow_ && overflow_->to_be_repeated == header.number) {
        overflow_->to_be_repeated.reset();
        return false;
    }
    wire::require(wire::takes_credit(header.kind) || header.kind == wire::Kind::answer ||
                      packet.size() == sizeof header,
                  "a signal has a payload");
    const bool in_turn = header.number == expected_number_;
    if (in_turn) [[likely]] {
        wire::require(!overflow_ || !overflow_->early.contains(header.number), "a request came twice");
        consume_number(header.kind, packet.size());
    } else {
        wire::require(header.number - expected_number_ < credit_.most_held() / Credit::cost(0),
                      "a request is far out of order");
        const auto keep = [&] {
            return overflow().early.try_emplace(header.number, packet.begin(), packet.end()).second;
        };
        wire::require(wire::or_come_again(keep), "a request came twice");
        credit_.hold(packet.size());
    }
    if (wire::takes_credit(header.kind)) credit_.use(packet.size());
    return in_turn;
}

// Only a request that is no segment needs memory, and so none were due.
void Channel::put_back(const wire::Header& header, std::size_t packet_size) {
    --expected_number_;
    expect_segments(0);
    if (!overflow_ || !overflow_->early.contains(header.number)) credit_.take_back_use(packet_size);
}

Bytes Channel::next_early() {
    credit_.check();
    if (!overflow_ || !taking_ || overflow_->to_be_repeated) return {};
    if (const auto handled = overflow_->early.extract(expected_number_ - 1))
        credit_.release(handled.mapped().size());
    const auto next = overflow_->early.find(expected_number_);
    if (next == overflow_->early.end()) {
        trim_overflow();
        return {};
    }
    reserve_replies();
    Bytes body = next->second;
    consume_number(wire::expect<wire::Header>(body).kind, next->second.size());
    return next->second;
}

void Channel::await_repeat(const wire::Header& header) { overflow_->to_be_repeated = header.number; }

void Channel::consume_number(wire::Kind kind, std::size_t packet_size) {
    ++expected_number_;
    if (kind == wire::Kind::segment) {
        const std::size_t size = packet_size - sizeof(wire::Header);
        wire::require(segments_due_ > 0 && size <= segments_due_,
                      "a segment is of no payload, or beyond one");
        expect_segments(segments_due_ - size);
    } else if (wire::takes_credit(kind)) {
        wire::require(segments_due_ == 0, "a request began before the last one's payload ended");
    }
}

Overflow& Channel::overflow() {
    if (overflow_) return *overflow_;
    Overflow::prepare(context_.spare_overflow);
    overflow_ = std::move(context_.spare_overflow);
    update_quick();
    return *overflow_;
}

void Channel::trim_overflow() {
    if (!overflow_->replies.empty() || !overflow_->early.empty()) return;
    if (!context_.spare_overflow && overflow_->replies.capacity() <= 16 * KiB)
        context_.spare_overflow.swap(overflow_);
    overflow_.reset();
    update_quick();
}

}  // namespace srd::rdm
