// An endpoint's posted receives, and the messages that came before theirs. What it keeps for one session is
// an Inbox.
#pragma once

#include "rdm/context.hpp"
#include "rdm/shared_receives.hpp"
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
        const bool tagged = request.kind & FI_TAGGED;
        if ((request.flags & (FI_PEEK | FI_CLAIM)) || !messages_[tagged].empty() || !own_.pool.has_spare() ||
            !context_.reporter.admit_quickly())
            return false;
        enqueue(own_.of(tagged), own_.pool.create_in_spare(request));
        return true;
    }
    void post(const Request& request);
    // It is to take its receives from there, and have none of its own. That context knows of it only between
    // the other two calls.
    void share(SharedReceives& shared, std::uint64_t forced_flags, Tally* counter);
    void start_sharing() {
        if (sharer_) sharer_->shared.add(*sharer_);
    }
    void stop_sharing() {
        if (sharer_) sharer_->Hook<>::unlink();
        if (sharer_) sharer_->Hook<Holding>::unlink();
    }
    // Gives a receive that has just been posted the messages that wait for it. False if it takes no more.
    bool offer(Receive& receive);
    // What a peek or a claim asks for.
    Unexpected* find_probed(const Request& request);
    // Has the CPU fetch the start of the buffers that are likeliest to be filled next.
    void on_idle() {
        if (rarely(warmed_at_ != posts_)) warm_buffers();
    }
    std::size_t min_multi_receive() const { return own_.min_multi_receive; }
    void set_min_multi_receive(std::size_t size) { own_.min_multi_receive = size; }

    // A whole message that fits a simple receive is delivered at once. Otherwise this has changed nothing,
    // and what follows takes it. The quick way tries only the earliest receive.
    template <Way way>
    [[gnu::always_inline]] bool try_deliver(const wire::Message& head, Bytes payload, const Peer& from) {
        PostedReceives& posted = own_.of(head.flags & wire::tagged);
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
        own_.pool.destroy(*receive);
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
        if (sharer_ && context_.closing) return nullptr;  // the others still need them
        return receives().of(head.flags & wire::tagged).find(head.tag, from);
    }
    // Afterwards take() cannot fail.
    void prepare_to_take(const Receive& receive) {
        if ((receive.request.flags & FI_MULTI_RECV) || sharer_) context_.reporter.admit();
    }
    // For a message that has just come.
    Match take(Receive& receive, const wire::Message& head) {
        ++context_.stats.messages_received;
        return match(receive, head);
    }
    // Finishes it with the whole payload, and says how that went.
    Status deliver(const Match& match, Bytes payload, const Peer& from);
    void finish(Report report, std::size_t capacity, Receive* parent, Status status, const Peer& from);
    // Whether a message that no receive takes is dropped, as a datagram is once there is no room to hold it.
    bool drops(std::size_t size);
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
    void withdraw(Receive& receive);
    void revoke(const MemoryOwner& region);
    void cancel_all();
    // For a shared receive.
    void report_cancelled(Report report);
    // The program is to hear no more of the receives that are there now.
    void disown();

    // Directed receives, as in PostedReceives.
    bool awaits(const Peer& peer);
    void fail_directed(const Peer& peer, Status status);
    void tick(auto watch) {
        for (PostedReceives& receives : own_.by_kind) receives.tick(watch);
    }
    bool wants_tick() const { return own_.by_kind[0].wants_tick() || own_.by_kind[1].wants_tick(); }
    void watch_again(fi_addr_t peer);

    std::size_t open_receives() const { return own_.pool.size(); }
    std::uint64_t posts() const { return posts_; }
    // Gives the bytes that it freed.
    std::size_t trim();
    void describe(Census& census);

private:
    struct IdKey {
        std::uint64_t operator()(const Unexpected& message) const {
            return static_cast<std::uint64_t>(message.head.id);
        }
    };
    struct ClaimantKey {
        std::uint64_t operator()(const Unexpected& message) const { return as_key(message.claimant); }
    };

    Report report_for(const Request& receive) const;
    Report report_for(const Request& receive, const wire::Message& head) const;
    ReceiveQueues& receives() { return sharer_ ? sharer_->shared.queues() : own_; }
    Receive& add(const Request& request) {
        return enqueue(own_.of(request.kind & FI_TAGGED), own_.pool.create(request));
    }
    [[gnu::always_inline]] Receive& enqueue(PostedReceives& receives, Receive& receive) {
        const bool directed = receive.request.peer != FI_ADDR_UNSPEC;
        ++posts_;
        receives.add(receive);
        if (directed) context_.activity.wake_soon();  // somebody must watch that peer
        return receive;
    }
    void warm_buffers();
    Unexpected* find_message(const Request& request);
    void prepare_to_deliver(const Unexpected& message);
    Match match(Receive& receive, const wire::Message& head);
    void deliver_unexpected(Unexpected& message, const Match& match);
    void probe(const Request& request);
    void retire_withdrawn(Receive& receive);
    void discard(Unexpected& message);

    ReceiveQueues own_;  // first, which spares the quick way a register
    Context& context_;
    PeerTable& peers_;
    std::array<UnexpectedMessages, 2> messages_;  // untagged and tagged
    List<Unexpected, ByArrival> claimed_;
    Index<Unexpected, InView<0>, ClaimantKey> by_claimant_;
    Index<Unexpected, ById, IdKey> by_id_;
    List<Inbox> throttling_;
    Pool<Unexpected> unexpected_;
    std::uint64_t posts_ = 0;
    std::uint64_t warmed_at_ = 0;  // that count
    std::unique_ptr<Sharer> sharer_;
};

}  // namespace srd::rdm
