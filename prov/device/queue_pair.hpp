// The contract between the protocol and a device.
//
// A queue pair reaches each peer over a link: an address handle, and the reliability state behind it. A link
// carries packets both ways, reliably, at most once and in no promised order, until it fails with one of
// EFA's statuses. Nothing arrives on it after that, and a new link to the same peer starts afresh. Peers that
// connect to each other at once may end up with two links.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/activity.hpp"
#include "base/bytes.hpp"
#include "base/clock.hpp"
#include "base/pool.hpp"
#include "base/settings.hpp"
#include "base/stats.hpp"
#include "device/lane.hpp"
#include "device/status.hpp"
#include "device/trouble.hpp"
#include "memory/slice.hpp"

namespace srd {

// Every link takes packets of this size.
inline constexpr std::size_t guaranteed_packet_size = 1200;
// From this size on, it matters where a payload lies in a cache line and how it is copied.
inline constexpr std::size_t long_payload_size = 2 * KiB;
// Some devices land each aligned block of this size, of a write, in ascending order. All do so for a word.
inline constexpr std::size_t ordered_block_size = 128;

// Memory that a peer may reach by RDMA.
struct Window {
    std::uint64_t address = 0;
    std::uint64_t key = 0;  // 0 when there is no window

    explicit operator bool() const { return key != 0; }
};

enum class Direction { read, write };

struct Rdma {
    Direction direction;
    Slice local;  // not empty, no larger than rdma_size, and registered if over unregistered_rdma_size
    Window remote;
    std::uint64_t offset = 0;  // into the window
    PoolId token;              // comes back with the completion
    // The window is a region of the peer's program, which the peer guards by the AH rule.
    bool program_region = false;
    std::optional<std::uint32_t> immediate;  // for a write, if the link has them
};

// What a peer's write says once it has landed.
struct Immediate {
    std::uint32_t data;
    std::size_t length;
    bool source_is_known = true;  // if not, it comes on the link of one peer that may have written
};

// Stands for every packet committed to a link so far. Later tickets are never smaller.
enum class Ticket : std::uint64_t {};

enum class Urgency { relaxed, prompt };

// What has become of a packet when its commit returns.
enum class Handover {
    staged,  // a ticket will tell
    done,    // it reaches the peer even if this process is killed
};

// How a sink gets a long payload for which the source has opened a window.
enum class FetchMethod : std::uint8_t {
    halves,  // it reads the first half while the source writes the second
    read,    // it reads it all
    push,    // the source sends it in packets after all
};

// Known once the link is up. The packet size may change with the path, at any poll, commit or doorbell.
struct Abilities {
    std::size_t packet_size = guaranteed_packet_size;
    bool rdma_read = false;
    bool rdma_write = false;
    bool write_with_immediate = false;  // which may come and go
    bool orders_blocks = false;         // the peer's device does
    // For less than this, packets are cheaper than a window that needs a registration of its own.
    std::uint32_t least_window_size = 0;
    std::size_t rdma_size = 0;
    // With a registrar: the most that RDMA moves to or from host memory which has no registration.
    std::uint32_t unregistered_rdma_size = 0;
    // The peer's regions can be reached by RDMA, where their keys are the device's.
    bool program_regions = false;
    // For a datagram endpoint: the link may lose packets, and does not fail when its peer has gone.
    bool lossy = false;
    // The link fails when the peer's process ends, even if nothing is sent.
    bool sees_death = false;
    // A round trip takes as long as a few hundred KiB take to copy, and no RDMA would save that copy.
    bool slow_round_trips = false;
};

// For whoever watches a job. What a device does not know is 0.
struct LinkHealth {
    const char* device = "";
    Duration round_trip{};
    std::uint64_t packets_sent = 0;
    std::uint64_t resends = 0;
    std::size_t congestion_window = 0;
};

class Link {
public:
    // The layer above keeps its state for the link here.
    void* owner = nullptr;

    const Abilities& abilities() const { return abilities_; }

    // Room for one packet of `least` to `most` bytes, where 0 < least <= packet_size. It is empty if the link
    // is full or not up yet, and then on_advance() follows. A long packet may be lined up with `like`, so
    // that a copy from beyond that address is faster.
    MutableBytes reserve(std::size_t least, std::size_t most, std::uintptr_t like = 0) {
        return make_room(least, most, like);
    }
    // The `like` for a payload behind these headers. The longest are placed as their source is, without which
    // some CPUs copy slowly. Others start a line, and so have no partial one beside the headers.
    static std::uintptr_t line_up(std::size_t headers, const std::byte* payload, std::size_t size) {
        return (size >= 8 * KiB ? reinterpret_cast<std::uintptr_t>(payload) : 0) - headers;
    }
    // Copies a payload to the front of what is left of that room, and moves past it.
    void put_payload(MutableBytes& room, Bytes payload) {
        if (payload.size() < long_payload_size) return put_bytes(room, payload);
        copy_in(room.data(), payload);
        room = room.subspan(payload.size());
    }
    // Stages the first `size` bytes of what was last reserved.
    virtual Handover commit(std::size_t size) = 0;

