// From a link's datagrams to packets for the layer above, and acks for the peer.
#include <array>

#include "device/udp/link.hpp"

namespace srd::udp {
namespace {

using Arrival = ReceiveWindow::Arrival;

constexpr unsigned datagrams_per_ack = 32, most_datagrams_per_ack = 128;
// Between tries of what a peer had no memory for.
constexpr Duration held_pause = 2ms;

bool well_framed(Bytes frames) {
    while (const std::size_t length = take<FrameLength>(frames).value_or(0)) {
        if (length > frames.size()) return false;
        frames = frames.subspan(length);
    }
    return true;
}

}  // namespace

bool UdpLink::on_datagram(const Route& from, const UdpHeader& header, Bytes body, Congestion congestion,
                          Time now) {
    mark_dirty();
    const bool up = state_ == State::up;
    const bool only_probes = header.kind == UdpKind::rail_probe || header.kind == UdpKind::rail_echo;
    if (up && !only_probes) {
        answer_path_ = header.path;
        if (rails_ && from.gid != answer_route_.gid && rails_->includes(from.gid))
            answer_route_.gid = from.gid;
        if (from.gid == answer_route_.gid) answer_route_.socket = from.socket;
    }
    if (header.flags & UdpHeader::no_memory) [[unlikely]]
        on_held(now);
    switch (header.kind) {
    case UdpKind::data: return !up || on_data(header, body, congestion, now);
    case UdpKind::piece: return !up || on_piece(header, body, congestion, now);
    case UdpKind::ack:
        return !up || (body.size() <= ReceiveWindow::max_bitmap_size && on_ack(header, body, now));
    case UdpKind::challenge: return on_challenge(header, body, now);
    case UdpKind::welcome: return on_welcome(header, body, now);
    case UdpKind::echo: return !up || (body.empty() && on_echo(header.sequence, now));
    case UdpKind::size_probe: {
        UdpHeader echo = make_header(UdpKind::echo);
        echo.sequence = static_cast<std::uint32_t>(sizeof header + body.size());
        if (up) send_control(echo);
        return true;
    }
    case UdpKind::rail_probe: return on_rail_probe(from, header, body);
    case UdpKind::rail_echo: return !up || on_rail_echo(header, body, now);
    case UdpKind::close:
    case UdpKind::reset:
        if (body.empty()) on_ending(from, header, now);
        return body.empty();
    default: return false;
    }
}

bool UdpLink::on_data(const UdpHeader& header, Bytes frames, Congestion congestion, Time now) {
    // Checked whole first, so that none of a malformed datagram goes up.
    const Arrival arrival = arrivals_.judge(header.sequence);
    if (!well_framed(frames) || arrival == Arrival::impossible || !on_ack(header, {}, now)) return false;

    Stats& stats = shared_.context.stats;
    if (arrival == Arrival::duplicate) {
        ++stats.udp_duplicates;
    } else if (arrivals_.sealed()) [[unlikely]] {
        return true;
    } else if (!raise_packets(header.sequence, frames)) [[unlikely]] {
        hold_peer(now);
        return true;
    } else if (congestion == Congestion::marked) {
        ++marks_;
        ++stats.udp_congestion_marks;
    }
    arrivals_.record(header.sequence);

    // It outlasts the next ack, which may be lost.
    saw_resend_ = (header.flags & UdpHeader::resent) || (saw_resend_ && ack_at_ != never);
    plan_ack(header, arrival == Arrival::in_order, now);
    return true;
}

void UdpLink::plan_ack(const UdpHeader& header, bool in_order, Time now) {
    if (unacknowledged_ < UINT8_MAX) ++unacknowledged_;
    const bool many = unacknowledged_ >= datagrams_per_ack, asked = header.flags & UdpHeader::ack_now;
    const bool urgent =
        !in_order || (header.flags & UdpHeader::resent) || unacknowledged_ >= most_datagrams_per_ack;
    if (urgent || ((many || asked) && !(sending_ && sending_->habit.on_asked(now, !asked))))
        ack_at_ = std::min(ack_at_, now);
    else if (ack_at_ > now + ack_delay ||
             (many && ack_at_ > now))  // no answer comes before a long message ends
        ack_at_ = now + ack_delay;
}

bool UdpLink::raise_packets(std::uint32_t sequence, Bytes frames) {
    std::uint16_t* const taken = arrivals_.packets_taken(sequence);
    if (!taken) return false;
    for (unsigned index = 0; const std::size_t length = take<FrameLength>(frames).value_or(0); ++index) {
        if (index == *taken) {
            if (state_ != State::up || !shared_.context.events.on_packet(*this, frames.first(length)))
                return false;
            ++*taken;
            ++shared_.context.stats.udp_packets_received;
        }
        frames = frames.subspan(length);
    }
    return true;
}

// Whatever has been acknowledged has been raised already.
bool UdpLink::seal() {
    arrivals_.seal();
    return true;
}

void UdpLink::hold_peer(Time by) {
    lacked_memory_ = true;
    ack_at_ = std::min(ack_at_, by);
    mark_dirty();
    // It is the owner that found no memory for the link, which has no acks yet.
    if (state_ != State::accepting) return;
    silence_ = {};
    send_ack();
}

void UdpLink::on_held(Time now) {
    if (state_ != State::up && state_ != State::connecting) return;
    if (sending_) sending_->window.excuse_losses();
    silence_ = {};
    if (probe_at_ != never) {
        probe_interval_ =
            std::min(std::max(history_.round_trip.probe_interval(), held_pause), longest_probe_interval());
        probe_at_ = std::min(probe_at_, now + probe_interval_);
    }
    if (owner) shared_.context.events.on_alive(*this);
}

bool UdpLink::on_piece(const UdpHeader& header, Bytes body, Congestion congestion, Time now) {
    const auto piece = take<Piece>(body);
    if (!piece || !Reassembly::well_formed(*piece, body)) return false;
    const Arrival arrival = arrivals_.judge(header.sequence);
    if (arrival == Arrival::duplicate || arrival == Arrival::impossible)
        return on_data(header, {}, congestion, now);

    const std::vector<std::byte> frames = arrivals_.add_piece(header.sequence, *piece, body);
    return frames.empty() || on_data(header, frames, congestion, now);
}

bool UdpLink::on_ack(const UdpHeader& header, Bytes bitmap, Time now) {
    if (!sending_) return expand(header.ack, history_.acknowledged) <= history_.acknowledged;
    const SendWindow::AckResult result = sending_->window.on_ack(header, bitmap, now);
    proven_paths_ = static_cast<std::uint16_t>(proven_paths_ | sending_->window.proven_paths());
    if (result == SendWindow::AckResult::progress) {
        advanced_ = true;
        trouble_ = Trouble::none;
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
    lacked_memory_ = false;
}

}  // namespace srd::udp
