// The program's requests to one peer, from their posting to their completion: their order, fences, completion
// levels, and the throttle that the peer asks for.
#pragma once

#include <variant>

#include "rdm/mapped_access.hpp"
#include "rdm/packer.hpp"
#include "rdm/transfer.hpp"

namespace srd::rdm {

class Sender {
    struct Pending;
    struct Queued;
    struct Unsent;

public:
    // Shared by an endpoint's senders.
    class Pools;

    Sender(Pools& pools, Transfers& transfers)
        : pools_(pools), channel_(transfers.channel()), transfers_(transfers) {
        stop_following_messages();
        update_gate();
    }

    // A request that is one packet or needs none, and has nothing to wait for, goes at once. If these give
    // false they have changed nothing, and enqueue() takes it.
    template <Way way>
    bool try_now(const Request& request);
    template <Way way>
    bool try_now(const RemoteRequest& request);
    void enqueue(const Request& request);
    void enqueue(const RemoteRequest& request);
    // The unsent requests that one of this kind would wait behind. RMA and atomics pass paused messages.
    std::size_t backlog(std::uint64_t kind) const {
        return unsent_count_ - (kind & FI_SEND ? 0 : paused_count_);
    }

    // Sends what it can, after the channel's replies. False if the link is full or has failed, or the next
    // request waits for a registration.
    bool pump() { return channel_.flush() && (backlog_.empty() || pump_backlog()); }

    void on_advance();
    void on_answer(Status status, Bytes body);
    void on_receipt(Status status, Bytes body);
    void on_throttle(wire::Throttle level);
    bool throttled() const { return throttle_ != wire::Throttle::none; }

    bool waits_for_link() const { return unsent_count_ > 0 || !undelivered_.empty(); }
    // Takes its datagrams for sent, since the peer has stalled.
    void shed();
    // Gives up all but the injects, and a request that is half sent.
    void begin_closing();
    bool is_amid_request() {
        return !backlog_.empty() && backlog_.front()->stage == Queued::Stage::half_sent;
    }
    bool owes_injects();
    bool owes_delivery() { return unsent_count_ > 0 || owes_injects(); }
    // Has a peer that holds our injects back take them. Pools::copy_kept_injects() follows.
    // True the one time that it does.
    bool say_farewell();
    // For all but its transfers. The link must have let go of what it borrowed.
    void end_all(Status status);
    // Gives up its messages, none of which has been sent, for `send` to send another way.
    void reroute(const std::function<void(const Request&)>& send);
    bool idle() const { return unsent_count_ == 0 && !has_started(); }
    void describe(Census& census);

private:
    // A request that has been sent, and waits to hear of it.
    struct Pending : Hook<>, Hook<ByRegion> {
        Pending(const Report& report, const Buffers& in_use) : report(report), in_use(in_use) {}

        Report report;
        Buffers in_use;  // where fetched bytes go, or else the payload if the link has borrowed it
        Sender* sender;  // set where it is a Queued, or uses a region
        Ticket ticket;
        Time seen{};
        std::uint32_t number;
        // Injects in a row that would be reported alike share one, since stores are what limits their rate.
        std::uint32_t count = 1;
        std::optional<Status> answer;  // kept while the link still has the payload
        bool reported = false;         // as failed, before its answer came
        bool queued = false;           // it is a Queued

        inline std::uint64_t region_key() const;
        bool is_taken_for_sent() const { return report.flags & FI_INJECT; }
        bool has_results() const { return report.kind & FI_READ; }
        bool is_repeated_by(const Report& next, std::uint32_t next_number) const {
            return (next.flags & FI_INJECT) && !(next.kind & FI_READ) && next_number == number + count &&
                   next.kind == report.kind && next.flags == report.flags && next.context == report.context &&
                   next.counter == report.counter && next.length == report.length;
        }
    };

    // One that could not go at once.
    struct Queued : Pending, Hook<Unsent> {
        enum class Stage : std::uint8_t { waiting, paused, half_sent, sent, awaiting_receipt };

        Queued(Sender& owner, const auto& request, const Buffers& results)
            : Pending(request.report(), results),
              head(request.head()),
              long_wait(owner.channel_.context(), report.length) {
            sender = &owner;
            queued = true;
        }

        std::variant<wire::Message, wire::Access> head;
        Buffers payload;
        Stash stash;  // an inject's payload, or an atomic's operands
        Packer packer;
        Lease lease;
        LongWait long_wait;
        std::uint64_t next = 0;
        Stage stage = Stage::waiting;
        bool unregistrable = false;  // for RDMA of our own, so that the lease is free to try for a window
        bool probed = false;
    };

    // The client of its transfer.
    struct LongRequest {
        Queued& request;
        void finish(const Report& report, Status status) const;
    };

    // What is `waiting` has the peer's answer to wait for, and leaves the link to others.
    enum class Step { done, blocked, waiting };

