// A session's link, with what turns it into an ordered stream: sequence numbers, credit, the replies that
// wait for room, and the packets that came early. The other parts of a session send through it.
#pragma once

#include "rdm/context.hpp"
#include "rdm/credit.hpp"

namespace srd::rdm {

class Channel : public Hook<> {
public:
    Channel(Context& context, Peer& peer, Link& link) : context_(context), peer_(peer), link_(&link) {}
    ~Channel() { context_.widenings -= credit_.widenings(); }

    Context& context() const { return context_; }
    Peer& peer() const { return peer_; }
    // Only a channel that has failed can be without.
    bool has_link() const { return link_; }
    Link& link() const { return *link_; }
    void set_link(Link* link) { link_ = link; }

    void revoke_grants() {
        if (link_) link_->revoke_grants();
    }
    // As Link::recall(), for all that has been lent.
    bool recall_all() { return link_->recall(link_->take_ticket(Urgency::relaxed)); }

    // Gives the session a turn at the end of this poll, or of the next.
    void wake() {
        if (!linked()) context_.awake.push_back(*this);
    }
    // Nothing more is sent, and the session begins to end in its next turn. Packets are still taken, since
    // the peer may count them as delivered, until stop_taking().
    void fail(Status status);
    void stop_taking() { quick_ = taking_ = false; }
    bool is_taking() const { return taking_; }
    bool failed() const { return failure_ != Status::ok; }
    Status failure() const { return failure_; }

    // Requests are written straight to the link, once it has taken the replies, and then counted here.
    bool can_send() const { return !stalled_ && credit_.left(); }
    bool has_credit() const { return credit_.left(); }
    std::uint32_t next_number() const { return next_number_; }
    void count_request(std::size_t packet_size) {
        ++next_number_;
        credit_.spend(packet_size);
    }

    // Replies are never refused, so room is made first, by reserve_replies() or can_reply().
    template <class Body>
    void reply(const Body& body, Status status = Status::ok, Bytes tail = {}) {
        const struct {
            wire::Header header;
            Body body;
        } head{make_header(Body::kind, static_cast<std::uint16_t>(status)), body};
        send(bytes_of(head), tail);
    }
    void signal(wire::Kind kind, std::uint16_t detail = 0, Bytes tail = {}) {
        send(bytes_of(make_header(kind, detail)), tail);
    }
    // For a signal that can be done without, when the link has no room.
    void try_signal(wire::Kind kind, std::uint8_t flags = 0);
    std::size_t unsent_replies() const { return overflow_ ? overflow_->replies.size() : 0; }
    // Afterwards the replies that one packet causes need no allocation. Throws wire::NotNow.
    void reserve_replies();
    // The same for a request that admit() has let in. It takes the quick way if the channel holds nothing.
    void reserve_answer() {
        if (!context_.spare_overflow) [[unlikely]]
            reserve_replies();
    }
    // For a reply that no packet causes: whether a few need no allocation. If not it must wait, and the
    // channel is starved until the session's next tick tries again.
    bool can_reply() { return can_reply_at_once() || find_room_for_replies(); }
    bool can_reply_at_once() const { return !overflow_ && context_.spare_overflow; }
    bool starved() const { return starved_; }
    bool end_starvation() { return std::exchange(starved_, false); }
    // Sends the replies that wait, and the credit that is due. False if the link is full, or has failed.
    bool flush() { return (!stalled_ && !credit_.due()) || flush_replies(); }

    // For the quick way in: whether it is open, which request is next, and then taking that.
    bool takes_quickly() const { return quick_; }
    std::uint32_t expected_number() const { return expected_number_; }
    void take_next(std::size_t packet_size) {
        ++expected_number_;
        credit_.use(packet_size);
    }
    void take_next_answer() { ++expected_number_; }
    // Whether any packet is to be handled now. If not, next_early() gives it in its turn.
    bool admit(const wire::Header& header, Bytes packet) {
        if (header.kind >= wire::Kind::segment || header.number != expected_number_ || !quick_)
            return admit_other(header, packet);
        take_next(packet.size());
        return true;
    }
    // Undoes admit() or next_early(), for a packet that is to come again.
    void put_back(const wire::Header& header, std::size_t packet_size);
    // After a packet: whether to call next_early() and flush().
    bool needs_draining() const { return credit_.reached_step() || overflow_; }
    // Empty if the next has not come. It lasts until the next call.
    Bytes next_early();
    // The early packets behind this one could not all be handled. When it comes again it is not handled
    // twice, and until then they wait.
    void await_repeat(const wire::Header& header);
    // The request that is being handled has this much more payload to come.
    void expect_segments(std::size_t size) {
        segments_due_ = static_cast<std::uint32_t>(size);
        update_quick();
    }
    void on_credit(bool widens) { widens ? credit_.on_widened() : credit_.refund(); }
    std::uint32_t most_credit_in_use() const { return credit_.most_in_use(); }

    // A request that is still being served keeps some of its credit.
    void hold_credit() { credit_.hold(0); }
    void release_credit() {
        credit_.release(0);
        if (credit_.due()) wake();
    }
    // Gives none back meanwhile, and so stops the peer's requests.
    void withhold_credit(bool withhold);
    bool withholds_credit() const { return withholding_; }

private:
    wire::Header make_header(wire::Kind kind, std::uint16_t detail) {
        return {kind, 0, detail, wire::is_numbered(kind) ? next_number_++ : 0};
    }
    [[gnu::noinline]] void send(Bytes head, Bytes tail);
    bool try_send(Bytes head, Bytes tail);
    bool flush_replies();
    bool try_send_credit(bool widens);
    bool find_room_for_replies();
    bool admit_other(const wire::Header& header, Bytes packet);
    void consume_number(wire::Kind kind, std::size_t packet_size);
    Overflow& overflow();
    void trim_overflow();
    void update_quick() { quick_ = segments_due_ == 0 && !failed() && !overflow_ && taking_; }

    Context& context_;
    Peer& peer_;
    Link* link_;
    std::unique_ptr<Overflow> overflow_;
    Credit credit_;
    std::uint32_t next_number_ = 0;
    std::uint32_t expected_number_ = 0;
    std::uint32_t segments_due_ = 0;  // in bytes
    Status failure_ = Status::ok;
    bool stalled_ = false;  // by a failure, or by replies
    bool quick_ = true;
    bool taking_ = true;
    bool withholding_ = false;
    bool starved_ = false;
};

}  // namespace srd::rdm
