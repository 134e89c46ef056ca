// The sending half of a link: packs packets into datagrams, keeps them until they are acknowledged, and
// decides which to send again. A borrowed payload keeps its place in the store, untouched, so that ending the
// loan early is a copy that needs no memory.
//
// A datagram is lost when one sent after it has arrived and it is overdue: by a little if they shared a path,
// and by a round trip or two if not. When acks stop altogether, the newest datagram goes again as a loss
// probe, and its ack exposes the rest.
#pragma once

#include "device/udp/datagram_store.hpp"
#include "device/udp/flows.hpp"

namespace srd::udp {

class SendWindow {
public:
    struct Batch {
        Train train;
        std::size_t first = 0;  // index among the unacknowledged
        std::size_t count = 0;
        RailIndex rail = 0;
        PathIndex path = 0;
        unsigned earlier_sends = 0;
        // Those, or the probes that have gone unanswered, since each probe may take another datagram.
        unsigned vain_tries = 0;
    };

    SendWindow(SendHistory& history, SpareBlocks& blocks, std::size_t paths, Rails* rails = nullptr);

    // Packing, as in Link. Only reserve() allocates.
    MutableBytes reserve(std::size_t least, std::size_t most);
    void commit(std::size_t size);
    void gather(std::size_t headers, Bytes payload);
    // Ends the loans of the datagrams before `until`.
    void recall(Sequence until);
    void want_prompt_ack() { prompt_ack_wanted_ = true; }
    // One past the datagram that holds the last committed packet.
    Sequence end() const { return history_.acknowledged + datagrams_.size() + (open_size_ > 0); }
    bool empty() const { return datagrams_.empty() && open_size_ == 0; }
    // Frees its memory if it is empty, and says whether it was.
    bool trim();
    // More packets would not make the next send any larger.
    bool has_full_batch() const {
        const std::size_t unsent = datagrams_.size() - first_unsent_;
        return (unsent + 1) * history_.datagram_size > max_batch_bytes ||
               (unsent > 0 && !store_.block_has_room(history_.datagram_size));
    }
    // Closes the datagram that is being packed, so that it can leave.
    void seal() { seal(false); }

    // Sending: lost datagrams first. `header` is stamped on each, with its own sequence number.
    bool has_output() const { return next_turn().has_value(); }
    // While it has output.
    Time paced_until() { return flows_[next_turn().value_or(Flows::Turn{}).rail].congestion.paced_until(); }
    // Its train lists its loans in `loans`.
    Batch next_batch(UdpHeader header, std::span<Loan, max_batch_datagrams> loans);
    void mark_sent(const Batch& batch, Time now);
    bool awaits_ack() const { return first_unsent_ > 0; }

    enum class AckResult { nothing_new, progress, impossible };
    AckResult on_ack(const UdpHeader& header, Bytes bitmap, Time now);
    void detect_losses(Time now);
    Time loss_deadline() const { return loss_deadline_; }
    void probe();
    // The peer has lacked memory, so what it has not taken says nothing of the path's MTU.
    void excuse_losses() {
        excused_ = transmissions_;
        unanswered_probes_ = 0;
    }
    // The path takes smaller datagrams than it did, which explains the losses so far.
    void on_narrowed(Time now);

    // What is on its way over a rail that is not up counts as lost.
    void on_rails_changed(const RailSet& up, Time now);
    void review_rails(Time now) { flows_.review(now); }

    std::size_t congestion_window() const { return flows_.window(); }
    std::size_t outstanding() const { return outstanding_; }
    // A bit for each that has reached the peer.
    std::uint16_t proven_paths() const { return proven_paths_; }

private:
    enum class State : std::uint8_t { unsent, sent, lost, delivered };
    struct Datagram {
        std::byte* bytes;
        Loan loan;
        Time first_sent_at;
        Time sent_at;
        std::uint64_t transmission;  // counts every send, resends too
        std::uint16_t size;
        State state;
        std::uint8_t sends;
        PathIndex path;
        PathIndex first_path;
        RailIndex rail;
        RailIndex first_rail;
    };
    struct Delivery;

    static std::size_t footprint(const Datagram& datagram);
    std::size_t packet_offset() const {
        return std::max(open_size_, sizeof(UdpHeader)) + sizeof(FrameLength);
    }
    std::optional<Flows::Turn> next_turn() const {
        if (lost_count_ > 0) return probing_ ? Flows::Turn{flows_.lead(), 0} : flows_.choose(0, true);
        if (first_unsent_ == datagrams_.size()) return std::nullopt;
        return flows_.choose(datagrams_[first_unsent_].size, false);
    }
    void seal(bool more_follows);
    void deliver(Datagram& datagram, Delivery& delivery, Time now);
    void learn(const Delivery& delivery, std::uint8_t marks, Time now);
    Time overdue_at(const Datagram& datagram);
    void declare_lost(Datagram& datagram);

    SendHistory& history_;
    DatagramStore store_;
    Fifo<Datagram> datagrams_;  // sealed, from the first unacknowledged on
    std::size_t first_unsent_ = 0;
    std::size_t lost_count_ = 0;
    std::size_t outstanding_ = 0;  // the footprint of all that is not delivered

    std::byte* open_ = nullptr;
    std::size_t open_size_ = 0;  // 0 when no datagram is being packed
    Loan open_loan_{};
    Sequence recalled_ = 0;  // no datagram before this one has a loan
    bool prompt_ack_wanted_ = false;
    bool probing_ = false;
    unsigned unanswered_probes_ = 0;

    std::uint64_t transmissions_ = 0;
    std::uint64_t excused_ = 0;  // the transmissions up to this one
    Newest newest_;              // on any rail...
    RailIndex newest_rail_ = 0;  // ...and which
    Time loss_deadline_ = never;
    Flows flows_;
    std::uint16_t proven_paths_ = 0;
};

}  // namespace srd::udp