    bool may_go_now(const Request& request) const {
        return open_ && channel_.can_send() && !(request.flags & FI_FENCE) && request.buffers.is_plain();
    }
    template <Way way>
    MutableBytes reserve_now(const Request& request, std::size_t headers, Bytes payload, Bytes more = {});
    template <Way way>
    Handover send_now(const Request& request, MutableBytes packet, const auto& head, Bytes payload,
                      Bytes more = {});
    [[gnu::noinline]] void await_delivery(const Report& report);
    void await_delivery(Pending& message, Handover handover);
    void kick(std::uint64_t flags);

    void accept(Queued& request, const Buffers* first_to_keep, const Buffers& second = {});
    bool keep_payload(Queued& request, const Buffers& first, const Buffers& second = {});
    bool pump_backlog();
    Step start(Queued& request, wire::Message head);
    Step start(Queued& request, const wire::Access& head);
    std::optional<Step> start_directly(Queued& request, const wire::Access& head);
    Step start_by_device_alone(Queued& request, const wire::Access& head);
    bool send_probe();
    Step announce(Queued& request, auto head);
    Step send_eagerly(Queued& request, auto head, Packer::Split split);
    Step send_segments(Queued& request, Handover handover);
    void leave_backlog(Queued& request);

    inline void conclude(Pending& request, Status status);
    inline void finish(Pending& request, Status status);
    void withdraw(Queued& request);
    bool keep_rest(Queued& request);
    [[nodiscard]] bool revoke(Pending& request, const MemoryOwner& region);
    inline void destroy(Pending& request);
    void count(std::uint64_t kind) {
        Stats& stats = channel_.context().stats;
        ++(kind & FI_SEND     ? stats.messages_sent
           : kind & FI_ATOMIC ? stats.atomics
           : kind & FI_READ   ? stats.rma_reads
                              : stats.rma_writes);
    }
    bool has_started() const {
        return long_count_ > 0 || !undelivered_.empty() || !unanswered_.empty() || !unreceipted_.empty();
    }
    void update_gate() {
        open_ = unsent_count_ == 0 && !throttled() && !held_by_access_ &&
                channel_.context().settings.faults.status_operation == 0;
    }
    void stop_following_messages() { by_packets_ = channel_.context().order.among_accesses; }

    Pools& pools_;
    Channel& channel_;
    Transfers& transfers_;
    List<Queued> backlog_;
    List<Queued> paused_;
    List<Pending> undelivered_;  // until their tickets are, and in turn
    List<Pending> unanswered_;   // by number
    List<Pending> unreceipted_;
    std::uint32_t unsent_count_ = 0;  // in the first two
    std::uint32_t paused_count_ = 0;
    std::uint32_t long_count_ = 0;  // in transfers
    wire::Throttle throttle_ = wire::Throttle::none;
    bool open_ = false;  // to try_now()
    bool said_farewell_ : 1 = false;
    bool sent_since_fence_ : 1 = false;  // a message that was staged
    // A send completes before its peer has handled it. So after a fence, accesses go behind it as packets
    // until one has ended. Where they must keep their order, they always go as packets.
    bool by_packets_ : 1 = false;
    bool held_by_access_ : 1 = false;  // a long one, whose bytes nothing may pass
};

inline std::uint64_t Sender::Pending::region_key() const {
    return queued && in_use.size() == 0 ? static_cast<const Queued*>(this)->payload.region_key()
                                        : in_use.region_key();
}

class Sender::Pools {
public:
    // For a request of which nothing has been sent.
    bool cancel(const void* context);
    // For all but transfers. False until the links have let go of the region's memory.
    [[nodiscard]] bool revoke(const MemoryOwner& region);
    // Sends the payloads that peers have had us keep, where their senders have said farewell.
    void copy_kept_injects();
    // The program is to hear no more of those that are there now.
    void disown();
    // Of requests that have not ended.
    std::size_t size() const { return pending_.size() + repeats_ + queued_.size(); }
    // Gives the bytes that it freed.
    std::size_t trim();

private:
    friend Sender;
    struct ContextKey {
        std::uint64_t operator()(const Queued& request) const { return as_key(request.report.context); }
    };

