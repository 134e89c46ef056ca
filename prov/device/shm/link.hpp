// One side of a pair of rings.
#pragma once

#include <map>

#include "base/descriptor.hpp"
#include "base/list.hpp"
#include "device/queue_pair.hpp"
#include "device/shm/copier.hpp"
#include "device/shm/fetch_policy.hpp"
#include "device/shm/grants.hpp"
#include "device/shm/handshake.hpp"
#include "device/shm/ipc_windows.hpp"
#include "device/shm/layout.hpp"
#include "device/shm/single_copy.hpp"

namespace srd::shm {

class ShmLink;
struct InBellGroup;
struct Polled;
struct Waiting;
struct Copying;
struct Ungreeted;
struct Wide;
struct Later;

// A writer runs no fence between publishing a record and looking at our signals, nor a reader after it has
// moved. So what the peer does as a signal goes up may be seen only later, but well within this time: it is
// far longer than a store takes to leave its core, and a thread that is interrupted has no store under way.
inline constexpr Duration settling_time = 1ms;

// By their peers' places.
using ShmLinks = std::multimap<Place, std::unique_ptr<ShmLink>>;

// What the links of one queue pair have in common.
struct ShmLinkContext {
    Stats& stats;
    Descriptor poller;               // epoll, over the listener and each link's socket and pidfd
    List<ShmLink, Waiting> waiting;  // for their readers to move
    List<ShmLink, Copying> copying;  // have RDMA for the next poll to do, or to ask about
    List<ShmLink, Wide> wide;
    List<ShmLink, Later> to_revisit;  // the earliest first
    List<ShmLink, Later> closed;
    WindowTable read_windows;
    // Of the links that use them.
    std::map<const ShmLink*, IpcWindows> ipc_windows;
    std::map<const ShmLink*, IpcReader> ipc_readers;
    unsigned wide_rings = 0;
    bool has_chores = false;  // some link may be ungreeted, to be revisited, or closed
    bool allows_writes = !under_memcheck();

