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
    struct OnRail {
        void time(PathIndex path, Duration age) {
            if (!(timed_paths >> path & 1) || age < round_trips[path]) round_trips[path] = age;
            timed_paths |= 1U << path;
        }

        std::size_t footprint;
        unsigned timed_paths;
        std::array<Duration, max_paths> round_trips;  // of those paths
    };

    explicit Delivery(bool saw_resend) : saw_resend(saw_resend) {}

    OnRail& on(RailIndex rail) {
        if (!(rails >> rail & 1)) on_rails[rail].footprint = on_rails[rail].timed_paths = 0;
        rails |= 1U << rail;
        return on_rails[rail];
    }

    bool saw_resend;
    std::size_t footprint = 0;
    std::size_t count = 0;
    unsigned rails = 0;
    std::array<OnRail, max_rails> on_rails;  // of those rails
};

SendWindow::SendWindow(SendHistory& history, SpareBlocks& blocks, std::size_t paths, Rails* rails)
    : history_(history), store_(blocks), flows_(history, paths, rails) {}

std::size_t SendWindow::footprint(const Datagram& datagram) {
    return std::max<std::size_t>(datagram.size, least_footprint);
}

MutableBytes SendWindow::reserve(std::size_t least, std::size_t most) {
    const std::size_t datagram_size = history_.datagram_size;
    if (open_size_ > 0 && open_size_ + sizeof(FrameLength) + least > datagram_size) seal(true);
    if (open_size_ == 0) {
        if (outstanding_ >= flows_.window() || datagrams_.size() >= max_span) return {};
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
    const auto [rail, room] = next_turn().value_or(Flows::Turn{});
    Batch batch{.first = index,
                .rail = rail,
                .path = flows_[rail].paths.current(),
                .earlier_sends = datagrams_[index].sends};
    if (resending && datagrams_[index].transmission > excused_)
        batch.vain_tries = std::max(batch.earlier_sends, unanswered_probes_);
    header.set_path(batch.path);
    if (resending) header.add(UdpHeader::resent | UdpHeader::ack_now);
    std::byte* const start = datagrams_[index].bytes;
    std::size_t size = 0, loan_count = 0;
    for (; index < datagrams_.size() && batch.count < max_batch_datagrams; ++index) {
        const Datagram& datagram = datagrams_[index];
        if (datagram.state != wanted || datagram.bytes != start + size || datagram.size > segment_size) break;
        const bool is_last = index + 1 == datagrams_.size();
        if ((is_last && (prompt_ack_wanted_ || 2 * outstanding_ >= flows_.window())) ||
            size + datagram.size >= room)
            header.add(UdpHeader::ack_now);
        header.sequence = static_cast<std::uint32_t>(history_.acknowledged + index);
        std::memcpy(datagram.bytes, &header, sizeof header);
        if (datagram.loan.size > 0) loans[loan_count++] = datagram.loan;
        size += datagram.size;
        ++batch.count;
        if (datagram.size < segment_size || size >= room) break;
    }
    batch.train = {{start, size}, segment_size, loans.first(loan_count)};
    return batch;
}

void SendWindow::mark_sent(const Batch& batch, Time now) {
    Flow& flow = flows_[batch.rail];
    flow.paths.on_sent(batch.train.bytes.size(), flow.in_flight > 0 && !probing_, now);
    flow.congestion.on_sent(batch.train.bytes.size(), now);
    probing_ = false;
    for (std::size_t index = batch.first; index < batch.first + batch.count; ++index) {
        Datagram& datagram = datagrams_[index];
        if (datagram.sends == 0) {
            datagram.first_sent_at = now;
            datagram.first_path = batch.path;
            datagram.first_rail = batch.rail;
        }
        if (datagram.sends < UINT8_MAX) ++datagram.sends;
        datagram.state = State::sent;
        datagram.sent_at = now;
        datagram.path = batch.path;
        datagram.rail = batch.rail;
        datagram.transmission = ++transmissions_;
        flow.in_flight += footprint(datagram);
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
    Flow& flow = flows_[datagram.rail];
    if (datagram.state == State::lost)
        --lost_count_;
    else
        flow.in_flight -= footprint(datagram);
    datagram.state = State::delivered;
    delivery.footprint += footprint(datagram);
    ++delivery.count;
    Delivery::OnRail& on_rail = delivery.on(datagram.rail);
    on_rail.footprint += footprint(datagram);

    const Duration age = now - datagram.sent_at;
    Newest& on_path = flow.paths.newest(datagram.path);
    if (datagram.sends == 1) {
        on_rail.time(datagram.path, age);
        if (datagram.transmission < on_path.transmission)
            flow.reordering = std::clamp(2 * (age - on_path.round_trip), flow.reordering, max_reordering);
    } else if (!delivery.saw_resend) {
        // The first copy arrived after all, which says nothing of later datagrams.
        return delivery.on(datagram.first_rail).time(datagram.first_path, now - datagram.first_sent_at);
    } else if (age < flow.round_trip.least() / 2) {
        return;
    }
    if (datagram.transmission > on_path.transmission) on_path = {datagram.transmission, age};
    if (datagram.transmission > flow.newest.transmission) flow.newest = on_path;
    if (datagram.transmission > newest_.transmission) {
        newest_ = on_path;
        newest_rail_ = datagram.rail;
        history_.path = datagram.path;
    }
}

void SendWindow::learn(const Delivery& delivery, std::uint8_t marks, Time now) {
    if (delivery.count == 0) return;
    const auto new_marks = static_cast<std::uint8_t>(marks - std::exchange(history_.marks, marks));
    const std::size_t marked = std::min<std::size_t>(new_marks, delivery.count);
    for (unsigned rails = delivery.rails; rails != 0; rails &= rails - 1) {
        const auto rail = static_cast<RailIndex>(std::countr_zero(rails));
        const Delivery::OnRail& on_rail = delivery.on_rails[rail];
        Flow& flow = flows_[rail];
        Duration shortest{};
        for (unsigned timed = on_rail.timed_paths; timed != 0; timed &= timed - 1) {
            const auto path = static_cast<PathIndex>(std::countr_zero(timed));
            const Duration sample = on_rail.round_trips[path];
            flow.paths.on_round_trip(path, sample, now);
            shortest = timed == on_rail.timed_paths ? sample : std::min(shortest, sample);
        }
        if (on_rail.timed_paths != 0) {
            proven_paths_ |= static_cast<std::uint16_t>(on_rail.timed_paths);
            flow.round_trip.sample(shortest);
            flow.congestion.on_round_trip(shortest, now);
        }
        const bool is_alone = flows_.window() == flow.congestion.bytes();
        flow.congestion.on_delivered(on_rail.footprint, on_rail.footprint * marked / delivery.count,
                                     is_alone ? outstanding_ : flow.in_flight + on_rail.footprint);
        flows_.on_delivered(rail, on_rail.footprint, shortest, now);
    }
    flows_.review(now);
}

// For a datagram that a later one has overtaken.
Time SendWindow::overdue_at(const Datagram& datagram) {
    Flow& flow = flows_[datagram.rail];
    if (datagram.transmission > flow.newest.transmission)
        return datagram.sent_at + flows_.patience_with(datagram.rail);
    const Duration smoothed = flow.round_trip.smoothed();
    const Time slack_until = datagram.sent_at + std::max(smoothed / 8, std::min(flow.reordering, smoothed));
    const Newest& on_path = flow.paths.newest(datagram.path);
    if (datagram.transmission < on_path.transmission) return slack_until + on_path.round_trip;
    return slack_until + flow.newest.round_trip + (flow.paths.on_trial(datagram.path) ? 0s : smoothed);
}

void SendWindow::detect_losses(Time now) {
    loss_deadline_ = never;
    for (std::size_t index = 0; index < first_unsent_; ++index) {
        Datagram& datagram = datagrams_[index];
        if (datagram.state != State::sent) continue;
        if (datagram.transmission > newest_.transmission) {
            if (datagram.sends == 1) break;  // and so were all that follow
            continue;
        }
        if (const Time time = overdue_at(datagram); now < time) {
            loss_deadline_ = std::min(loss_deadline_, time);
            continue;
        }
        Flow& flow = flows_[datagram.rail];
        if (datagram.transmission > flow.newest.transmission) {
            flows_.on_overdue(datagram.rail, footprint(datagram), newest_rail_, now);
        } else {
            if (datagram.transmission >= flow.paths.newest(datagram.path).transmission)
                flow.paths.on_vanished(datagram.path, now);
            flow.congestion.on_loss(footprint(datagram), datagram.sent_at, now);
        }
        declare_lost(datagram);
    }
}

void SendWindow::probe() {
    flows_[flows_.lead()].paths.on_silence();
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
    flows_.start_afresh(now);
    for (std::size_t index = 0; index < first_unsent_; ++index) {
        Datagram& datagram = datagrams_[index];
        if (datagram.state == State::sent && datagram.size > history_.datagram_size) declare_lost(datagram);
    }
}

void SendWindow::on_rails_changed(const RailSet& up, Time now) {
    flows_.review(now);
    for (std::size_t index = 0; index < first_unsent_ && up.any(); ++index) {
        Datagram& datagram = datagrams_[index];
        if (datagram.state == State::sent && !up[datagram.rail]) declare_lost(datagram);
    }
    excuse_losses();
}

void SendWindow::declare_lost(Datagram& datagram) {
    datagram.state = State::lost;
    flows_[datagram.rail].in_flight -= footprint(datagram);
    ++lost_count_;
}

}  // namespace srd::udp
