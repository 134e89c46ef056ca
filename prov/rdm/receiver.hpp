// An endpoint's posted receives, and the messages that came before theirs. What it keeps for one session is
// an Inbox.
#pragma once

#include "rdm/context.hpp"
#include "rdm/posted_receives.hpp"
#include "rdm/unexpected_messages.hpp"

namespace srd::rdm {

class Census;

class Receiver {
public:
    // A receive, or a slice of a multi-receive buffer, that has taken a message. It must be finish()ed.
    struct Match {
        Report report;  // of the message
        Buffers buffers;
        Receive* parent = nullptr;
    };

    Receiver(Context& context, PeerTable& peers) : context_(context), peers_(peers) {}

    // The quick way, if no message waits at all.
    [[gnu::always_inline]] bool try_post(const Request& request) {
        Queues& queues = queues_for(request.kind & FI_TAGGED);
        if ((request.flags & (FI_PEEK | FI_CLAIM)) || !queues.messages.empty() || !receives_.has_spare() ||
            !context_.reporter.admit_quickly())
            return false;
        enqueue(queues, receives_.create_in_spare(request));
        return true;
    }
    void post(const Request& request);
    // Has the CPU fetch the start of the buffers that are likeliest to be filled next.
    void on_idle() {
        if (rarely(warmed_at_ != posts_)) warm_buffers();
    }
    std::size_t min_multi_receive() const { return min_multi_receive_; }
    void set_min_multi_receive(std::size_t size) { min_multi_receive_ = size; }

    // A whole message that fits a simple receive is delivered at once. Otherwise this has changed nothing,
    // and what follows takes it. The quick way tries only the earliest receive.
    template <Way way>
    [[gnu::always_inline]] bool try_deliver(const wire::Message& head, Bytes payload, const Peer& from) {
        PostedReceives& posted = queues_for(head.flags & wire::tagged).receives;
        Receive* const receive =
            way == Way::quick ? posted.find_at_front(head.tag, from) : posted.find(head.tag, from);
        CompletionQueue& queue = context_.reporter.simple_queue();
        if (!receive || payload.size() >= receive->simple_below || !queue.has_room()) [[unlikely]]
            return false;
        const Request& request = receive->request;
        const fi_cq_tagged_entry entry{
            request.context, request.kind | (head.flags & wire::has_data ? FI_REMOTE_CQ_DATA : 0),
            payload.size(),  request.buffers.start(),
            head.data,       head.tag};
        if (way == Way::full) PostedReceives::remove(*receive);
        assume(!receive->filing && (way == Way::full || receive->Hook<>::linked()));
        receives_.destroy(*receive);
        queue.push_quietly(entry);
        copy_bytes(static_cast<std::byte*>(entry.buf), payload.data(), payload.size());
        if (way == Way::full) after_quick_deliveries(1);
        return true;
    }
    void after_quick_deliveries(unsigned count) {
        context_.stats.messages_received += count;
        context_.reporter.simple_queue().notify();
    }
    Receive* find_receive(const wire::Message& head, const Peer& from) {
        return queues_for(head.flags & wire::tagged).receives.find(head.tag, from);
    }
    // Afterwards take() cannot fail.
    void prepare_to_take(const Receive& receive) {
        if (receive.request.flags & FI_MULTI_RECV) context_.reporter.admit();
    }
    // For a message that has just come.
    Match take(Receive& receive, const wire::Message& head) {
        ++context_.stats.messages_received;
        return match(receive, head);
    }
    // Finishes it with the whole payload, and says how that went.
    Status deliver(const Match& match, Bytes payload, const Peer& from);
    void finish(Report report, std::size_t capacity, Receive* parent, Status status, const Peer& from);
    // With room for its payload, unless that stays with the sender.
    Unexpected& hold(const wire::Message& head, Peer& from);
    // Those whose payloads a closing peer is about to send after all, by the id that they announced.
    void expect_payload(Unexpected& message) { by_id_.add(message); }
    Unexpected* find_announced(const Inbox& inbox, PoolId id);
    // Gives a held message that was only announced room for its payload.
    void make_eager(Unexpected& message);

    // What is held, for those who must keep it within bounds.
    static constexpr std::size_t max_unexpected_messages = 200'000;
    // A peer with no more than this is never paused.
    static constexpr std::size_t messages_for_any_peer = 1024;
    std::size_t unexpected_messages() const { return unexpected_.size(); }
    std::size_t unexpected_bytes() const { return context_.stats.unexpected_bytes; }
    // These hear when that has halved.
    List<Inbox>& throttling() { return throttling_; }

    // For a receive that nothing has matched.
    bool cancel(const void* context);
    void revoke(const MemoryOwner& region);

    // Directed receives, as in PostedReceives.
    bool awaits(const Peer& peer);
    void fail_directed(const Peer& peer, Status status);
    void tick(auto watch) {
        for (Queues& queues : queues_) queues.receives.tick(watch);
    }
    bool wants_tick() const { return queues_[0].receives.wants_tick() || queues_[1].receives.wants_tick(); }
    void watch_again(fi_addr_t peer);

    std::size_t open_receives() const { return receives_.size(); }
    std::uint64_t posts() const { return posts_; }
    // Gives the bytes that it freed.
    std::size_t trim();
    void describe(Census& census);

private:
    struct Queues {
        PostedReceives receives;
        UnexpectedMessages messages;
    };
    struct IdKey {
        std::uint64_t operator()(const Unexpected& message) const {
            return static_cast<std::uint64_t>(message.head.id);
        }
    };
    struct ClaimantKey {
        std::uint64_t operator()(const Unexpected& message) const { return as_key(message.claimant); }
    };

    [[gnu::always_inline]] static Report report_for(const Request& receive, const wire::Message& head) {
        const bool has_data = head.flags & wire::has_data;
        return {receive.kind,
                receive.flags | (has_data ? FI_REMOTE_CQ_DATA : 0),
                receive.context,
                receive.counter,
                head.length,
                head.tag,
                has_data ? head.data : 0,
                receive.buffers.start()};
    }
    Queues& queues_for(bool tagged) { return queues_[tagged]; }
    Receive& add(Queues& queues, const Request& request) {
        return enqueue(queues, receives_.create(request));
    }
    [[gnu::always_inline]] Receive& enqueue(Queues& queues, Receive& receive) {
        const bool directed = receive.request.peer != FI_ADDR_UNSPEC;
        ++posts_;
        queues.receives.add(receive);
        if (directed) context_.activity.wake_soon();  // somebody must watch that peer
        return receive;
    }
    void warm_buffers();
    Unexpected* find_message(Queues& queues, const Request& request);
    void post_multi_receive(Queues& queues, const Request& request);
    void prepare_to_deliver(const Unexpected& message);
    Match match(Receive& receive, const wire::Message& head);
    void deliver_unexpected(Unexpected& message, const Match& match);
    void probe(const Request& request);
    void withdraw(Receive& receive);
    void retire_withdrawn(Receive& receive);
    void discard(Unexpected& message);

    Context& context_;
    PeerTable& peers_;
    std::array<Queues, 2> queues_;
    List<Unexpected, ByArrival> claimed_;
    Index<Unexpected, InView<0>, ClaimantKey> by_claimant_;
    Index<Unexpected, ById, IdKey> by_id_;
    List<Inbox> throttling_;
    Pool<Receive> receives_;
    Pool<Unexpected> unexpected_;
    std::uint64_t posts_ = 0;
    std::uint64_t warmed_at_ = 0;  // that count
    std::size_t min_multi_receive_ = 64;
};

}  // namespace srd::rdm
