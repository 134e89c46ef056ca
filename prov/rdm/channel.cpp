#include "rdm/channel.hpp"

namespace srd::rdm {
namespace {

// More than credit allows, with room for the answers and throttles that requests can cause.
constexpr std::uint32_t max_early_distance = 4 * Credit::most_in_use / Credit::cost(0);

}  // namespace

void Channel::fail(Status status) {
    if (!failed()) failure_ = status;
    stalled_ = true;
    wake();
}

void Channel::send(Bytes head, Bytes tail) try {
    if (failed() || (!stalled_ && try_send(head, tail))) return;
    Packet packet(head.begin(), head.end());
    packet.insert(packet.end(), tail.begin(), tail.end());
    overflow().replies.push_back(std::move(packet));
    stalled_ = true;
} catch (const std::bad_alloc&) {
    fail(Status::internal_error);  // or the peer would wait for ever
}

[[gnu::always_inline]] inline bool Channel::try_send(Bytes head, Bytes tail) {
    const std::size_t size = head.size() + tail.size();
    MutableBytes packet = link_->reserve(size, size);
    if (packet.empty()) return false;
    put_bytes(packet, head);
    put_bytes(packet, tail);
    link_->commit(size);
    return true;
}

bool Channel::flush_replies() {
    if (failed()) return false;
    if (stalled_) {
        for (std::list<Packet>& replies = overflow_->replies; !replies.empty(); replies.pop_front()) {
            if (!try_send(replies.front(), {})) return false;
        }
        stalled_ = false;
        trim_overflow();
    }
    // Credit is never queued, so a peer that does not read gets none.
    for (; credit_.due(); credit_.give_back(), ++next_number_) {
        if (!try_send(bytes_of(wire::Header{.kind = wire::Kind::credit, .number = next_number_}), {}))
            return false;
    }
    return true;
}

bool Channel::admit_other(const wire::Header& header, Bytes packet) {
    if (!wire::is_numbered(header.kind)) return true;
    if (wire::takes_credit(header.kind))
        credit_.use(packet.size());
    else if (header.kind != wire::Kind::answer)
        wire::require(packet.size() == sizeof header, "a throttle or credit has a payload");
    if (header.number == expected_number_) [[likely]] {
        consume_number(header.kind, packet.size());
        return true;
    }
    wire::require(header.number - expected_number_ < max_early_distance, "a request is far out of order");
    wire::require(overflow().early.try_emplace(header.number, packet.begin(), packet.end()).second,
                  "a request came twice");
    credit_.hold(packet.size());
    return false;
}

Channel::Packet Channel::next_early() {
    credit_.check();
    if (!overflow_ || failed()) return {};
    auto held = overflow_->early.extract(expected_number_);
    if (!held) return {};
    trim_overflow();
    Bytes packet = held.mapped();
    const std::size_t size = packet.size();
    credit_.release(size);
    consume_number(wire::expect<wire::Header>(packet).kind, size);
    return std::move(held.mapped());
}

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

Channel::Overflow& Channel::overflow() {
    if (!overflow_) overflow_ = std::make_unique<Overflow>();
    return *overflow_;
}

void Channel::trim_overflow() {
    if (overflow_->replies.empty() && overflow_->early.empty()) overflow_.reset();
}

}  // namespace srd::rdm
