// An endpoint's posted receives, and the messages that came before theirs. What it keeps for one session is
// an Inbox.
#pragma once

#include "rdm/context.hpp"
#include "rdm/matcher.hpp"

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

    // If no message waits for it. Otherwise it has changed nothing, and post() takes it.
    [[gnu::always_inline]] bool try_post(const Request& request) {
        Matcher& matcher = matcher_for(request.kind & FI_TAGGED);
        if ((request.flags & (FI_PEEK | FI_CLAIM)) || matcher.find_message(request)) return false;
        matcher.add(receives_.create(request));
        return true;
    }
    void post(const Request& request);
    std::size_t min_multi_receive() const { return min_multi_receive_; }
    void set_min_multi_receive(std::size_t size) { min_multi_receive_ = size; }

    // A message that is one packet, and fits a receive of one range of host memory, is delivered at once.
    // Otherwise this has changed nothing, and what follows takes it.
    [[gnu::always_inline]] bool try_deliver(const wire::Header& header, Bytes body, const Peer& from) {
        if (header.flags & (wire::extended | wire::rendezvous)) return false;
        const auto head = wire::Message::read(header, body);
        Matcher& matcher = matcher_for(head.flags & wire::tagged);
        Receive* const receive = matcher.find_receive(head.tag, from);
        if (!receive) return false;
        const Request& request = receive->request;
        if ((request.flags & FI_MULTI_RECV) || !request.buffers.is_plain() ||
            body.size() > request.buffers.size()) [[unlikely]]
            return false;
        ++context_.stats.messages_received;
        copy_bytes(request.buffers.start(), body.data(), body.size());
        context_.reporter.received(report_for(request, head), from);
        matcher.remove(*receive);
        receives_.destroy(*receive);
        return true;
    }
    Receive* find_receive(const wire::Message& head, const Peer& from) {
        ++context_.stats.messages_received;
        return matcher_for(head.flags & wire::tagged).find_receive(head.tag, from);
    }
    Match take(Receive& receive, const wire::Message& head);
    // Finishes it with the whole payload, and says how that went.
    Status deliver(const Match& match, Bytes payload, const Peer& from);
    void finish(Report report, std::size_t capacity, Receive* parent, Status status, const Peer& from);
    // With room for its payload, unless that stays with the sender.
    Unexpected& hold(const wire::Message& head, Peer& from);

    // What is held, for those who must keep it within bounds.
    static constexpr std::size_t max_unexpected_messages = 200'000;
    std::size_t unexpected_messages() const { return unexpected_count_; }
    std::size_t unexpected_bytes() const { return context_.stats.unexpected_bytes; }
    // These hear whenever that shrinks.
    List<Inbox>& throttling() { return throttling_; }

    // For a receive that nothing has matched.
    bool cancel(const void* context);
    void revoke(const MemoryOwner& region);
    std::uint64_t posts() const { return tagged_.posts() + untagged_.posts(); }
    void describe(Census& census);

private:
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
    Matcher& matcher_for(bool tagged) { return tagged ? tagged_ : untagged_; }
    void deliver_unexpected(Unexpected& message, const Match& match);
    void probe(const Request& request);
    void withdraw(Receive& receive);
    void discard(Unexpected& message);

    Context& context_;
    PeerTable& peers_;
    Matcher tagged_;
    Matcher untagged_;
    List<Unexpected, ByArrival> claimed_;
    List<Inbox> throttling_;
    Pool<Receive> receives_;
    Pool<Unexpected> unexpected_;
    std::size_t unexpected_count_ = 0;
    std::size_t min_multi_receive_ = 64;
};

}  // namespace srd::rdm
