// One connection. It makes no system call and reads no clock of its own.
#pragma once

#include "base/list.hpp"
#include "base/timer_heap.hpp"
#include "device/udp/challenger.hpp"
#include "device/udp/contact.hpp"
#include "device/udp/hold_limit.hpp"
#include "device/udp/receive_window.hpp"
#include "device/udp/reply_habit.hpp"
#include "device/udp/send_window.hpp"
#include "device/udp/size_search.hpp"

namespace srd::udp {

class UdpLink;

// What a link needs only while it is sending. Those that have been idle longest are freed.
struct SendState : Hook<> {
    SendState(std::unique_ptr<SendState>& holder, SendHistory& history, SpareBlocks& blocks,
              std::size_t paths, Rails* rails)
        : holder(holder), window(history, blocks, paths, rails) {}

    std::unique_ptr<SendState>& holder;
    SendWindow window;
    SizeSearch size_search;
    ReplyHabit habit;
    unsigned full_batches = 0;
    std::uint64_t resumes_at_poll = 0;
    Time last_doorbell{};
    std::uint64_t last_doorbell_poll = UINT64_MAX;
};

// What the links of one queue pair have in common.
struct UdpLinkContext {
    QueuePairContext context;
    Network& network;
    Address address;
    std::vector<Listing> listings;  // none for a lone address
    Greeter greeter{context, address, "UDP", wire_version};
    Challenger challenger;
    SpareBlocks blocks;
    List<UdpLink> dirty;  // may have something to send, or have ended, by the end of the poll
    TimerHeap<UdpLink> timers;
    mutable List<SendState> send_states;  // the least recently used first
    std::size_t send_state_count = 0;
    std::size_t half_open = 0;
    std::size_t closing = 0;
    Time next_knock{};
    std::uint64_t polls = 0;
    HoldLimit hold_limit;
    // Quick polls read the socket. Otherwise it is left to the thread, and local traffic needs no system
    // call.
    std::atomic<bool> busy = false;

    void free_idle_send_states();
    // Gives back what traffic has made the links take. False if some of it is in use.
    bool trim();
};

class UdpLink final : public Link, public Hook<>, public Timer {
public:
    // An `accepting` link waits for the peer to answer its welcome, which a hello that was merely late never
    // does.
    enum class State : std::uint8_t { connecting, accepting, up, closing, ended };

    UdpLink(ConnectionId id, UdpLinkContext& shared, const Address& peer, std::unique_ptr<Contact> contact);
    UdpLink(const UdpLink&) = delete;
    UdpLink& operator=(const UdpLink&) = delete;
    ~UdpLink();

    Handover commit(std::size_t size) override;
    bool borrows(const Slice& payload) const override;
    void gather(std::size_t headers, const Slice& payload) override;
    bool recall(Ticket ticket) override;
    void ring_doorbell() override;
    Ticket take_ticket(Urgency urgency) override;
    bool delivered(Ticket ticket) override { return history_.acknowledged >= static_cast<Sequence>(ticket); }
    void knock() override;
    bool seal() override;
    void close() override { close(Status::remote_abort); }
    Alternates peers_alternates() const override { return contact_->peers_alternates; }
    bool leads_to(const Place& place) const override;
    Trouble trouble_at(const Gid& gid) const override;
    std::size_t path_capacity() const override;
    LinkHealth health() const override;

    State state() const { return state_; }
    ConnectionId id() const { return id_; }
    ConnectionId peer_id() const { return peer_id_; }
    const Address& peer() const { return peer_; }
    // Where datagrams go. A peer that listens on every interface may name another place.
    const Route& route() const { return rails_ ? (*rails_)[rails_->leader()].route : answer_route_; }
    bool is_trying(const Place& place) const {
        return state_ == State::connecting && contact_->includes(place);
    }

    // Raises pending events, and sends whatever is due.
    void flush(Time now);
    void on_timer(Time now);

    // handshake.cpp
    void start_connecting();
    // Welcomes a peer that has proved itself, and receives at `route`.
    void on_hello(const Route& route, const UdpHeader& header, const UdpGreeting& hello);
    void come_up();
    void on_trouble(const Route& to, PathIndex path, Trouble trouble, Time now);
    // Tells the peer, which fails its operations with `status`, and ends when it has heard.
    void close(Status status);
    void fail(Status status);

