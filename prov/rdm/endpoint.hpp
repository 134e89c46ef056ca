// The reliable-datagram protocol, written once for all devices. Callers hold the domain's lock.
//
// Small payloads travel with their request, in one packet or in segments. For a large one the source
// announces it, and the sink fetches it: by RDMA read where the link can, and otherwise by asking the source
// to push. Messages, writes and reads differ only in who is the source and where the sink's memory comes
// from.
//
// Each group of methods below has a file of its own.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <set>

#include "base/deferred.hpp"
#include "diag/ages.hpp"
#include "diag/snapshot.hpp"
#include "rdm/channel.hpp"
#include "rdm/reporter.hpp"

namespace srd::rdm {

class Endpoint final : private LinkEvents {
public:
    // Posting to a peer with this many requests not yet sent gives -FI_EAGAIN.
    static constexpr std::size_t default_backlog_limit = 4096;

    struct Options {
        std::function<QueuePairs(const QueuePairContext&)> open_queue_pairs;
        bool open_to_strangers = false;
        bool datagrams = false;
        JobKey job_key;
        std::size_t backlog_limit = default_backlog_limit;
    };

    // endpoint.cpp: life cycle and progress
    Endpoint(const Settings& settings, RegionTable& regions, Alarm& alarm, const Options& options);

    const Address& address() const { return queue_pairs_.address(); }
    const Stats& stats() const { return stats_; }
    Attention& attention() { return attention_; }
    QueuePairs& queue_pairs() { return queue_pairs_; }
    // Where jobs go that must run outside the lock. Needed from start() on.
    void defer_to(Deferred& deferred) { deferred_ = &deferred; }
    void start(const Bindings& bindings);
    // Keeps alive a counter that requests name although it is not bound here.
    void retain(std::shared_ptr<Counter> counter) { retained_.insert(std::move(counter)); }

    // For a program that polls. True if it should yield its core, once it has let go of the lock.
    [[nodiscard]] bool progress() {
        attention_.note_poll();
        if (!poll(QueuePair::Depth::quick)) return long_transfers_ > 0 && idled_long();
        attention_.rouse();
        idleness_ = 0;
        return false;
    }
    // As in QueuePair, over both devices.
    bool poll(QueuePair::Depth depth);
    Time arm();

    // Closing: no more completions, then deliver what was reported as sent, then tell the peers. Until then
    // their requests are served, since they may be closing too and waiting for us.
    void begin_closing();
    bool owes_delivery();
    void say_goodbye();

    // channels.cpp: liveness. While it depends on peers, it needs a tick() every tick_interval().
    Duration tick_interval() const;
    void tick();
    bool depends_on_peers();

    // express.hpp, which callers include. They throw for an unknown peer. False if its backlog is full.
    [[nodiscard]] inline bool send(const Request& request);
    [[nodiscard]] inline bool access(const RemoteRequest& request);
    inline void receive(const Request& request);

    void check_peer(const Request& request) {
        if (!(request.kind & FI_RECV) || request.peer != FI_ADDR_UNSPEC) peers_.at(request.peer);
    }
    // Posts whatever the backlog, and reports a refusal as an error entry. For triggers, which have no
    // caller.
    void post_unattended(const RemoteRequest& request);
    void report_cancelled(const Request& request) { reporter_.failed(request, FI_ECANCELED); }

    std::size_t min_multi_receive() const { return min_multi_receive_; }
    void set_min_multi_receive(std::size_t size) { min_multi_receive_ = size; }

    // revoke.cpp
    // Cancels a receive that nothing has matched, or a request of which nothing has been sent.
    bool cancel(const void* context);
    // Ends the operations that use the region, ours and our peers'. False while a device or another process
    // may still touch its memory: poll, let go of the lock, and call again.
    [[nodiscard]] bool revoke(const MemoryOwner& region);

    // snapshot.cpp
    // It lists no more than the `oldest` of the pending operations, and of the unexpected messages.
    Snapshot snapshot(std::size_t oldest);
    // For whoever has read the clock anyway, so that snapshots can tell ages.
    void note_time(Time now);

private:
    // endpoint.cpp
    bool idled_long();

