// From a link's packets to the network, in datagrams that the path takes.
#include <array>

#include "device/udp/link.hpp"

namespace srd::udp {
namespace {

// A doorbell this soon after the last, with no poll between, is part of a burst and may wait for company.
constexpr Duration burst_gap = 3us;

constexpr Duration batch_time = 20us;
// Then the link waits for a poll, whose acks free blocks while they are still in the CPU's cache.
constexpr unsigned batches_per_turn = 3;

// The kernel takes about as long over a datagram's two iovecs as we do to copy 1.5 KB within the cache. So in
// Ethernet's datagrams a loan pays only for a payload that is not in the cache.
constexpr std::size_t least_loan = 4 * MiB;
constexpr std::size_t least_jumbo_loan = 16 * KiB;
constexpr std::size_t jumbo_size = 4 * KiB;

// With less in flight, another rail would not help.
constexpr std::size_t bulk_size = 8 * KiB;

constexpr Duration full_socket_pause = 20us;
constexpr Duration no_memory_pause = 1ms;
// A datagram that has been sent this often may be too large for its path.
constexpr unsigned sends_before_size_probes = 2;
constexpr unsigned sends_before_pieces = 3;

}  // namespace

MutableBytes UdpLink::make_room(std::size_t least, std::size_t most, std::uintptr_t) try {
    if (state_ != State::up) return {};
    if (!sending_) [[unlikely]] {
        sending_ = std::make_unique<SendState>(sending_, history_, shared_.blocks,
                                               shared_.context.settings.paths, rails_.get());
        shared_.send_states.push_back(*sending_);
        ++shared_.send_state_count;
    }
    if (sending_->resumes_at_poll > shared_.polls) [[unlikely]] {
        retry_at_ = Time{};
        mark_dirty();
        return {};
    }
    return sending_->window.reserve(least, most);
} catch (const std::bad_alloc&) {
    const Time now = shared_.network.now();
    if (lacked_memory_ && retry_at_ != never) return {};  // or each try would count as work
    retry_at_ = now + no_memory_pause;
    hold_peer(now + longest_probe_interval());  // which may be waiting for an answer
    return {};
}

Handover UdpLink::commit(std::size_t size) {
    sending_->window.commit(size);
    on_staged();
    return Handover::staged;
}

bool UdpLink::borrows(const Slice& payload) const {
    const std::size_t least = history_.datagram_size >= jumbo_size ? least_jumbo_loan : least_loan;
    return payload.size >= least && shared_.network.takes_trains();
}

void UdpLink::gather(std::size_t headers, const Slice& payload) {
    sending_->window.gather(headers, payload.bytes());
    on_staged();
}

bool UdpLink::recall(Ticket ticket) {
    // A link that has failed sends no more, and its loans may be why.
    if (sending_ && state_ == State::up) sending_->window.recall(static_cast<Sequence>(ticket));
    return true;
}

void UdpLink::on_staged() {
    ++packets_sent_;
    ++shared_.context.stats.udp_packets_sent;
    mark_dirty();
    if (sending_->window.has_full_batch() && retry_at_ == never) send_full_batch();
}

void UdpLink::send_full_batch() {
    // The time that it takes to fill a batch and send it is no gap in a burst.
    const Time now = shared_.network.now();
    send_data(now);
    if (++sending_->full_batches % batches_per_turn == 0) sending_->resumes_at_poll = shared_.polls + 1;
    if (now - sending_->last_doorbell < burst_gap + batch_time)
        sending_->last_doorbell = shared_.network.now();
}

void UdpLink::ring_doorbell() {
    if (!linked() || !sending_ || state_ != State::up) return;
    SendState& sending = *sending_;
    const Time now = shared_.network.now();
    if (sending.last_doorbell_poll == shared_.polls && now - sending.last_doorbell < burst_gap) {
        sending.last_doorbell = now;
        return shared_.context.activity.wake_by(shared_.hold_limit.on_held(now));
    }
    sending.window.seal();
    send_data(now);
    schedule();
    if (retry_at_ != never)
        shared_.context.activity.wake_by(std::max(retry_at_, shared_.hold_limit.on_held(now)));
    sending.last_doorbell = shared_.network.now();
    sending.last_doorbell_poll = shared_.polls;
}

Ticket UdpLink::take_ticket(Urgency urgency) {
    if (!sending_) return Ticket{history_.acknowledged};
    if (urgency == Urgency::prompt) sending_->window.want_prompt_ack();
    return Ticket{sending_->window.end()};
}

bool UdpLink::send_data(Time now) {
    SendWindow& window = sending_->window;
    SizeSearch& search = sending_->size_search;
    shared_.send_states.push_back(*sending_);
    std::array<Loan, max_batch_datagrams> loans;
    while (window.has_output()) {
        if (now < window.paced_until()) {
            retry_at_ = window.paced_until();
            break;
        }
        const SendWindow::Batch batch = window.next_batch(make_header(UdpKind::data), loans);
        const std::size_t size = batch.train.segment_size;
        const bool suspect = batch.vain_tries >= sends_before_size_probes && size > min_datagram_size;
        const Rail* const rail = rails_ ? &(*rails_)[batch.rail] : nullptr;
        const Route& to = rail ? rail->route : answer_route_;
        const bool too_large = size > history_.datagram_size || (rail && size > rail->datagram_size);
        const Network::Sent sent = too_large || (suspect && batch.vain_tries >= sends_before_pieces)
                                       ? send_in_pieces(to, batch.path, batch.train)
                                       : shared_.network.send(to, batch.path, batch.train);
        if (sent == Network::Sent::not_now || sent == Network::Sent::unreadable) {
            retry_at_ = now + full_socket_pause;
            return sent == Network::Sent::not_now;
        }

        window.mark_sent(batch, now);
        if (const Trouble trouble = trouble_of(sent); trouble != Trouble::none) [[unlikely]]
            note_trouble(to, trouble, now);
        if (rail) {
            rails_->on_sent(window.outstanding() >= bulk_size, now);
            if (batch.rail != rails_->leader()) shared_.context.stats.udp_datagrams_spread += batch.count;
        }
        if (batch.earlier_sends > 0) {
            resends_ = (resends_ + batch.count) & (UINT64_MAX >> 16);
            shared_.context.stats.udp_resends += batch.count;
        }
        sending_->habit.on_data_sent(now);
        if (probe_at_ == never) expect_answer(now);
        if (!arrivals_.has_gaps()) note_ack_sent();

        if (sent == Network::Sent::too_large)
            set_datagram_size(std::min<std::size_t>(history_.datagram_size, size_limit()), now);
        const Duration round_trip = history_.round_trip.smoothed();
        if (suspect ? search.begin_for_loss(now, round_trip)
                    : history_.datagram_size < agreed_size_ && search.begin_for_width(now, round_trip))
            send_size_probes();
    }
    return true;
}

Network::Sent UdpLink::send_in_pieces(const Route& to, PathIndex path, Train train) {
    while (!train.empty()) {
        std::array<std::byte, max_datagram_size> datagram;
        Bytes whole = train.pop().copy_to(datagram);
        UdpHeader header = take<UdpHeader>(whole).value_or(UdpHeader{});
        header.kind = UdpKind::piece;

        std::array<std::byte, round_up(max_datagram_size, piece_size) / piece_size * min_datagram_size>
            pieces;
        MutableBytes output = pieces;
        for (Piece piece{static_cast<std::uint16_t>(whole.size()), 0}; !whole.empty(); ++piece.index) {
            const std::size_t size = std::min(piece_size, whole.size());
            put(output, header);
            put(output, piece);
            put_bytes(output, whole.first(size));
            whole = whole.subspan(size);
        }
        shared_.network.send(to, path, {Bytes(pieces.data(), output.data()), min_datagram_size});
    }
    return Network::Sent::yes;
}

void UdpLink::send_size_probes() {
    std::array<std::byte, max_datagram_size> datagram{};
    UdpHeader header = make_header(UdpKind::size_probe);
    header.set_path(history_.path);
    std::memcpy(datagram.data(), &header, sizeof header);
    std::size_t last = 0;
    for (const std::size_t size : SizeSearch::probe_sizes(size_limit())) {
        if (std::exchange(last, size) != size)
            shared_.network.send(route(), history_.path, {Bytes(datagram).first(size)});
    }
}

bool UdpLink::on_echo(std::size_t size, Time now) {
    if (size < min_datagram_size || size > agreed_size_) return false;
    if (!sending_) return true;
    if (const auto found = sending_->size_search.on_echo(size, history_.datagram_size))
        set_datagram_size(*found, now);
    else
        send_size_probes();
    return true;
}

std::size_t UdpLink::size_limit() const {
    return std::clamp<std::size_t>(shared_.network.datagram_size(route()), min_datagram_size, agreed_size_);
}

void UdpLink::set_datagram_size(std::size_t size, Time now) {
    if (size == history_.datagram_size) return;
    if (sending_) sending_->window.seal();
    const std::size_t before = std::exchange(history_.datagram_size, static_cast<std::uint16_t>(size));
    if (sending_ && size < before) {
        sending_->size_search.on_narrowed(now);
        sending_->window.on_narrowed(now);
        ++shared_.context.stats.udp_mtu_reductions;
    }
    abilities_.packet_size = size - packet_overhead;
}

}  // namespace srd::udp
