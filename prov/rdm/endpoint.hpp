// The reliable-datagram protocol, written once for all devices. This class wires its parts together: it opens
// a Session for each link, and passes on the program's calls and the devices' events. Callers hold the
// worker's lock.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>

#include "completion/relay.hpp"
#include "rdm/census.hpp"
#include "rdm/closing.hpp"
#include "rdm/datagrams.hpp"
#include "rdm/housekeeping.hpp"
#include "rdm/overseer.hpp"
#include "rdm/session.hpp"

namespace srd::rdm {

class Endpoint final : private LinkEvents, private AddressTable::Observer {
public:
    static constexpr std::size_t default_backlog_limit = 4096;

    struct Options {
        std::function<QueuePairs(const QueuePairContext&)> open_queue_pairs;
        bool open_to_strangers = false;
        bool datagrams = false;
        JobKey job_key;
        // Posting to a peer with this many requests not yet sent is refused.
        std::size_t backlog_limit = default_backlog_limit;
        bool program_chooses_keys = false;
        RequestOrder order;
        Overseer* overseer = nullptr;  // which makes it a connected or a passive one
    };

    Endpoint(const Settings& settings, const RegionTable& regions, Alarm& alarm, const Options& options);

    const Address& address() const { return queue_pairs_.address(); }
    Name name() const { return queue_pairs_.network().name(); }
    Stats& stats() { return context_.stats; }
    const Stats& stats() const { return context_.stats; }
    Activity& activity() { return context_.activity; }
    QueuePairs& queue_pairs() { return queue_pairs_; }
    // Where jobs go that must run outside the lock. Needed from start() on.
    void defer_to(Deferred& deferred) { context_.deferred = &deferred; }
    void start(const Bindings& bindings);
    // For one whose start could not be seen through.
    void stop_sharing() { shared_.receiver.stop_sharing(); }
    // For one that has started, and keeps its addresses.
    void rebind(const Bindings& bindings);
    // The address table that it starts with is this one's.
    void follow(AddressMirror& mirror) { context_.mirror = &mirror; }
    void share_receives(SharedReceives& shared, std::uint64_t forced_flags, Tally* counter) {
        shared_.receiver.share(shared, forced_flags, counter);
    }
    // Peers are then refused the regions that only those can copy.
    void forbid_accelerator_drivers() { context_.may_call_drivers = false; }
    // For a request that is about to be posted or cancelled.
    void retain(std::unique_ptr<Relay> relay) { relays_.add(std::move(relay)); }

    // The quick way, for a send, an access and a receive.
    [[nodiscard, gnu::always_inline]] bool try_send(const auto& request) {
        const Peer* const peer = peers_.known(request.peer);
        return peer && peer->session && context_.reporter.admit_quickly() &&
               peer->session->sender().try_now<Way::quick>(request);
    }
    [[nodiscard, gnu::always_inline]] bool try_receive(const Request& request) {
        return (request.peer == FI_ADDR_UNSPEC || peers_.known(request.peer)) &&
               shared_.receiver.try_post(request);
    }
    // The full way. These throw for an unknown peer, and give false when its backlog is full.
    [[nodiscard]] bool send(const Request& request) { return send(request, backlog_limit_); }
    [[nodiscard]] bool access(const RemoteRequest& request) { return send(request, backlog_limit_); }
    void receive(const Request& request);
    void check_peer(const Request& request) {
        catch_up();
        if (!(request.kind & FI_RECV))
            context_.overseer ? require_connection() : void(peers_.at(request.peer));
        else if (request.peer != FI_ADDR_UNSPEC)
            peers_.at(peers_.without_context(request.peer));
    }
    // For triggers, which have no caller. While an admission lasts, the queues keep room for an entry. It may
    // end under any lock, or none.
    using Admission = std::shared_ptr<const void>;
    Admission admit_unattended() {
        context_.reporter.admit();
        return unattended_;
    }
    // Posts whatever the backlog, and reports a refusal as an error entry.
    void post_unattended(const RemoteRequest& request);
    void report_cancelled(const Request& request) {
        context_.reporter.failed(request.report(), FI_ECANCELED);
    }

    std::size_t min_multi_receive() const { return shared_.receiver.min_multi_receive(); }
    void set_min_multi_receive(std::size_t size) { shared_.receiver.set_min_multi_receive(size); }
    void set_write_order(WriteOrder order) { context_.write_order = order; }