    void watch(const Descriptor& descriptor, ShmLink* link) const;
    void unwatch(const Descriptor& descriptor) const;
};

class ShmLink final : public Link,
                      public Hook<InBellGroup>,
                      public Hook<Polled>,
                      public Hook<Waiting>,
                      public Hook<Copying>,
                      public Hook<Ungreeted>,
                      public Hook<Wide>,
                      public Hook<Later> {
public:
    enum class State { awaiting_hello, awaiting_welcome, awaiting_confirmation, up, closed };
    enum class Drained { nothing, everything, budget_spent, refused, corrupt };

    ShmLink(ShmLinkContext& shared, State state, Descriptor socket, const Address& peer,
            std::uint64_t bell_bit);
    ShmLink(const ShmLink&) = delete;
    ShmLink& operator=(const ShmLink&) = delete;
    ~ShmLink();

    Handover commit(std::size_t size) override;
    void grant(std::uint64_t key, const Region& region) override;
    void revoke_grants() override;
    void ring_doorbell() override {}
    Ticket take_ticket(Urgency urgency) override;
    bool delivered(Ticket ticket) override;
    bool shares(const Slice& memory) const override;
    Window expose(const Slice& memory, Direction direction) override;
    bool withdraw(const Window& window, Direction direction) override;
    std::optional<FetchMethod> begin_fetch(std::size_t size) override {
        return fetch_policy_.begin(size, Clock::now());
    }
    void end_fetch(FetchMethod method, std::size_t size) override {
        fetch_policy_.end(method, size, Clock::now());
    }
    bool start(const Rdma& rdma) override;
    bool seal() override;
    void close() override;
    Alternates peers_alternates() const override { return peers_alternates_; }
    LinkHealth health() const override { return {.device = "shm"}; }

    State state() const { return state_; }
    const Address& peer() const { return peer_; }
    const Descriptor& socket() const { return socket_; }
    std::uint64_t bell_bit() const { return bell_bit_; }

    // Until the welcome brings a pidfd: a dead listener's socket may live on in its forked child.
    void watch_listener();
    void map_segment(const Descriptor& memory, LinkEnd side);
    // `pidfd` may be empty.
    void meet(const ShmGreeting& greeting, const Descriptor& bell, Descriptor pidfd, bool single_copy);
    // After meet(), these bring up the connector's side and then, if it has confirmed, the acceptor's.
    void confirm();
    bool take_confirmation();
    // Brings up a link to this very queue pair, which reads the ring that it writes.
    void loop_back(const Descriptor& bell, bool single_copy, std::uint64_t window_table);
    // For one that found the listener's backlog full.
    void take_socket(Descriptor socket);
    // Abandons our own attempt to connect in favour of the peer's, which `other` accepted.
    void take_socket_of(ShmLink& other);

    bool has_packets() const { return reader_.ready(); }
    inline Drained drain(LinkEvents& events, unsigned budget);
    // False if it is waiting for an accelerator.
    bool copy(LinkEvents& events);
    // Says whether the reader has moved since this last said so.
    bool take_readers_move() {
        if (!writer().reader_moved()) return false;
        writer().note_move();
        return true;
    }
    // For a link that has left the waiting, and had its reader ring instead.
    void wait_again_if_reader_moved() {
        if ((own_flags_ & Signals::ring_for_room) && writer().reader_moved()) wait_for_reader();
    }
    // Gives back a wide ring's memory if it has carried no bulk data since the last call.
    void narrow_if_idle();
    // Has the queue pair look at the link after the settling time, even in its sleep.
    void revisit();
    Time revisit_at() const { return revisit_at_; }

    // Sends no more, and heeds the peer's descriptors no more. The link fails once nothing can be lost.
    void begin_failing(Status status);
    std::optional<Status> failure() const { return failure_; }
    // False while the peer or an accelerator may be writing our memory.
    bool shut_windows();

    // Sets or clears one of our Signals, and says whether that changed it.
    bool signal(std::uint32_t flag, bool on) {
        const std::uint32_t flags = on ? own_flags_ | flag : own_flags_ & ~flag;
        if (flags == own_flags_) return false;
        own_flags_ = flags;
        own_signals_->flags.store(flags);
        return true;
    }
    // Takes what has come on the socket, and says whether the peer has closed the link or died.
    bool peer_is_gone();
    bool peer_has_died() const { return peer_gone_ || process_.dead(); }

    // For the queue pair: whether a packet has come since it last looked.
    bool recently_active = false;
    // For the queue pair: how often it has found that the reader has not moved.
    unsigned vain_looks = 0;
    ShmLinks::iterator entry;
    // Until our greeting has gone: the memory that a hello carries, and when to stop trying.
    Descriptor unsent_segment;
    Time greet_by{};

private:
    RingWriter& writer() { return own_lane_.writer; }
    bool peer_signals(std::uint32_t flag) const {
        return peer_signals_->flags.load(std::memory_order_relaxed) & flag;
    }
    // A peer that has closed will read nothing more, and the failure is on its way.
    bool writable() const { return state_ == State::up && !peer_gone_ && !peer_signals(Signals::closed); }
    MutableBytes make_room(std::size_t least, std::size_t most, std::uintptr_t like) override;
    void copy_in(std::byte* room, Bytes payload) override { copier_.copy(room, payload); }
    [[gnu::noinline]] Handover heed_signals() override;
    IpcSlots& ipc_slots_beside(const Signals* signals) const;
    Window expose_by_ipc(const Slice& memory);
    std::optional<Status> read_by_ipc();
    Status copy_across();
    void close_lane();
    void ring_peers_bell();
    void wait_for_reader();
    void stop_watching_peer();
    [[gnu::noinline]] Drained take_one(LinkEvents& events);
    Drained offer_again_later();

    ShmLinkContext& shared_;
    State state_;
    Lane own_lane_;
    RingReader reader_;
    Signals* own_signals_ = nullptr;
    const Signals* peer_signals_ = nullptr;
    std::uint32_t own_flags_ = 0;
    std::uint32_t interrupted_sleep_ = 0;
    bool peer_gone_ = false;
    bool carried_bulk_ = false;

    struct Seal {
        Time settles_at;
        std::uint64_t end;  // of all that the peer can have written before it
    };
    std::optional<Seal> seal_;
    std::optional<Status> failure_;
    Time revisit_at_{};
    std::uint64_t refused_at_ = 0;

    Address peer_;
    Alternates peers_alternates_;
    std::uint64_t bell_bit_;
    std::uint64_t peer_bell_bit_ = 0;
    PeerProcess process_;
    Rdma rdma_{};
    FetchPolicy fetch_policy_;
    Copier copier_;
    GrantsGiven grants_given_;
    GrantsHeld grants_held_;
    WriteWindows write_windows_;
    WriteSlots* own_slots_ = nullptr;
    WriteSlots* peer_slots_ = nullptr;
    Mapping segment_;
    Mapping peer_bell_;
    Descriptor socket_;

    Descriptor loop_back_socket_;  // the other end of socket_, on a link to ourselves
};

[[gnu::always_inline]] inline ShmLink::Drained ShmLink::drain(LinkEvents& events, unsigned budget) {
    constexpr unsigned lines_per_release = 64;  // a writer that waits for room hears of it this often
    Drained result = Drained::nothing;
    while (budget > 0 && state_ == State::up && reader_.ready()) {
        const unsigned taken =
            events.on_ring(*this, reader_, std::min(budget, lines_per_release) * cache_line);
        shared_.stats.shm_packets_received += taken;
        if (const Drained one = taken > 0 ? Drained::everything : take_one(events);
            one != Drained::everything)
            return one;
        budget -= std::max(taken, 1U);
        result = budget > 0 ? Drained::everything : Drained::budget_spent;
    }
    writer().end_burst();
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (result != Drained::nothing && peer_signals(Signals::ring_for_room)) ring_peers_bell();
    return result;
}

}  // namespace srd::shm