    // receiving.cpp. False if the datagram is malformed.
    bool on_datagram(const Route& from, const UdpHeader& header, Bytes body, Congestion congestion, Time now);
    // Tells the peer to wait, and to repeat what we have not acknowledged.
    void hold_peer(Time by);

private:
    // handshake.cpp
    bool on_challenge(const UdpHeader& header, Bytes body, Time now);
    bool on_welcome(const UdpHeader& header, Bytes body, Time now);
    void on_ending(const Route& from, const UdpHeader& header, Time now);
    void on_vain_hello(const Route& to, Trouble trouble, Time now);
    // Closes the link and fails it, so that both the peer and the owner hear.
    void abort(Status status);
    void report_failure(Status status);
    void learn(const Route& route, const UdpHeader& header, const UdpGreeting& greeting);
    void enter(State state);
    void repeat_handshake();
    void send_hellos();
    Trouble send_greeting(UdpKind kind, const Route& to, Challenge answer, std::uint32_t attempt);
    void send_close();

    // receiving.cpp
    bool on_data(const UdpHeader& header, Bytes frames, Congestion congestion, Time now);
    bool on_piece(const UdpHeader& header, Bytes body, Congestion congestion, Time now);
    void plan_ack(const UdpHeader& header, bool in_order, Time now);
    // False if some packet of the datagram has not been taken.
    bool raise_packets(std::uint32_t sequence, Bytes frames);
    bool on_ack(const UdpHeader& header, Bytes bitmap, Time now);
    void on_held(Time now);
    void send_ack();
    void note_ack_sent();

    // sending.cpp
    MutableBytes make_room(std::size_t least, std::size_t most, std::uintptr_t like) override;
    inline void on_staged();
    void send_full_batch();
    // False if a loan cannot be read. It stays unsent, so that the end of the poll finds the same.
    bool send_data(Time now);
    Network::Sent send_in_pieces(const Route& to, PathIndex path, Train train);
    void send_size_probes();
    bool on_echo(std::size_t size, Time now);
    std::size_t size_limit() const;
    void set_datagram_size(std::size_t size, Time now);

    // failover.cpp
    bool on_rail_probe(const Route& from, UdpHeader header, Bytes body);
    bool on_rail_echo(const UdpHeader& header, Bytes body, Time now);
    void tend_rails(Time now);
    void note_trouble(const Route& to, Trouble trouble, Time now);

    // link.cpp
    UdpHeader make_header(UdpKind kind) const;
    void send_control(UdpHeader header, Bytes body = {}) {
        send_control(answer_route_, answer_path_, header, body);
    }
    Trouble send_control(const Route& to, PathIndex path, UdpHeader header, Bytes body);
    void send_bare_ack();
    void report_advance();
    void on_silence(Time now);
    void expect_answer(Time now);
    Duration longest_probe_interval() const;
    Time deadline() const;
    void mark_dirty();
    void schedule();

    ConnectionId id_;  // first, where it fills the Timer's padding
    UdpLinkContext& shared_;
    Address peer_;
    ConnectionId peer_id_ = ConnectionId::none;
    Route answer_route_;  // the last that the peer has used, of those that we know
    State state_ = State::connecting;
    bool advanced_ = false;
    Trouble trouble_ = Trouble::none;  // on a lone route, since the last ack
    Status close_status_ = Status::ok;
    std::unique_ptr<Contact> contact_;  // until it is up
    std::unique_ptr<Rails> rails_;      // if there are several

    std::unique_ptr<SendState> sending_;
    SendHistory history_;
    Time retry_at_ = never;  // the socket was full, memory short or the pace too fast
    std::uint64_t packets_sent_ = 0;
    std::uint64_t resends_ : 48 = 0;       // since an idle peer has no byte to spare
    std::uint64_t proven_paths_ : 16 = 1;  // as in SendWindow
    std::uint16_t agreed_size_ = min_datagram_size;

    PathIndex answer_path_ = 0;
    std::uint8_t marks_ = 0;
    std::uint8_t unacknowledged_ = 0;
    bool saw_resend_ = false;
    bool lacked_memory_ = false;
    std::uint8_t tries_ = 0;  // of a handshake
    ReceiveWindow arrivals_;
    Time ack_at_ = never;

    // Silence is summed from the intervals that we meant to wait, so that our own suspension does not count.
    Time probe_at_ = never;
    Duration probe_interval_{};
    Duration silence_{};
};

}  // namespace srd::udp
