// A link's timers, and what it does at the end of a poll.
#include "device/udp/link.hpp"

#include <array>

namespace srd::udp {
namespace {

constexpr Duration max_probe_interval = 200ms;
constexpr Duration closing_patience = 100ms;
// A peer whose program does not poll answers within less.
constexpr Duration silence_to_doubt_rails = 2ms;
constexpr std::size_t send_states_kept = 64;
// However many peers are waited for, knocks keep to this pace on average.
constexpr Duration knock_interval = 1ms;
constexpr long knock_burst = 256;
constexpr long small_crowd = 8;
constexpr long largest_crowd = 4 * small_crowd;

}  // namespace

void UdpLinkContext::free_idle_send_states() {
    for (; send_state_count > send_states_kept; --send_state_count) {
        SendState& oldest = *send_states.front();
        if (!oldest.window.empty()) return send_states.push_back(oldest);
        oldest.holder.reset();
    }
}

bool UdpLinkContext::trim() {
    bool all = true;
    for (SendState& state : send_states) all &= state.window.trim();
    blocks.trim();
    network.trim();
    return all;
}

UdpLink::UdpLink(ConnectionId id, UdpLinkContext& shared, const Address& peer,
                 std::unique_ptr<Contact> contact)
    : id_(id),
      shared_(shared),
      peer_(peer),
      answer_route_(contact->first().way.route),
      contact_(std::move(contact)) {
    abilities_.slow_round_trips = true;
}

UdpLink::~UdpLink() {
    shared_.timers.cancel(*this);
    if (sending_) --shared_.send_state_count;
}

// At 100 Gbit/s, which is more than one socket takes.
std::size_t UdpLink::path_capacity() const { return history_.round_trip.least() / 1us * 12'500; }

LinkHealth UdpLink::health() const {
    const RoundTrip& round_trip = history_.round_trip;
    return {"udp", round_trip.least() > 0s ? round_trip.smoothed() : 0s, packets_sent_, resends_,
            sending_ ? sending_->window.congestion_window() : 0};
}

// An ack needs no memory and no answer.
void UdpLink::knock() {
    if (state_ != State::up || probe_at_ != never) return;
    const Time now = shared_.network.now();
    if (now < shared_.next_knock) return;
    shared_.next_knock = std::max(shared_.next_knock, now - knock_burst * knock_interval) + knock_interval;
    send_bare_ack();
}

// From the first port, the only one that is sure to hear a refusal or a reset.
void UdpLink::send_bare_ack() {
    answer_route_ = route();
    answer_path_ = 0;
    send_ack();
}

void UdpLink::flush(Time now) {
    report_advance();
    if (rails_ && state_ == State::up) [[unlikely]]
        tend_rails(now);
    if (state_ == State::up) {
        if (sending_) sending_->window.seal();
        if (sending_ && sending_->window.has_output() && !send_data(shared_.network.now())) {
            abort(Status::local_access);
        } else if (ack_at_ <= now) {
            if (sending_) sending_->habit.on_ack_sent(now);
            send_ack();
        }
    }
    schedule();
}

void UdpLink::report_advance() {
    if (std::exchange(advanced_, false) && state_ == State::up && owner)
        shared_.context.events.on_advance(*this);
}

void UdpLink::on_timer(Time now) {
    mark_dirty();
    if (sending_ && sending_->window.loss_deadline() <= now) sending_->window.detect_losses(now);
    if (retry_at_ <= now) {
        retry_at_ = never;
        advanced_ = true;
    }
    if (state_ == State::connecting && contact_->refused_at() <= now) return fail(Status::no_destination);
    if (probe_at_ <= now) on_silence(now);
}

Time UdpLink::deadline() const {
    if (state_ == State::connecting) return std::min(probe_at_, contact_->refused_at());
    if (state_ != State::up) return state_ == State::ended ? never : probe_at_;
    return std::min({ack_at_, probe_at_, retry_at_, sending_ ? sending_->window.loss_deadline() : never,
                     rails_ ? rails_->deadline() : never});
}

void UdpLink::on_silence(Time now) {
    const Duration timeout = state_ == State::closing ? closing_patience : shared_.context.settings.timeout;
    silence_ += probe_interval_;
    shared_.network.expect_refusals();
    if (timeout > 0s && silence_ >= timeout)
        return fail(state_ == State::up ? Status::unresponsive : Status::unreachable);

    if (state_ == State::up) {
        sending_->window.probe();
        send_data(now);
        send_bare_ack();  // second, since the peer's socket may have room for one datagram only
        if (rails_ && silence_ >= silence_to_doubt_rails) rails_->doubt(now);
    } else {
        repeat_handshake();
    }
    // The first eight come in quick succession, since each tries another path.
    const bool searching = state_ == State::up && silence_ < 20 * history_.round_trip.probe_interval();
    // Where many links wait at once, the hosts may be overloaded, and probes must not add to that.
    const long crowd = std::min(static_cast<long>(shared_.timers.size()), largest_crowd);
    const Duration growth = crowd > small_crowd ? 3 * probe_interval_ : probe_interval_ / (searching ? 4 : 1);
    probe_interval_ =
        std::min(probe_interval_ + growth, longest_probe_interval() * std::max(1L, crowd / small_crowd));
    probe_at_ = now + probe_interval_;
}

void UdpLink::expect_answer(Time now) {
    probe_interval_ = std::min(history_.round_trip.probe_interval(), longest_probe_interval());
    probe_at_ = now + probe_interval_;
}

// Enough tries that loss alone does not use them all up.
Duration UdpLink::longest_probe_interval() const {
    const Duration timeout = state_ == State::closing ? closing_patience : shared_.context.settings.timeout;
    const Duration share = timeout > 0s ? std::min(timeout / 32, max_probe_interval) : max_probe_interval;
    return std::clamp(2 * history_.round_trip.least(), share, 2 * share);
}

UdpHeader UdpLink::make_header(UdpKind kind) const {
    UdpHeader header{.kind = kind,
                     .marks = marks_,
                     .to = peer_id_,
                     .from = id_,
                     .ack = static_cast<std::uint32_t>(arrivals_.next())};
    if (saw_resend_) header.add(UdpHeader::saw_resend);
    if (lacked_memory_) header.add(UdpHeader::no_memory);
    return header;
}

Trouble UdpLink::send_control(const Route& to, PathIndex path, UdpHeader header, Bytes body) {
    path = static_cast<PathIndex>(path % shared_.context.settings.paths);
    header.set_path(path);
    std::array<std::byte, sizeof(UdpHeader) + ReceiveWindow::max_bitmap_size> datagram;
    MutableBytes output = datagram;
    put(output, header);
    copy_bytes(output.data(), body.data(), body.size());
    return trouble_of(shared_.network.send(to, path, {Bytes(datagram).first(sizeof header + body.size())}));
}

void UdpLink::mark_dirty() {
    if (linked()) return;
    shared_.dirty.push_back(*this);
    shared_.busy.store(true, std::memory_order_relaxed);
}

void UdpLink::schedule() {
    if (const Time time = deadline(); time == never)
        shared_.timers.cancel(*this);
    else
        shared_.timers.ring_by(*this, time);
}

}  // namespace srd::udp
