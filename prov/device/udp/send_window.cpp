#include "device/udp/send_window.hpp"

namespace srd::udp {
namespace {

// What even the smallest datagram takes of the receiver's socket buffer.
constexpr std::size_t least_charge = 512;
constexpr Duration max_reordering = 5ms;

}  // namespace

void SendWindow::configure(std::size_t datagram_size, std::size_t receive_window) {
    datagram_size_ = datagram_size;
    congestion_.set_ceiling(receive_window);
}

std::size_t SendWindow::charge(const Datagram& datagram) {
    return std::max<std::size_t>(datagram.size, least_charge);
}

MutableBytes SendWindow::reserve(std::size_t least, std::size_t most) {
    if (open_size_ > 0 && open_size_ + sizeof(FrameLength) + least > datagram_size_) seal(true);
    if (open_size_ == 0) {
        if (charged_ >= congestion_.bytes() || datagrams_.size() >= max_span) return {};
        open_ = store_.next(datagram_size_);
    }
    const std::size_t offset = std::max(open_size_, sizeof(Header)) + sizeof(FrameLength);
    return {open_ + offset, std::min(most, datagram_size_ - offset)};
}

void SendWindow::commit(std::size_t size) {
    const std::size_t offset = std::max(open_size_, sizeof(Header));
    const auto length = static_cast<FrameLength>(size);
    std::memcpy(open_ + offset, &length, sizeof length);
    open_size_ = offset + sizeof length + size;
    if (open_size_ == datagram_size_) seal(true);
}

void SendWindow::seal(bool more_follows) {
    if (open_size_ == 0) return;
    // Only datagrams of one size can share a segmented send.
    if (more_follows && 2 * open_size_ >= datagram_size_) {
        std::memset(open_ + open_size_, 0, datagram_size_ - open_size_);
        open_size_ = datagram_size_;
    }
    datagrams_.push_back(
        {.bytes = open_, .size = static_cast<std::uint16_t>(open_size_), .state = State::unsent});
    store_.keep(std::exchange(open_size_, 0));
    charged_ += charge(datagrams_.back());
}

SendWindow::Batch SendWindow::next_batch(Header header) {
    const State wanted = lost_count_ > 0 ? State::lost : State::unsent;
    std::size_t index = lost_count_ > 0 ? 0 : first_unsent_;
    while (datagrams_[index].state != wanted) ++index;

    Batch batch{.segment_size = datagrams_[index].size, .first = index, .resend = wanted == State::lost};
    const std::byte* const start = datagrams_[index].bytes;
    const bool window_is_filling = 2 * charged_ >= congestion_.bytes();
    std::size_t size = 0;
    for (; index < datagrams_.size() && batch.count < max_batch_datagrams; ++index) {
        const Datagram& datagram = datagrams_[index];
        if (datagram.state != wanted || datagram.bytes != start + size || datagram.size > batch.segment_size)
            break;
        const bool last = index + 1 == datagrams_.size();
        header.flags =
            batch.resend || (last && (prompt_ack_wanted_ || window_is_filling)) ? Header::ack_now : 0;
        header.sequence = static_cast<std::uint32_t>(base_ + index);
        std::memcpy(datagram.bytes, &header, sizeof header);
        size += datagram.size;
        ++batch.count;
        if (datagram.size < batch.segment_size) break;
    }
    batch.bytes = {start, size};
    return batch;
}

void SendWindow::mark_sent(const Batch& batch, Time now) {
    for (std::size_t index = batch.first; index < batch.first + batch.count; ++index) {
        Datagram& datagram = datagrams_[index];
        datagram.state = State::sent;
        datagram.resent = batch.resend;
        datagram.sent_at = now;
        datagram.transmission = ++transmissions_;
    }
    if (batch.resend) {
        lost_count_ -= batch.count;
    } else {
        first_unsent_ += batch.count;
        if (first_unsent_ == datagrams_.size() && open_size_ == 0) prompt_ack_wanted_ = false;
    }
}

SendWindow::AckResult SendWindow::on_ack(std::uint32_t next_low_bits, Bytes bitmap, Time now) {
    const auto advance = static_cast<std::int64_t>(expand(next_low_bits, base_) - base_);
    if (advance < 0 || (advance == 0 && bitmap.empty())) return AckResult::nothing_new;
    if (static_cast<std::size_t>(advance) > first_unsent_) return AckResult::impossible;

    Delivery delivery;
    bool out_of_order = !bitmap.empty();
    for (std::int64_t count = 0; count < advance; ++count) {
        out_of_order |= datagrams_.front().resent;
        deliver(datagrams_.front(), delivery, now);
        datagrams_.pop_front();
    }
    base_ += advance;
    first_unsent_ -= advance;
    store_.release_before(!datagrams_.empty() ? datagrams_.front().bytes : open_size_ > 0 ? open_ : nullptr);
    for (std::size_t bit = 0; bit < 8 * bitmap.size() && bit + 1 < first_unsent_; ++bit) {
        if ((bitmap[bit / 8] >> bit % 8 & std::byte{1}) != std::byte{0})
            deliver(datagrams_[bit + 1], delivery, now);
    }
    if (delivery.charge == 0 && advance == 0) return AckResult::nothing_new;

    if (delivery.newest_sent_at != Time::min()) round_trip_.sample(now - delivery.newest_sent_at);
    congestion_.on_delivered(delivery.charge, charged_);
    charged_ -= delivery.charge;
    if (out_of_order || loss_deadline_ != never) detect_losses(now);
    return AckResult::progress;
}

void SendWindow::deliver(Datagram& datagram, Delivery& delivery, Time now) {
    if (datagram.state == State::delivered) return;
    if (datagram.state == State::lost) --lost_count_;
    datagram.state = State::delivered;
    delivery.charge += charge(datagram);

    const Duration age = now - datagram.sent_at;
    // Too soon to answer the resend: the first copy arrived after all, and says nothing of later datagrams.
    if (datagram.resent && age < round_trip_.least() && round_trip_.least() != Duration::max()) return;
    if (!datagram.resent) delivery.newest_sent_at = std::max(delivery.newest_sent_at, datagram.sent_at);
    if (datagram.transmission > newest_delivered_) {
        newest_delivered_ = datagram.transmission;
        newest_round_trip_ = age;
    } else if (!datagram.resent) {
        reordering_ = std::clamp(2 * (age - newest_round_trip_), reordering_, max_reordering);
    }
}

void SendWindow::detect_losses(Time now) {
    loss_deadline_ = never;
    const Duration slack =
        std::max(round_trip_.smoothed() / 8, std::min(reordering_, round_trip_.smoothed()));
    for (std::size_t index = 0; index < first_unsent_; ++index) {
        Datagram& datagram = datagrams_[index];
        if (datagram.state != State::sent || datagram.transmission > newest_delivered_) continue;
        const Time overdue_at = datagram.sent_at + newest_round_trip_ + slack;
        if (now < overdue_at) {
            loss_deadline_ = std::min(loss_deadline_, overdue_at);
        } else {
            congestion_.on_loss(datagram.sent_at, now);
            declare_lost(datagram);
        }
    }
}

void SendWindow::probe() {
    for (std::size_t index = first_unsent_; index-- > 0;) {
        if (datagrams_[index].state == State::sent) return declare_lost(datagrams_[index]);
    }
}

void SendWindow::declare_lost(Datagram& datagram) {
    datagram.state = State::lost;
    ++lost_count_;
}

}  // namespace srd::udp
