// One peer's messages on their way to the receiver, and the throttle that bounds those which must be held.
//
// Past the budget for payloads, senders are asked to keep theirs and send only envelopes. Past a far larger
// number of envelopes, the peers that have many held are asked to pause. RMA, replies and other peers still
// pass. A peer that fills the completion queue instead gets no more credit until that has been read.
#pragma once

#include "rdm/receiver.hpp"
#include "rdm/transfer.hpp"

namespace srd::rdm {

class Inbox : public Hook<> {
public:
    Inbox(Receiver& receiver, Transfers& transfers) : receiver_(receiver), transfers_(transfers) {}

    Receiver& receiver() const { return receiver_; }
    void on_message(const wire::Header& header, Bytes body);
    // For the message that is being held.
    void on_segment(Bytes payload);
    // Lifts all limits, since the peer's injects would otherwise be lost.
    void on_farewell();
    // For a request of the peer's that makes an entry which no receive stands for.
    void mind_queue();
    bool is_storing() const { return storing_; }
    bool is_awaited() { return receiver_.awaits(channel().peer()); }

    // For the receiver, about held messages that still need the session. After reserve(), one match cannot
    // fail.
    void reserve() { transfers_.reserve(); }
    void on_matched(Unexpected& message, const Receiver::Match& match);
    void adjust_throttle();
    bool throttles() const { return throttle_ != wire::Throttle::none; }

    // Tells the peer that it need not keep payloads for us.
    void begin_closing();
    // The messages stay, so that a receive for one that the program has already probed gets its error.
    void end_all(Status status);

private:
    // The client of a transfer.
    struct Incoming {
        Inbox& inbox;
        std::size_t capacity;
        Receive* parent;
        PoolId receipt;
        void finish(const Report& report, Status status) const;
    };

    Channel& channel() const { return transfers_.channel(); }
    void begin(const wire::Message& head, const Receiver::Match& match, Bytes payload);
    void hold(const wire::Message& head, Bytes payload);
    void on_belated(const wire::Message& head, Bytes payload);
    void count_unheeded(std::size_t size);
    void require_room_past_limits();
    void release(Unexpected& message, Status status);
    void send_receipt(PoolId message, Status status);

    Receiver& receiver_;
    Transfers& transfers_;
    List<Unexpected, OfInbox> unexpected_;  // those that still need the session
    std::uint32_t unheeded_ = 0;  // the cost of messages that came although we had asked for more restraint
    wire::Throttle throttle_ = wire::Throttle::none;
    bool storing_ = false;  // segments go to the last of those
    bool lifted_ = false;
};

}  // namespace srd::rdm
