#include "device/udp/link.hpp"

#include <array>

namespace srd::udp {
namespace {

// A doorbell this soon after the last, with no poll between, is part of a burst and may wait for company...
constexpr Duration burst_gap = 3us;
// ...but no longer than this, even if the program makes no further call.
constexpr Duration max_hold = 250us;

constexpr unsigned datagrams_per_ack = 32;
constexpr Duration max_probe_interval = 200ms;
constexpr Duration closing_patience = 100ms;
constexpr Duration full_socket_pause = 20us;

}  // namespace

UdpLink::UdpLink(ConnectionId id, LinkCommons& commons, const Address& peer)
    : commons_(commons),
      id_(id),

      peer_(peer),
      route_(peer.place()),
      sender_(commons.blocks) {}

MutableBytes UdpLink::reserve(std::size_t least, std::size_t most) {
    if (state_ != State::up) return {};
    return sender_.reserve(least, most);
}

void UdpLink::commit(std::size_t size) {
    sender_.commit(size);
    ++commons_.context.stats.udp_packets_sent;
    mark_dirty();
    if (sender_.has_full_batch()) send_data(commons_.network.now());
}

void UdpLink::ring_doorbell() {
    if (!Hook<Dirty>::linked() || state_ != State::up) return;
    const Time now = commons_.network.now();
    if (last_doorbell_poll_ == commons_.polls && now - last_doorbell_ < burst_gap) {
        last_doorbell_ = now;
        return commons_.context.attention.need_by(now + max_hold);
    }
    sender_.seal();
    send_data(now);
    schedule();
    last_doorbell_ = commons_.network.now();
    last_doorbell_poll_ = commons_.polls;
}

Ticket UdpLink::take_ticket(Urgency urgency) {
    if (urgency == Urgency::prompt) sender_.want_prompt_ack();
    return Ticket{sender_.end()};
}

void UdpLink::start_connecting() {
    send_greeting(Kind::hello);
    expect_answer(commons_.network.now());
    mark_dirty();
}

void UdpLink::on_hello(const Place& from, const Header& header, const Greeting& greeting) {
    if (state_ == State::connecting) {
        route_ = from;
        learn(header, greeting);
        state_ = State::accepting;
        expect_answer(commons_.network.now());
        mark_dirty();
    }
    if (state_ == State::accepting || state_ == State::up) send_greeting(Kind::welcome);
}

void UdpLink::learn(const Header& header, const Greeting& greeting) {
    peer_id_ = header.from;
    peer_.qkey = greeting.sender.qkey;
    const std::size_t size =
        std::min<std::size_t>(commons_.network.datagram_size(route_), greeting.datagram_size);
    const std::size_t datagram_size = std::clamp(size, min_datagram_size, max_datagram_size);
    sender_.configure(datagram_size, greeting.receive_window);
    abilities_.packet_size = datagram_size - packet_overhead;
}

void UdpLink::come_up() {
    state_ = State::up;
    probe_at_ = never;
    silence_ = {};
    advanced_ = true;
    mark_dirty();
}

void UdpLink::on_datagram(const Header& header, Bytes body, Time now) {
    mark_dirty();
    const bool ending = header.kind == Kind::reset || header.kind == Kind::close;
    if (state_ == State::up && header.kind == Kind::close) on_ack(header, {}, now);
    if (ending) {
        const auto status = static_cast<Status>(header.sequence);
        const bool expected = status == Status::no_destination || status == Status::feature_mismatch;
        return fail(expected ? status : Status::remote_abort);
    }
    if (state_ == State::connecting && header.kind == Kind::welcome) {
        const auto greeting = take<Greeting>(body);
        if (!greeting) return void(++commons_.context.stats.udp_bad_datagrams);
        learn(header, *greeting);
        come_up();
    }
    if (state_ != State::up) return;
    if (header.kind == Kind::welcome) ack_at_ = now;
    if (header.kind == Kind::data) on_data(header, body, now);
    if (header.kind == Kind::ack) on_ack(header, body, now);
}

void UdpLink::on_refusal() {
    // A named service may not have started yet.
    if (state_ != State::connecting || peer_.qkey != Address::any_qkey) fail(Status::no_destination);
}

void UdpLink::on_data(const Header& header, Bytes frames, Time now) {
    Stats& stats = commons_.context.stats;
    // Checked whole first: once recorded, a datagram counts as delivered.
    for (Bytes rest = frames; const std::size_t length = take<FrameLength>(rest).value_or(0);) {
        if (length > rest.size()) return void(++stats.udp_bad_datagrams);
        rest = rest.subspan(length);
    }
    const ReceiveWindow::Arrival arrival = receiver_.record(header.sequence);
    if (arrival == ReceiveWindow::Arrival::impossible) return void(++stats.udp_bad_datagrams);
    on_ack(header, {}, now);

    const bool prompt = arrival != ReceiveWindow::Arrival::in_order || (header.flags & Header::ack_now) ||
                        ++unacknowledged_ >= datagrams_per_ack;
    ack_at_ = std::min(ack_at_, prompt ? now : now + ack_delay);
    if (arrival == ReceiveWindow::Arrival::duplicate) return void(++stats.udp_duplicates);

    while (const std::size_t length = take<FrameLength>(frames).value_or(0)) {
        if (state_ != State::up) return;
        ++stats.udp_packets_received;
        commons_.context.events.on_packet(*this, frames.first(length));
        frames = frames.subspan(length);
    }
}

void UdpLink::on_ack(const Header& header, Bytes bitmap, Time now) {
    const SendWindow::AckResult result = sender_.on_ack(header.ack, bitmap, now);
    if (result == SendWindow::AckResult::impossible) ++commons_.context.stats.udp_bad_datagrams;
    if (result != SendWindow::AckResult::progress) return;
    advanced_ = true;
    probe_at_ = never;
    silence_ = {};
    if (sender_.in_flight()) expect_answer(now);
}

void UdpLink::report_advance() {
    if (std::exchange(advanced_, false) && state_ == State::up) commons_.context.events.on_advance(*this);
}

void UdpLink::flush(Time now) {
    report_advance();
    if (state_ == State::up) {
        sender_.seal();
        if (sender_.has_output()) send_data(commons_.network.now());
        if (ack_at_ <= now) send_ack();
    }
    schedule();
}

void UdpLink::on_timer(Time now) {
    if (sender_.loss_deadline() <= now) sender_.detect_losses(now);
    if (probe_at_ <= now) on_silence(now);
    retry_send_at_ = never;
    mark_dirty();
}

Time UdpLink::deadline() const {
    if (state_ != State::up) return state_ == State::ended ? never : probe_at_;
    return std::min({ack_at_, probe_at_, retry_send_at_, sender_.loss_deadline()});
}

void UdpLink::on_silence(Time now) {
    const Duration timeout = state_ == State::closing ? closing_patience : commons_.context.settings.timeout;
    silence_ += probe_interval_;
    if (timeout > 0s && silence_ >= timeout)
        return fail(state_ == State::up ? Status::unresponsive : Status::unreachable);

    if (state_ == State::connecting) send_greeting(Kind::hello);
    if (state_ == State::accepting) send_greeting(Kind::welcome);
    if (state_ == State::closing) send_close();
    if (state_ == State::up) sender_.probe();
    // Enough tries that loss alone does not use them all up.
    const Duration longest = timeout > 0s ? std::min(timeout / 16, max_probe_interval) : max_probe_interval;
    probe_interval_ = std::max(std::min(2 * probe_interval_, longest), sender_.round_trip().smoothed());
    probe_at_ = now + probe_interval_;
}

void UdpLink::close(Status status) {
    owner = nullptr;
    mark_dirty();
    if (state_ == State::connecting) state_ = State::ended;
    if (state_ != State::up && state_ != State::accepting) return;
    state_ = State::closing;
    close_status_ = status;
    silence_ = {};
    send_close();
    expect_answer(commons_.network.now());
}

void UdpLink::fail(Status status) {
    report_advance();
    // A peer that was only suspended learns of this as soon as it wakes.
    if (status == Status::unresponsive && state_ == State::up) {
        close_status_ = Status::remote_abort;
        send_close();
    }
    state_ = State::ended;
    mark_dirty();
    if (owner) commons_.context.events.on_failure(*this, status);
    owner = nullptr;
}

Header UdpLink::make_header(Kind kind) const {
    return {.kind = kind, .to = peer_id_, .from = id_, .ack = static_cast<std::uint32_t>(receiver_.next())};
}

void UdpLink::send_greeting(Kind kind) {
    Network& network = commons_.network;
    std::array<std::byte, sizeof(Header) + sizeof(Greeting)> datagram;
    MutableBytes output = datagram;
    put(output, make_header(kind));
    put(output, Greeting{.sender = commons_.address,
                         .recipient_qkey = peer_.qkey,

                         .datagram_size = static_cast<std::uint32_t>(network.datagram_size(route_)),
                         .receive_window = static_cast<std::uint32_t>(network.receive_window())});
    network.send(route_, datagram, datagram.size());
}

void UdpLink::send_ack() {
    std::array<std::byte, sizeof(Header) + ReceiveWindow::max_bitmap_size> datagram{};
    MutableBytes output = datagram;
    put(output, make_header(Kind::ack));
    const std::size_t size = sizeof(Header) + receiver_.write_bitmap(output);
    commons_.network.send(route_, Bytes(datagram).first(size), size);
    ack_at_ = never;
    unacknowledged_ = 0;
}

// It carries the last ack, without which the peer would fail a send that has arrived.
void UdpLink::send_close() {
    Header header = make_header(Kind::close);
    header.sequence = static_cast<std::uint32_t>(close_status_);
    commons_.network.send(route_, bytes_of(header), sizeof header);
}

void UdpLink::send_data(Time now) {
    while (sender_.has_output()) {
        const SendWindow::Batch batch = sender_.next_batch(make_header(Kind::data));
        if (!commons_.network.send(route_, batch.bytes, batch.segment_size)) {
            retry_send_at_ = now + full_socket_pause;
            return;
        }
        sender_.mark_sent(batch, now);
        if (batch.resend) commons_.context.stats.udp_resends += batch.count;
        if (probe_at_ == never) expect_answer(now);
        if (!receiver_.has_gaps()) {
            ack_at_ = never;
            unacknowledged_ = 0;
        }
    }
}

void UdpLink::expect_answer(Time now) {
    probe_interval_ =
        std::min(sender_.round_trip().probe_interval(), max_probe_interval + sender_.round_trip().smoothed());
    probe_at_ = now + probe_interval_;
}

void UdpLink::mark_dirty() {
    if (Hook<Dirty>::linked()) return;
    commons_.dirty.push_back(*this);
    commons_.busy.store(true, std::memory_order_relaxed);
}

void UdpLink::schedule() {
    const Time time = deadline();
    if (time == never) return Hook<Timed>::unlink();
    if (!Hook<Timed>::linked()) commons_.timed.push_back(*this);
    commons_.next_timer = std::min(commons_.next_timer, time);
}

}  // namespace srd::udp