    // The same for a short packet, and with no call. If the lane has no room, the link may yet have.
    [[gnu::always_inline]] MutableBytes reserve_in_lane(std::size_t size) const {
        return lane_->writer.reserve_known(size);
    }
    [[gnu::always_inline]] Handover commit_in_lane(std::size_t size) {
        Lane& lane = *lane_;
        lane.writer.commit_known(size);
        if (rarely(lane.after_commit())) return heed_signals();
        return Handover::done;
    }
    const Lane& lane() const { return *lane_; }
    // Has the peer map a region in a mapped heap, if it can and has not yet. It may use it until the heap is
    // withdrawn, the link closes, or this is revoked.
    virtual void grant(std::uint64_t /*key*/, const Region& /*region*/) {}
    virtual void revoke_grants() {}

    // Whether gather() is better than a copy for this much host memory, in however many packets.
    virtual bool borrows(const Slice& /*payload*/) const { return false; }
    // In place of commit(): stages the first `headers` bytes of what was last reserved, and then `payload`,
    // which is part of what it borrows and fits the rest. That stays lent until a later ticket is delivered
    // or recalled, or the link has failed.
    virtual void gather(std::size_t /*headers*/, const Slice& /*payload*/) {}
    // Has the link stop reading what was lent before the ticket, by copying it if it can, and says whether it
    // has. The packets still arrive. If not, ask again after a poll.
    virtual bool recall(Ticket /*ticket*/) { return true; }

    // Sends what is staged. Without it, that happens by the end of the next poll.
    virtual void ring_doorbell() = 0;

    // on_advance() follows when the ticket's packets have all been delivered.
    virtual Ticket take_ticket(Urgency urgency) = 0;
    virtual bool delivered(Ticket ticket) = 0;

    // Where slices for RDMA get their registration, outside the worker's lock. Null if they need none.
    virtual Registrar* registrar() const { return nullptr; }
    // Whether this is accelerator memory that it can expose for reading, and read such windows into, by the
    // accelerator's own copies. Those need no ability, and take any size.
    virtual bool shares(const Slice& /*memory*/) const { return false; }
    // Lets the peer read or write `memory`. It gives no window if it cannot, and then sends must do the job.
    // With a registrar, the window is the slice's own registration, and ends with that.
    virtual Window expose(const Slice& /*memory*/, Direction /*direction*/) { return {}; }
    // Whether the window is shut: no read through it succeeds, and no write is under way. If not, ask again.
    virtual bool withdraw(const Window& /*window*/, Direction /*direction*/) { return true; }
    // Chooses how to fetch `size` bytes. It gives nothing while an earlier fetch must end first.
    virtual std::optional<FetchMethod> begin_fetch(std::size_t /*size*/) { return FetchMethod::read; }
    virtual void end_fetch(FetchMethod /*method*/, std::size_t /*size*/) {}
    // Stages RDMA that the abilities allow, which ends in on_rdma_done(). False if the link is full, as for
    // reserve().
    virtual bool start(const Rdma& /*rdma*/) { return false; }

    // The peer is waited for, and silent. Where a death shows only when something is sent, sends something.
    virtual void knock() {}
    // Before giving up on a peer that may yet live: has it take no further packet for delivered. True once
    // every packet that it does take for delivered has been raised. If not, ask again after a poll.
    virtual bool seal() { return true; }
    // Gives the link up and tells the peer. No event follows, and the link must not be used again. Unless
    // the queue pair is closing, RDMA must have ended, windows be shut, and loans be delivered or recalled.
    virtual void close() = 0;

    // During on_accept(): the rest of the peer's name.
    virtual Alternates peers_alternates() const { return {}; }
    // Whether the peer has shown that it receives there. It may claim more, or be behind a NAT.
    virtual bool leads_to(const Place& /*place*/) const { return true; }
    // For a link that is failing: what stands in the way to one of the peer's addresses.
    virtual Trouble trouble_at(const Gid& /*gid*/) const { return Trouble::none; }

    // The most that its path could hold between a packet and the answer, if that is known.
    virtual std::size_t path_capacity() const { return 0; }
    virtual LinkHealth health() const { return {}; }

protected:
    ~Link() = default;

    virtual MutableBytes make_room(std::size_t least, std::size_t most, std::uintptr_t like) = 0;
    virtual void copy_in(std::byte* room, Bytes payload) {
        std::memcpy(room, payload.data(), payload.size());
    }
    virtual Handover heed_signals() { return Handover::done; }

