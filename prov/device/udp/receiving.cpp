// From a link's datagrams to packets for the layer above, and acks for the peer.
#include <array>

#include "device/udp/link.hpp"

namespace srd::udp {
namespace {

using Arrival = ReceiveWindow::Arrival;

constexpr unsigned datagrams_per_ack = 32;

bool well_framed(Bytes frames) {
    while (const std::size_t length = take<FrameLength>(frames).value_or(0)) {
        if (length > frames.size()) return false;
        frames = frames.subspan(length);
    }
    return true;
}

}  // namespace

bool UdpLink::on_datagram(const UdpHeader& header, Bytes body, Congestion congestion, Time now) {
    mark_dirty();
    const bool up = state_ == State::up;
    if (up) answer_path_ = header.path;
    switch (header.kind) {
    case UdpKind::data: return !up || on_data(header, body, congestion, now);
    case UdpKind::piece: return !up || on_piece(header, body, congestion, now);
    case UdpKind::ack:
        return !up || (body.size() <= ReceiveWindow::max_bitmap_size && on_ack(header, body, now));
    case UdpKind::challenge: return on_challenge(body, now);
    case UdpKind::welcome: return on_welcome(header, body, now);
    case UdpKind::echo: return !up || (body.empty() && on_echo(header.sequence, now));
    case UdpKind::size_probe: {
        UdpHeader echo = make_header(UdpKind::echo);
        echo.sequence = static_cast<std::uint32_t>(sizeof header + body.size());
        if (up) send_control(echo);
        return true;
    }
    case UdpKind::close:
    case UdpKind::reset:
        if (body.empty()) on_ending(header, now);
        return body.empty();
    default: return false;
    }
}

bool UdpLink::on_data(const UdpHeader& header, Bytes frames, Congestion congestion, Time now) {
    // Checked whole first: once recorded, a datagram counts as delivered.
    if (!well_framed(frames) || arrivals_.judge(header.sequence) == Arrival::impossible ||
        !on_ack(header, {}, now))
        return false;
    const Arrival arrival = arrivals_.record(header.sequence);
    const bool prompt = arrival != Arrival::in_order || (header.flags & UdpHeader::ack_now) ||
                        ++unacknowledged_ >= datagrams_per_ack;
    // It outlasts the next ack, which may be lost.
    saw_resend_ = (header.flags & UdpHeader::resent) || (saw_resend_ && ack_at_ != never);
    ack_at_ = std::min(ack_at_, prompt ? now : now + ack_delay);

    Stats& stats = shared_.context.stats;
    if (arrival == Arrival::duplicate) {
        ++stats.udp_duplicates;
        return true;
    }
    if (congestion == Congestion::marked) {
        ++marks_;
        ++stats.udp_congestion_marks;
    }
    while (const std::size_t length = take<FrameLength>(frames).value_or(0)) {
        if (state_ != State::up) break;
        ++stats.udp_packets_received;
        shared_.context.events.on_packet(*this, frames.first(length));
        frames = frames.subspan(length);
    }
    return true;
}

bool UdpLink::on_piece(const UdpHeader& header, Bytes body, Congestion congestion, Time now) {
    const auto piece = take<Piece>(body);
    if (!piece || !Reassembly::well_formed(*piece, body)) return false;
    const Arrival arrival = arrivals_.judge(header.sequence);
    if (arrival == Arrival::duplicate || arrival == Arrival::impossible)
        return on_data(header, {}, congestion, now);

    if (!pieces_) pieces_ = std::make_unique<Reassembly>();
    pieces_->forget_before(arrivals_.next());
    const std::vector<std::byte> frames =
        pieces_->add(expand(header.sequence, arrivals_.next()), *piece, body);
    if (pieces_->empty()) pieces_.reset();
    return frames.empty() || on_data(header, frames, congestion, now);
}

bool UdpLink::on_ack(const UdpHeader& header, Bytes bitmap, Time now) {
    if (!sending_) return expand(header.ack, history_.acknowledged) <= history_.acknowledged;
    const SendWindow::AckResult result = sending_->window.on_ack(header, bitmap, now);
    if (result == SendWindow::AckResult::progress) {
        advanced_ = true;
        probe_at_ = never;
        silence_ = {};
        if (sending_->window.awaits_ack()) expect_answer(now);
    }
    return result != SendWindow::AckResult::impossible;
}

void UdpLink::send_ack() {
    std::array<std::byte, ReceiveWindow::max_bitmap_size> bitmap{};
    send_control(make_header(UdpKind::ack), Bytes(bitmap).first(arrivals_.write_bitmap(bitmap)));
    note_ack_sent();
}

void UdpLink::note_ack_sent() {
    ack_at_ = never;
    unacknowledged_ = 0;
}

}  // namespace srd::udp
