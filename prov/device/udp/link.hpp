// One connection: its handshake, acks and timers. It makes no system call and reads no clock of its own.
#pragma once

#include "base/list.hpp"
#include "device/queue_pair.hpp"
#include "device/udp/network.hpp"
#include "device/udp/receive_window.hpp"
#include "device/udp/send_window.hpp"

namespace srd::udp {

class UdpLink;
struct Dirty;
struct Timed;

// What the links of one queue pair have in common.
struct LinkCommons {
    QueuePairContext context;
    Network& network;
    Address address;
    Pool<Block> blocks;
    List<UdpLink, Dirty> dirty;  // may have something to send, or have ended, by the end of the poll
    List<UdpLink, Timed> timed;
    Time next_timer = never;
    std::uint64_t polls = 0;
    // Quick polls read the socket. Otherwise it is left to the thread, and local traffic needs no system
    // call.
    std::atomic<bool> busy = false;
};

class UdpLink final : public Link, public Hook<Dirty>, public Hook<Timed> {
public:
    // An `accepting` link waits for the peer to answer its welcome, which a hello that was merely late never
    // does.
    enum class State { connecting, accepting, up, closing, ended };

    UdpLink(ConnectionId id, LinkCommons& commons, const Address& peer);

    MutableBytes reserve(std::size_t least, std::size_t most) override;
    void commit(std::size_t size) override;
    void ring_doorbell() override;
    Ticket take_ticket(Urgency urgency) override;
    bool delivered(Ticket ticket) override { return sender_.acknowledged() >= static_cast<Sequence>(ticket); }
    void close() override { close(Status::remote_abort); }

    State state() const { return state_; }
    ConnectionId id() const { return id_; }
    ConnectionId peer_id() const { return peer_id_; }

    const Address& peer() const { return peer_; }
    bool drained() const { return state_ == State::up ? sender_.empty() : state_ != State::closing; }

    void start_connecting();
    void come_up();
    // Welcomes the peer, whose hello came from `from`.
    void on_hello(const Place& from, const Header& header, const Greeting& greeting);
    void on_datagram(const Header& header, Bytes body, Time now);
    void on_refusal();

    // Raises pending events, and sends whatever is due.
    void flush(Time now);
    void on_timer(Time now);
    Time deadline() const;

    // Tells the peer, which fails its operations with `status`, and ends when it has heard.
    void close(Status status);
    void fail(Status status);

private:
    void learn(const Header& header, const Greeting& greeting);
    void on_data(const Header& header, Bytes frames, Time now);
    void on_ack(const Header& header, Bytes bitmap, Time now);
    void on_silence(Time now);
    void report_advance();

    Header make_header(Kind kind) const;
    void send_greeting(Kind kind);
    void send_ack();
    void send_close();
    void send_data(Time now);
    void expect_answer(Time now);
    void mark_dirty();
    void schedule();

    LinkCommons& commons_;
    State state_ = State::connecting;
    ConnectionId id_;
    ConnectionId peer_id_ = ConnectionId::none;

    Address peer_;
    Place route_;  // where datagrams go: a peer that listens on every interface may name another
    Status close_status_ = Status::ok;

    SendWindow sender_;
    bool advanced_ = false;
    Time retry_send_at_ = never;  // the socket was full
    Time last_doorbell_{};
    std::uint64_t last_doorbell_poll_ = UINT64_MAX;

    ReceiveWindow receiver_;
    Time ack_at_ = never;
    unsigned unacknowledged_ = 0;

    // Silence is summed from the intervals that we meant to wait, so that our own suspension does not count.
    Time probe_at_ = never;
    Duration probe_interval_{};
    Duration silence_{};
};

}  // namespace srd::udp