    Lane* lane_ = &no_lane;
    Abilities abilities_;
};

class QueuePair;

// Called only from QueuePair::poll().
class LinkEvents {
public:
    // A peer has opened a link to us. False turns it away. After std::bad_alloc the peer keeps trying, here
    // or on the next queue pair.
    virtual bool on_accept(Link& link, const Address& peer) = 0;
    // The packet is lent for the length of the call, and may lie in memory that the peer can write.
    // False says that there is no memory for it, and nothing was done. It then comes again, within a few
    // milliseconds, and the link does not fail while its peer takes that packet for delivered.
    virtual bool on_packet(Link& link, Bytes packet) = 0;
    // Packets wait in a ring. The owner may take some by RingReader::take_plain(), which spares a call for
    // each, and must not close the link meanwhile. It gives their number, and the rest come one by one.
    virtual unsigned on_ring(Link& /*link*/, RingReader& /*ring*/, std::size_t /*span*/) { return 0; }
    // The link came up, has room again, or has delivered a ticket.
    virtual void on_advance(Link& link) = 0;
    // The peer's process has said that it lives, but lacks the memory to take our packets or to send its own.
    virtual void on_alive(Link& /*link*/) {}
    // A failure here is that request's alone. It also says that the link has room for another.
    virtual void on_rdma_done(Link& link, PoolId token, Status status) = 0;
    // The peer's write with immediate has landed. False is as for a packet.
    virtual bool on_immediate(Link& link, const Immediate& immediate) = 0;
    // No RDMA is under way, nothing is borrowed, and withdraw() and recall() give true at once. The link must
    // not be used after this one.
    virtual void on_failure(Link& link, Status status) = 0;
    // The same for a link that never came up, whose peer a later queue pair may still reach.
    virtual void on_declined(const QueuePair& /*by*/, Link& link) { on_failure(link, Status::unsupported); }

protected:
    ~LinkEvents() = default;
};

// In a protocol's version: it is the variant that connected endpoints speak.
inline constexpr std::uint8_t connected_protocol = 128;

// What a queue pair is opened with. It all outlives the queue pair.
struct QueuePairContext {
    LinkEvents& events;
    const Settings& settings;
    Stats& stats;
    Activity& activity;
    // Opened on a named service: peers need not know the qkey.
    bool open_to_strangers = false;
    // For a datagram endpoint: links may be lossy.
    bool datagrams = false;
    JobKey job_key = settings.job_key;
    // Of the packets that its links will carry. A peer must have the same.
    std::uint8_t protocol_version = 0;
    // A link to an address with no qkey keeps trying a closed port, since a named service may be starting.
    bool awaits_services = true;
    // The traffic class, where a device has such.
    bool low_latency = false;
    std::uint8_t dscp = 0;
};

class QueuePair {
public:
    virtual ~QueuePair() = default;

    virtual const Address& address() const = 0;
    virtual Name name() const { return address(); }

    // Starts a link, or gives null if this device cannot reach the peer.
    virtual Link* connect(const Name& peer) = 0;

    // Moves packets, raises events, and says whether there was anything to do. A quick poll may skip what
    // needs a system call; descriptor() then becomes readable.
    enum class Depth { quick, thorough };
    virtual bool poll(Depth depth) = 0;

    // Asks for descriptor() to become readable when there is work, and gives the time at which to poll
    // regardless. Poll once more before sleeping.
    virtual Time arm() = 0;
    virtual int descriptor() const = 0;
    // Whether quick polls are covering descriptor() for now. Safe without the lock.
    virtual bool polls_descriptor() const = 0;

    // Whether closing now would lose no committed packet, and no goodbye.
    virtual bool drained() const = 0;
    // Closes every link and takes no more, so that peers' operations fail at once with
    // Status::no_destination.
    virtual void say_goodbye() = 0;

    // Of the writes that it receives; see ordered_block_size.
    virtual bool orders_blocks() const { return false; }
};

// An endpoint's queue pairs, in the order in which to try them for a peer. The last is the network's.
class QueuePairs {
public:
    explicit QueuePairs(std::unique_ptr<QueuePair> network) { prefer(std::move(network)); }

    void prefer(std::unique_ptr<QueuePair> pair) { pairs_.insert(pairs_.begin(), std::move(pair)); }
    void keep_only_network() { pairs_.erase(pairs_.begin(), pairs_.end() - 1); }

    const Address& address() const { return pairs_.back()->address(); }
    const QueuePair& network() const { return *pairs_.back(); }
    std::size_t size() const { return pairs_.size(); }
    auto begin() const { return pairs_.begin(); }
    auto end() const { return pairs_.end(); }

    // From the first that can reach the peer, of those that follow `after`; null if none can.
    Link* connect(const Name& peer, const QueuePair* after = nullptr) const {
        for (const auto& pair : pairs_) {
            if (Link* link = after ? nullptr : pair->connect(peer)) return link;
            if (pair.get() == after) after = nullptr;
        }
        return nullptr;
    }

private:
    std::vector<std::unique_ptr<QueuePair>> pairs_;
};

}  // namespace srd
