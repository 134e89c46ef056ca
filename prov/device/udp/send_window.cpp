#include "device/udp/send_window.hpp"

#include <bit>

namespace srd::udp {
namespace {

// What even the smallest datagram takes of the receiver's socket buffer.
constexpr std::size_t least_footprint = 512;
constexpr Duration max_reordering = 5ms;

}  // namespace

// What one ack newly tells.
struct SendWindow::Delivery {
    explicit Delivery(bool saw_resend) : saw_resend(saw_resend) {}

    void time(PathIndex path, Duration age) {
        if (!(timed_paths >> path & 1) || age < round_trips[path]) round_trips[path] = age;
        timed_paths |= 1U << path;
    }

    bool saw_resend;
    std::size_t footprint = 0;
    std::size_t count = 0;
    unsigned timed_paths = 0;
    std::array<Duration, max_paths> round_trips;  // of those paths
};

SendWindow::SendWindow(SendHistory& history, SpareBlocks& blocks, std::size_t paths)
    : history_(history),
      store_(blocks),
      congestion_(history.round_trip, history.receive_window, history.datagram_size),
      paths_(history.round_trip, paths, history.path) {}

std::size_t SendWindow::footprint(const Datagram& datagram) {
    return std::max<std::size_t>(datagram.size, least_footprint);
}

MutableBytes SendWindow::reserve(std::size_t least, std::size_t most) {
    const std::size_t datagram_size = history_.datagram_size;
    if (open_size_ > 0 && open_size_ + sizeof(FrameLength) + least > datagram_size) seal(true);
    if (open_size_ == 0) {
        if (outstanding_ >= congestion_.bytes() || datagrams_.size() >= max_span) return {};
        datagrams_.make_room();
        open_ = store_.next(datagram_size);
    }
    return {open_ + packet_offset(), std::min(most, datagram_size - packet_offset())};
}

void SendWindow::commit(std::size_t size) {
    const std::size_t offset = packet_offset();
    const auto length = static_cast<FrameLength>(size);
    std::memcpy(open_ + offset - sizeof length, &length, sizeof length);
    open_size_ = offset + size;
    if (open_size_ == history_.datagram_size) seal(false);
}

void SendWindow::gather(std::size_t headers, Bytes payload) {
    Loan loan{open_ + packet_offset() + headers, payload.data(), payload.size()};
    if (open_loan_.size == 0)
        open_loan_ = loan;
    else
        loan.fill_hole();  // a datagram has one loan
    commit(headers + payload.size());
}

void SendWindow::recall(Sequence until) {
    const Sequence base = history_.acknowledged;
    for (recalled_ = std::max(recalled_, base); recalled_ < std::min(until, base + datagrams_.size());
         ++recalled_) {
        Datagram& datagram = datagrams_[recalled_ - base];
        if (datagram.state != State::delivered) datagram.loan.fill_hole();
    }
    if (until >= end()) open_loan_.fill_hole();
}

bool SendWindow::trim() {
    if (!empty()) return false;
    datagrams_ = {};
    store_.clear();
    return true;
}

void SendWindow::seal(bool more_follows) {
    if (open_size_ == 0) return;
    // Only datagrams of one size can share a segmented send.
    if (more_follows && 2 * open_size_ >= history_.datagram_size) {
        std::memset(open_ + open_size_, 0, history_.datagram_size - open_size_);
        open_size_ = history_.datagram_size;
    }
    // In place: copying it from the stack would wait for the payload's stores to drain.
    Datagram& datagram = datagrams_.grow_back();
    datagram.bytes = open_;
    datagram.loan = open_loan_;
    open_loan_.size = 0;
    datagram.size = static_cast<std::uint16_t>(open_size_);
    datagram.state = State::unsent;
    datagram.sends = 0;
    outstanding_ += footprint(datagram);
    store_.keep(std::exchange(open_size_, 0));
}

SendWindow::Batch SendWindow::next_batch(UdpHeader header, std::span<Loan, max_batch_datagrams> loans) {
    const bool resending = lost_count_ > 0;
    const State wanted = resending ? State::lost : State::unsent;
    std::size_t index = resending ? 0 : first_unsent_;
    while (datagrams_[index].state != wanted) ++index;

    const std::size_t segment_size = datagrams_[index].size;
    Batch batch{.first = index, .path = paths_.current(), .earlier_sends = datagrams_[index].sends};
    if (resending && datagrams_[index].transmission > excused_)
        batch.vain_tries = std::max(batch.earlier_sends, unanswered_probes_);
    header.set_path(batch.path);
    if (resending) header.add(UdpHeader::resent | UdpHeader::ack_now);
    std::byte* const start = datagrams_[index].bytes;
    std::size_t size = 0, loan_count = 0;
    for (; index < datagrams_.size() && batch.count < max_batch_datagrams; ++index) {
        const Datagram& datagram = datagrams_[index];
        if (datagram.state != wanted || datagram.bytes != start + size || datagram.size > segment_size) break;
        if (index + 1 == datagrams_.size() && (prompt_ack_wanted_ || 2 * outstanding_ >= congestion_.bytes()))
            header.add(UdpHeader::ack_now);
        header.sequence = static_cast<std::uint32_t>(history_.acknowledged + index);
        std::memcpy(datagram.bytes, &header, sizeof header);
        if (datagram.loan.size > 0) loans[loan_count++] = datagram.loan;
        size += datagram.size;
        ++batch.count;
        if (datagram.size < segment_size || (resending && in_flight_ + size >= congestion_.bytes())) break;
    }
    batch.train = {{start, size}, segment_size, loans.first(loan_count)};
    return batch;
}

void SendWindow::mark_sent(const Batch& batch, Time now) {
    paths_.on_sent(batch.train.bytes.size(), in_flight_ > 0 && !probing_, now);
    congestion_.on_sent(batch.train.bytes.size(), now);
    probing_ = false;
    for (std::size_t index = batch.first; index < batch.first + batch.count; ++index) {
        Datagram& datagram = datagrams_[index];
        if (datagram.sends == 0) {
            datagram.first_sent_at = now;
            datagram.first_path = batch.path;
        }
        if (datagram.sends < UINT8_MAX) ++datagram.sends;
        datagram.state = State::sent;
        datagram.sent_at = now;
        datagram.path = batch.path;
        datagram.transmission = ++transmissions_;
        in_flight_ += footprint(datagram);
    }
    if (batch.earlier_sends > 0) {
        lost_count_ -= batch.count;
    } else {
        first_unsent_ += batch.count;
        if (first_unsent_ == datagrams_.size() && open_size_ == 0) prompt_ack_wanted_ = false;
    }
}

SendWindow::AckResult SendWindow::on_ack(const UdpHeader& header, Bytes bitmap, Time now) {
    Sequence& base = history_.acknowledged;
    const auto advance = static_cast<std::int64_t>(expand(header.ack, base) - base);
    if (advance < 0 || (advance == 0 && bitmap.empty())) return AckResult::nothing_new;
    if (static_cast<std::size_t>(advance) > first_unsent_) return AckResult::impossible;

    Delivery delivery(header.flags & UdpHeader::saw_resend);
    for (std::int64_t count = 0; count < advance; ++count, datagrams_.pop_front())
        deliver(datagrams_.front(), delivery, now);
    base += advance;
    first_unsent_ -= advance;
    store_.release_before(!datagrams_.empty() ? datagrams_.front().bytes : open_size_ > 0 ? open_ : nullptr);
    for (std::size_t byte = 0; byte < bitmap.size() && 8 * byte < first_unsent_; ++byte) {
        for (auto bits = static_cast<unsigned>(bitmap[byte]); bits != 0; bits &= bits - 1) {
            const std::size_t index = 1 + 8 * byte + std::countr_zero(bits);
            if (index < first_unsent_) deliver(datagrams_[index], delivery, now);
        }
    }
    if (delivery.count == 0 && advance == 0) return AckResult::nothing_new;

    unanswered_probes_ = 0;
    learn(delivery, header.marks, now);
    outstanding_ -= delivery.footprint;
    detect_losses(now);
    return AckResult::progress;
}

void SendWindow::deliver(Datagram& datagram, Delivery& delivery, Time now) {
    if (datagram.state == State::delivered) return;
    if (datagram.state == State::lost)
        --lost_count_;
    else
        in_flight_ -= footprint(datagram);
    datagram.state = State::delivered;
    delivery.footprint += footprint(datagram);
    ++delivery.count;

    const Duration age = now - datagram.sent_at;
    Newest& on_path = paths_.newest(datagram.path);
    if (datagram.sends == 1) {
        delivery.time(datagram.path, age);
        if (datagram.transmission < on_path.transmission)
            reordering_ = std::clamp(2 * (age - on_path.round_trip), reordering_, max_reordering);
    } else if (!delivery.saw_resend) {
        // The first copy arrived after all, which says nothing of later datagrams.
        return delivery.time(datagram.first_path, now - datagram.first_sent_at);
    } else if (age < history_.round_trip.least() / 2) {
        return;
    }
    if (datagram.transmission > on_path.transmission) on_path = {datagram.transmission, age};
    if (datagram.transmission > newest_.transmission) {
        newest_ = on_path;
        history_.path = datagram.path;
    }
}

void SendWindow::learn(const Delivery& delivery, std::uint8_t marks, Time now) {
    Duration shortest = Duration::max();
    for (unsigned timed = delivery.timed_paths; timed != 0; timed &= timed - 1) {
        const auto path = static_cast<PathIndex>(std::countr_zero(timed));
        paths_.on_round_trip(path, delivery.round_trips[path], now);
        shortest = std::min(shortest, delivery.round_trips[path]);
    }
    if (delivery.timed_paths != 0) {
        proven_paths_ |= static_cast<std::uint16_t>(delivery.timed_paths);
        history_.round_trip.sample(shortest);
        congestion_.on_round_trip(shortest, now);
    }
    if (delivery.count == 0) return;
    const auto new_marks = static_cast<std::uint8_t>(marks - std::exchange(history_.marks, marks));
    const std::size_t marked = std::min<std::size_t>(new_marks, delivery.count);
    congestion_.on_delivered(delivery.footprint, delivery.footprint * marked / delivery.count, outstanding_);
}

void SendWindow::detect_losses(Time now) {
    loss_deadline_ = never;
    const Duration smoothed = history_.round_trip.smoothed();
    const Duration slack = std::max(smoothed / 8, std::min(reordering_, smoothed));
    for (std::size_t index = 0; index < first_unsent_; ++index) {
        Datagram& datagram = datagrams_[index];
        if (datagram.state != State::sent) continue;
        if (datagram.transmission > newest_.transmission) {
            if (datagram.sends == 1) break;  // and so were all that follow
            continue;
        }
        const Newest& on_path = paths_.newest(datagram.path);
        const bool overtaken = datagram.transmission < on_path.transmission;
        const Duration patience = paths_.on_trial(datagram.path) ? 0s : smoothed;
        const Time overdue_at =
            datagram.sent_at + slack + (overtaken ? on_path.round_trip : newest_.round_trip + patience);
        if (now < overdue_at) {
            loss_deadline_ = std::min(loss_deadline_, overdue_at);
            continue;
        }
        if (!overtaken) paths_.on_vanished(datagram.path, now);
        congestion_.on_loss(footprint(datagram), datagram.sent_at, now);
        declare_lost(datagram);
    }
}

void SendWindow::probe() {
    paths_.on_silence();
    ++unanswered_probes_;
    // A peer that lacks memory can best do without it for the oldest.
    if (Datagram* oldest = awaits_ack() ? &datagrams_.front() : nullptr;
        oldest && oldest->state == State::sent && oldest->transmission <= excused_)
        declare_lost(*oldest);
    for (std::size_t index = first_unsent_; lost_count_ == 0 && index-- > 0;) {
        if (datagrams_[index].state == State::sent) declare_lost(datagrams_[index]);
    }
    probing_ = lost_count_ > 0;
}

void SendWindow::on_narrowed(Time now) {
    congestion_.start_afresh(now);
    paths_.pardon_all();
    for (std::size_t index = 0; index < first_unsent_; ++index) {
        Datagram& datagram = datagrams_[index];
        if (datagram.state == State::sent && datagram.size > history_.datagram_size) declare_lost(datagram);
    }
}

void SendWindow::declare_lost(Datagram& datagram) {
    datagram.state = State::lost;
    in_flight_ -= footprint(datagram);
    ++lost_count_;
}

}  // namespace srd::udp