    // For the overseer. The connection is to the peer of index 0, and its link is never made anew.
    void notify(const Name& peer, wire::Notice notice, Bytes data = {});
    void hang_up(const Address& peer);
    void set_connected() { connection_ = Connection::up; }
    // Receives that no message waits for are cancelled, now and from now on.
    void set_disconnected();

    // For a program that polls. True if it should yield its core, once it has let go of the lock.
    [[nodiscard]] bool progress() {
        activity().note_poll();
        if (!poll(QueuePair::Depth::quick)) {
            shared_.receiver.on_idle();
            return context_.long_waits > 0 && idled_long();
        }
        activity().wake_soon();
        idleness_ = 0;
        return false;
    }
    // As in QueuePair, over all of them.
    bool poll(QueuePair::Depth depth) {
        bool worked = false;
        for (const auto& pair : queue_pairs_) worked |= pair->poll(depth);
        return context_.awake.empty() ? worked : give_turns();
    }
    Time arm();
    // While it depends on peers, it needs a tick() every tick_interval().
    Duration tick_interval() const { return Liveness::tick_interval(context_.settings); }
    void tick();
    bool depends_on_peers();
    // Gives back memory, and checks on strangers. It is due Housekeeping::interval after any activity, and at
    // the time that it gives.
    Time sweep(Time now);

    // Cancels a receive that nothing has matched, or a request of which nothing has been sent.
    bool cancel(const void* context);
    // Ends the operations that use the region, ours and our peers'. False while a device or another process
    // may still touch its memory: poll, let go of the lock, and call again.
    [[nodiscard]] bool revoke(const MemoryOwner& region);

    // Discards the program's operations of these directions, once their queue has been unbound. False as
    // above.
    [[nodiscard]] bool abandon(std::uint64_t directions);

    // Closing: no more completions, then deliver what was reported as sent, then tell the peers. Until then
    // their requests are served, since they may be closing too and waiting for us. Ticks bound the wait.
    void begin_closing();
    bool owes_delivery();
    void say_goodbye();
    bool has_said_goodbye() const { return closing_.stage() == Closing::Stage::left; }

    // It lists no more than the `oldest` of the pending operations, and of the unexpected messages.
    Snapshot snapshot(std::size_t oldest);
    // For whoever has read the clock anyway, so that snapshots can tell ages.
    void note_time(Time now);

private:
    enum class Connection : std::uint8_t { none, up, ended };

    bool on_accept(Link& link, const Address& address) override;
    bool on_packet(Link& link, Bytes packet) override;
    unsigned on_ring(Link& link, RingReader& ring, std::size_t span) override;
    void on_advance(Link& link) override;
    void on_alive(Link& link) override;
    void on_rdma_done(Link& link, PoolId token, Status status) override;
    bool on_immediate(Link& link, const Immediate& immediate) override;
    void on_failure(Link& link, Status status) override;
    void on_declined(const QueuePair& by, Link& link) override;
    void on_insert(fi_addr_t index, const Address& address) override;
    void on_remove(fi_addr_t index, const Address& address) override;

    template <class AnyRequest>
    bool send(const AnyRequest& request, std::size_t backlog_limit);
    void catch_up() {
        if (rarely(context_.mirror)) follow_changes();
    }
    void follow_changes();
    bool try_catch_up();
    void require_connection();
    bool connect(Peer& peer);
    void adopt(Peer& peer, Link& link);
    void adopt_or_close(Peer& peer, Link& link);
    bool give_turns();
    void retire(Session& session);
    void on_last_link_ended(Peer& peer, Status status, bool may_live);
    bool any_session(const auto& holds);
    bool idled_long();
    bool watch(fi_addr_t index);
    void resume_peers();
    void tick_closing();
    std::size_t trim();
    std::size_t open_operations() const;
    std::uint64_t operations_so_far() const;

    PeerTable peers_;
    Context context_;
    QueuePairs queue_pairs_;
    Session::Shared shared_;
    Datagrams datagrams_{context_, peers_, shared_.receiver};
    Pool<Session> sessions_;
    std::unordered_multimap<const Peer*, Session*> standby_;  // those that do not carry their peer's requests
    std::size_t backlog_limit_;
    std::uint64_t enqueued_ = 0;  // which is every request, when one is to be made to fail
    Admission unattended_ = std::make_shared<char>();
    unsigned idleness_ = 0;
    Connection connection_ = Connection::none;
    Housekeeping housekeeping_;
    Closing closing_;
    Relays relays_;
    Census::AllAges ages_;
};

}  // namespace srd::rdm