    // channels.cpp
    bool on_accept(Link& link, const Address& address) override;
    void on_advance(Link& link) override;
    void on_failure(Link& link, Status status) override;
    void on_declined(const QueuePair& by, Link& link) override;
    Channel* connect(Peer& peer);
    Channel& add_channel(Peer& peer, Link& link);
    void fail(Channel& channel, Status status);
    void give_up(Channel& channel, Status status);
    bool tend_busy_channels();
    void mark_busy(Channel& channel);
    void join(Operation& operation, Channel& channel);
    void finish(Operation& operation, Status status);
    void release(Operation& operation);

    // express.hpp
    inline bool send_express(const Request& request);
    inline bool access_express(const RemoteRequest& request);
    inline bool receive_express(const Request& request);
    inline MutableBytes reserve_express(Channel* channel, const Request& request, std::size_t size) const;
    inline void commit_express(Channel& channel, std::size_t size);
    inline bool deliver_express(Channel& channel, Bytes packet);

    // answers.cpp
    void answer(Channel& channel, Status status, Bytes fetched = {}) {
        const bool can_wait = status == Status::ok && fetched.empty();
        if (owed_.channel != &channel || !can_wait) send_owed_answers();
        if (!can_wait) return send_answer(channel, 1, status, fetched);
        owed_ = {&channel, owed_.count + 1};
    }
    void send_owed_answers() {
        if (!owed_.channel) return;
        send_answer(*owed_.channel, owed_.count, Status::ok, {});
        owed_ = {};
    }
    [[gnu::noinline]] void send_answer(Channel& channel, std::uint64_t count, Status status, Bytes fetched);
    void on_answer(Channel& channel, Status status, Bytes body);
    void report_answered(const Unanswered& request, Status status, const Peer& peer);
    void fail_unanswered(Channel& channel, Status status, const MemoryOwner* region = nullptr);

    // transmit.cpp
    bool enqueue(Role role, const Request& request, const RemoteRequest* remote);
    bool queue_access(const RemoteRequest& request);
    bool keep_payload(Operation& operation);
    bool keep_operands(Operation& operation, const RemoteRequest& request);
    void pump(Channel& channel);
    bool pump_requests(Channel& channel);
    enum class Emitted { yes, no_room, unreadable };
    Emitted emit_request(Channel& channel, Operation& operation);
    bool emit_segments(Channel& channel, Operation& operation);
    void await_delivery(Channel& channel, Operation& operation);
    template <class... Parts>
    void reply(Channel& channel, const wire::Header& header, const Parts&... parts);
    void send_reply(Channel& channel, Bytes head, Bytes tail);
    void send_done(Channel& channel, PoolId operation, Status status, Bytes fetched = {});

    // dispatch.cpp
    void on_packet(Link& link, Bytes packet) override;
    [[gnu::noinline]] void take_in_order(Channel& channel, Bytes packet);
    void dispatch(Channel& channel, const wire::Header& header, Bytes body);
    void dispatch_early(Channel& channel);
    void on_segment(Channel& channel, Bytes payload);
    void on_done(Channel& channel, Status status, Bytes body);
    void on_throttle(Channel& channel, wire::Throttle level);
    Operation* find_operation(Channel& channel, PoolId id);

    // receive.cpp
    void queue_receive(const Request& request);
    void on_message(Channel& channel, std::uint8_t flags, Bytes body);
    Matcher& matcher_for(bool tagged) { return tagged ? tagged_ : untagged_; }
    Receive& post_receive(Matcher& matcher, const Request& request) {
        Receive& receive = receives_.create(request);
        matcher.add(receive);
        return receive;
    }
    Operation& take_receive(Matcher& matcher, Receive& posted, std::size_t length);
    void begin_receiving(Operation& receive, const Arrival& arrival, Channel& channel, Bytes payload);
    void receive_unexpected(Operation& receive, Unexpected& message);
    void probe(const Request& request);
    void end_receive(Operation& receive, Status status, const Peer& from);

