// The sending half of a link: packs packets into datagrams, keeps them until they are acknowledged, and
// decides which to send again.
//
// A datagram is lost when one sent after it has arrived and it is overdue by more than the path is known to
// reorder. When acks stop altogether, the newest datagram goes again as a probe, and its ack exposes the
// rest.
#pragma once

#include "device/udp/congestion.hpp"
#include "device/udp/datagram_store.hpp"

namespace srd::udp {

class SendWindow {
public:
    // Datagrams that lie end to end, all but the last of `segment_size` bytes.
    struct Batch {
        Bytes bytes;
        std::size_t segment_size = 0;
        std::size_t first = 0;  // index among the unacknowledged
        std::size_t count = 0;
        bool resend = false;
    };

    explicit SendWindow(Pool<Block>& blocks, Sequence first = 0) : store_(blocks), base_(first) {}

    void configure(std::size_t datagram_size, std::size_t receive_window);

    // Packing, as in Link.
    MutableBytes reserve(std::size_t least, std::size_t most);
    void commit(std::size_t size);
    void want_prompt_ack() { prompt_ack_wanted_ = true; }
    // One past the datagram that holds the last committed packet.
    Sequence end() const { return base_ + datagrams_.size() + (open_size_ > 0); }
    Sequence acknowledged() const { return base_; }
    bool empty() const { return end() == base_; }
    // More packets would not make the next send any larger.
    bool has_full_batch() const {
        const std::size_t unsent = datagrams_.size() - first_unsent_;
        return (unsent + 1) * datagram_size_ > max_batch_bytes ||
               (unsent > 0 && !store_.block_has_room(datagram_size_));
    }
    // Closes the datagram that is being packed, so that it can leave.
    void seal() { seal(false); }

    // Sending: lost datagrams first. `header` is stamped on each, with its own sequence number.
    bool has_output() const { return lost_count_ > 0 || first_unsent_ < datagrams_.size(); }
    Batch next_batch(Header header);
    void mark_sent(const Batch& batch, Time now);
    bool in_flight() const { return first_unsent_ > 0; }

    enum class AckResult { nothing_new, progress, impossible };
    AckResult on_ack(std::uint32_t next_low_bits, Bytes bitmap, Time now);
    void detect_losses(Time now);
    Time loss_deadline() const { return loss_deadline_; }
    void probe();

    const RoundTrip& round_trip() const { return round_trip_; }
    std::size_t congestion_window() const { return congestion_.bytes(); }

private:
    enum class State : std::uint8_t { unsent, sent, lost, delivered };
    struct Datagram {
        std::byte* bytes;
        Time sent_at;
        std::uint64_t transmission;  // counts every send, resends too
        std::uint16_t size;
        State state;
        bool resent;
    };
    // What one ack newly tells.
    struct Delivery {
        std::size_t charge = 0;
        Time newest_sent_at = Time::min();
    };

    static std::size_t charge(const Datagram& datagram);
    void seal(bool more_follows);
    void deliver(Datagram& datagram, Delivery& delivery, Time now);
    void declare_lost(Datagram& datagram);

    DatagramStore store_;
    Fifo<Datagram> datagrams_;  // sealed, from base_ on
    Sequence base_;
    std::size_t first_unsent_ = 0;
    std::size_t lost_count_ = 0;
    std::size_t charged_ = 0;  // against the congestion window

    std::size_t datagram_size_ = min_datagram_size;
    std::byte* open_ = nullptr;
    std::size_t open_size_ = 0;  // 0 when no datagram is being packed
    bool prompt_ack_wanted_ = false;

    std::uint64_t transmissions_ = 0;
    std::uint64_t newest_delivered_ = 0;  // its transmission
    Duration newest_round_trip_{};
    Duration reordering_{};
    Time loss_deadline_ = never;
    RoundTrip round_trip_;
    CongestionWindow congestion_;
};

}  // namespace srd::udp
