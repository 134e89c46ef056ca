// All that an endpoint keeps for one link to one incarnation of a peer. It hands each packet to the part that
// it is for, and when it ends, so does everything that depended on it.
// A peer that comes back has another qkey, by which its device fails the old link (device/greeting.hpp).
//
//   Channel     the link, sequence numbers, credit and replies
//   Liveness    whether the peer is still there
//   Sender      our requests
//   Inbox       the peer's messages
//   Target      the peer's RMA and atomics
//   Transfers   the long payloads of those three, with their windows and registrations
//
// What outlives a session is elsewhere: the address and index in Peer, and whole messages in the Receiver.
#pragma once

#include "rdm/inbox.hpp"
#include "rdm/liveness.hpp"
#include "rdm/sender.hpp"
#include "rdm/target.hpp"

namespace srd::rdm {

class Session final : private Channel {
public:
    // What its parts share with those of the endpoint's other sessions.
    struct Shared {
        Shared(Context& context, PeerTable& peers, const RegionTable& regions, const JobKey& job_key = {})
            : context(context), receiver(context, peers), regions(regions, job_key) {}

        Context& context;
        Receiver receiver;
        RegionLookup regions;
        Sender::Pools requests;
        Transfers::Table transfers;
    };

    Session(Shared& shared, Peer& peer, Link& link);
    static Session& of(Channel& channel) { return static_cast<Session&>(channel); }

    using Channel::failed;
    using Channel::failure;
    using Channel::peer;
    using Channel::revoke_grants;
    using Channel::stop_taking;
    Sender& sender() { return sender_; }

    // The link's events.
    bool on_packet(Bytes packet);
    unsigned on_ring(RingReader& ring, std::size_t span);
    bool on_immediate(const Immediate& immediate);
    void on_advance();
    void on_alive();
    void on_rdma_done(PoolId token, Status status);
    void on_failure(Status status);
    // For a link that never came up. Nothing has been sent, so the requests can simply take another.
    void move_to(Link& link);

    // After Channel::wake().
    void take_turn();
    // It has failed, and all that depended on it has ended, so it is to be destroyed.
    bool ended() const { return !has_link() && transfers_.empty(); }
    // Of one that has failed: whether that says nothing of the peer's life.
    bool peer_may_live() const;
    void tick();
    bool depends_on_peer();
    // Finds out whether a peer that the program does not know is still there. False if there is no need.
    bool check_on_stranger();

    bool sheds_datagrams() const { return context().datagrams && liveness_.stalled(context().settings); }
    void notify(wire::Notice notice, Bytes data);
    void hang_up() { fail(Status::flushed); }

    // As in Endpoint.
    [[nodiscard]] bool abandon(std::uint64_t directions);
    // Whether the link has let go of all that was lent.
    [[nodiscard]] bool recall() { return !has_link() || recall_all(); }
    // As in Endpoint.
    void begin_closing();
    bool owes_delivery();
    void say_farewell();
    void describe(Census& census);

private:
    template <Way way>
    bool try_take_message(Receiver& receiver, Bytes packet);
    inline bool try_take(Bytes packet);
    [[gnu::noinline]] bool try_take_from_ring(Bytes packet) noexcept;
    [[gnu::noinline]] void take_packet(Bytes packet);
    [[gnu::noinline]] void drain(Bytes cause);
    [[gnu::noinline]] bool on_exception();
    inline void dispatch(const wire::Header& header, Bytes body);
    inline void handle(const wire::Header& header, Bytes packet);
    void on_notice(const wire::Header& header, Bytes data);
    void note_short_peer();
    void tell_of_injects(const char* what, const char* why);
    void explain_failure();
    void pump();
    // Ends what it can, and is repeated until all has: no buffer goes back while the link may still use it,
    // and registrations may outlast the link.
    void end(bool link_failed);

    Liveness liveness_;
    Transfers transfers_;
    Sender sender_;
    Inbox inbox_;
    Target target_;
};

}  // namespace srd::rdm