    // unexpected.cpp
    void store(Channel& channel, const Arrival& arrival, Bytes payload);
    void store_more(Channel& channel, Unexpected& message, Bytes payload);
    void discard(Unexpected& message);
    void adjust_throttle(Channel& channel);

    // serve.cpp
    struct Admitted;
    inline Admitted admit(Channel& channel, wire::Header header, Bytes& body, std::uint64_t kind,
                          std::uint64_t access);
    void on_write(Channel& channel, const wire::Header& header, Bytes body);
    void on_express_write(Channel& channel, wire::Header header, Bytes body);
    void on_read(Channel& channel, const wire::Header& header, Bytes body);
    void on_atomic(Channel& channel, wire::Header header, Bytes body);
    inline Status land(const Admitted& write, Bytes payload, const Peer& from);
    Operation& begin_serving(Role role, Channel& channel, const Admitted& admitted);
    void report_served(const Request& request, const RemoteRanges& ranges, bool modified, const Peer& from);

    // revoke.cpp
    void withdraw(Receive& receive);
    void withdraw(Operation& operation);
    void take_buffers_from(Operation& operation);

    // transfer.cpp
    void accept_payload(Channel& channel, Operation& sink, Bytes payload);
    void begin_fetch(Channel& channel, Operation& sink);
    void fetch(Channel& channel);
    void push(Channel& channel);
    bool plan_fetch(Channel& channel, Operation& sink);
    void pull(Channel& channel, Operation& sink, std::uint64_t begin, const Window& window);
    void advance_sink(Channel& channel, Operation& sink);
    bool push_packets(Channel& channel, Operation& source, std::size_t& budget);
    Window expose_source(Channel& channel, const Operation& source);
    void turn_down(Channel& channel, PoolId partner);
    void on_offer(Channel& channel, Bytes body);
    void on_pull(Channel& channel, Bytes body);
    void on_data(Channel& channel, Bytes body);
    void on_written(Channel& channel, Bytes body);
    Operation* expect_bytes(Channel& channel, PoolId id, std::uint64_t count);

    // rdma.cpp
    std::optional<Rdma> as_direct_rdma(const Channel& channel, Operation& operation);
    bool start_rdma(Channel& channel, Operation& operation, const Rdma& rdma);
    bool start_next_copy(Channel& channel, Operation& operation);
    void on_rdma_done(Link& link, PoolId token, Status status) override;
    void on_immediate(Link& link, std::uint32_t immediate, std::size_t length) override;

    const Settings& settings_;
    RegionTable& regions_;
    Stats stats_;
    Attention attention_;
    Reporter reporter_{stats_};
    PeerTable peers_;
    QueuePairs queue_pairs_;
    Deferred* deferred_ = nullptr;
    std::size_t backlog_limit_;
    std::size_t min_multi_receive_ = 64;

    StashPool stash_pool_;
    Matcher tagged_;
    Matcher untagged_;
    List<Unexpected, ByArrival> claimed_;
    List<Channel, Open> channels_;
    List<Channel, Busy> busy_;
    List<Channel, Throttled> throttled_;
    Pool<Channel> channel_pool_;
    Pool<Receive> receives_;
    Pool<Operation> operations_;
    Pool<Unexpected> unexpected_;

    std::size_t unexpected_count_ = 0;
    std::size_t ending_ = 0;  // operations that wait only for their RDMA to end
    std::size_t long_transfers_ = 0;
    unsigned idleness_ = 0;
    std::uint64_t posted_ = 0;
    // Successes of express requests, which the poll that is under way has yet to answer.
    struct {
        Channel* channel = nullptr;
        std::uint64_t count = 0;
    } owed_;
    bool closing_ = false;
    std::set<std::shared_ptr<Counter>> retained_;
    struct {
        Ages operations, receives, messages;
    } ages_;
};

template <class... Parts>
void Endpoint::reply(Channel& channel, const wire::Header& header, const Parts&... parts) {
    std::array<std::byte, (sizeof header + ... + sizeof parts)> packet;
    MutableBytes output = packet;
    put(output, header);
    (put(output, parts), ...);
    send_reply(channel, packet, {});
}

}  // namespace srd::rdm