    Pool<Pending> pending_;
    std::size_t repeats_ = 0;  // requests that share a Pending with an earlier one
    Pool<Queued> queued_;
    RegionUsers<Pending> by_region_;
    Index<Queued, Unsent, ContextKey> unsent_;
};

// Every request ends in one of these two, or in withdraw().

[[gnu::always_inline]] inline void Sender::destroy(Pending& request) {
    if (!request.queued) [[likely]]
        return pools_.pending_.destroy(request);
    auto& queued = static_cast<Queued&>(request);
    leave_backlog(queued);
    if (queued.lease) queued.lease.release(*channel_.context().deferred);
    pools_.queued_.destroy(queued);
}

[[gnu::always_inline]] inline void Sender::finish(Pending& request, Status status) {
    Reporter& reporter = channel_.context().reporter;
    if (!request.reported) [[likely]]
        status == Status::ok ? reporter.transmitted(request.report)
                             : reporter.failed(request.report, status, channel_.peer());
    if (--request.count == 0) return destroy(request);
    ++request.number;
    --pools_.repeats_;
}

template <Way way>
[[gnu::always_inline]] inline MutableBytes Sender::reserve_now(const Request& request, std::size_t headers,
                                                               Bytes payload, Bytes more) {
    Link& link = channel_.link();
    const std::size_t size = headers + payload.size() + more.size();
    if (way == Way::quick)
        return payload.size() < long_payload_size ? link.reserve_in_lane(size) : MutableBytes();
    const Slice memory = request.buffers.plain_slice();
    if (size > link.abilities().packet_size) return {};
    if ((size > guaranteed_packet_size || memory.owner) && !(request.flags & FI_INJECT) &&
        !(request.kind & (FI_ATOMIC | FI_READ)) && link.borrows(memory))
        return {};
    return link.reserve(size, size, Link::line_up(headers, payload.data(), payload.size()));
}

template <Way way>
[[gnu::always_inline]] inline Handover Sender::send_now(const Request& request, MutableBytes packet,
                                                        const auto& head, Bytes payload, Bytes more) {
    Link& link = channel_.link();
    const std::size_t size = packet.size();
    channel_.count_request(size);
    count(request.kind);
    // A reader polls the first line, and would take it back between the headers and the commit.
    MutableBytes rest = packet.subspan(head.size());
    link.put_payload(rest, payload);
    put_bytes(rest, more);
    head.write(packet);
    return way == Way::quick ? link.commit_in_lane(size) : link.commit(size);
}

template <Way way>
[[gnu::always_inline]] inline bool Sender::try_now(const Request& request) {
    if ((request.flags & receipt_levels) || !may_go_now(request)) return false;
    if (way == Way::full) pools_.pending_.reserve();
    Reporter& reporter = channel_.context().reporter;
    const MutableBytes packet = reserve_now<way>(request, request.head().size(), request.buffers.plain());
    if (packet.empty()) return false;
    const Handover handover =
        send_now<way>(request, packet, request.head(channel_.next_number()), request.buffers.plain());
    if (rarely(handover != Handover::done) || rarely(request.flags & FI_TRANSMIT_COMPLETE))
        await_delivery(request.report());
    else
        reporter.transmitted(request.report());
    return true;
}

template <Way way>
[[gnu::always_inline]] inline bool Sender::try_now(const RemoteRequest& request) {
    if (!may_go_now(request) || !request.compares.is_plain()) return false;
    // It must not pass those that went by packet.
    if (const auto status = unanswered_.empty() && !by_packets_
                                ? try_mapped_access(channel_.link().lane(), request)
                                : std::nullopt) {
        count(request.kind);
        ++channel_.context().stats.shm_mapped_accesses;
        Reporter& reporter = channel_.context().reporter;
        rarely(status != Status::ok) ? reporter.failed(request.report(), *status, channel_.peer())
                                     : reporter.transmitted(request.report());
        return true;
    }
    const bool reading = request.is_read();
    if (request.buffers.size() > (reading ? wire::max_short_read_size : wire::max_ordered_write_size))
        return false;
    // A device that can reach the region may do it by itself. A link with a lane has no such device.
    const Abilities& link = channel_.link().abilities();
    if (way == Way::full && (request.kind & FI_RMA) &&
        (channel_.context().write_order == WriteOrder::aligned_blocks ||
         (link.program_regions &&
          (reading || (link.rdma_write && (request.buffers.size() <= ordered_block_size ||
                                           DeviceKey::names_accelerator(request.ranges[0].key)))))))
        return false;
    if (way == Way::full) pools_.pending_.reserve();
    if (!pools_.pending_.has_spare()) return false;
    const wire::Access head = request.head(channel_.next_number());
    const Bytes payload = reading ? Bytes() : request.buffers.plain();
    const MutableBytes packet = reserve_now<way>(request, head.size(), payload, request.compares.plain());
    if (packet.empty()) return false;
    const Handover handover = send_now<way>(request, packet, head, payload, request.compares.plain());

    if (Pending* last = unanswered_.back(); last && last->is_repeated_by(request.report(), head.number)) {
        ++last->count;
        ++pools_.repeats_;
    } else {
        Pending& pending = pools_.pending_.create_in_spare(request.report(), request.destination());
        pending.number = head.number;
        unanswered_.push_back(pending);
        if (request.destination().region_key() != Buffers::no_region) {
            pending.sender = this;
            pools_.by_region_.add(pending);
        }
    }
    rarely(handover != Handover::done) ? kick(request.flags) : channel_.context().activity.wake_soon();
    return true;
}

}  // namespace srd::rdm
