// FI_EP_DGRAM over links that may lose packets. A message is one packet and nothing answers it, so there is
// no session: no order, credit, throttle or liveness.
#pragma once

#include <unordered_map>

#include "rdm/receiver.hpp"

namespace srd::rdm {

class Datagrams {
public:
    Datagrams(Context& context, PeerTable& peers, Receiver& receiver)
        : context_(context), peers_(peers), receiver_(receiver) {}

    void add(Peer& peer, Link& link);
    // Nothing unless it has a link to the peer.
    std::optional<std::size_t> backlog(const Peer& peer) const;
    void send(const Peer& peer, const Request& request);

    // The links' events.
    void on_packet(Link& link, Bytes packet);
    void on_advance(Link& link);
    void on_failure(Link& link, Status status);

    // For a message that waits for room.
    bool cancel(const void* context);
    // As in Sender::Pools.
    void disown() {
        unsent_.for_each([](Unsent& message) { message.report.disown(); });
    }
    std::size_t unsent() const { return unsent_.size(); }
    // Gives the bytes that it freed.
    std::size_t trim();
    void end_all(Status status);
    void describe(Census& census);

private:
    struct Outbox;
    struct Unsent : Hook<>, Hook<ByContext> {
        Unsent(const Report& report, Outbox& outbox) : outbox(outbox), report(report) {}

        Outbox& outbox;
        Report report;
        Stash packet;
        Time seen{};
    };
    struct Outbox {
        Outbox(Peer& peer, Link& link) : peer(peer), link(link) {}

        Peer& peer;
        Link& link;
        List<Unsent> unsent;
        std::size_t unsent_count = 0;
    };
    struct ContextKey {
        std::uint64_t operator()(const Unsent& message) const { return as_key(message.report.context); }
    };

    static Outbox& outbox_of(Link& link) { return *static_cast<Outbox*>(link.owner); }
    void remove(Outbox& outbox, Unsent& message);

    Context& context_;
    PeerTable& peers_;
    Receiver& receiver_;
    std::unordered_multimap<const Peer*, Outbox> outboxes_;
    Pool<Unsent> unsent_;
    Index<Unsent, ByContext, ContextKey> by_context_;
};

}  // namespace srd::rdm
