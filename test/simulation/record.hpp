// What the model remembers of processes, and of the operations that they post.
#pragma once

#include <map>

#include "simulation/host.hpp"

namespace srd::test {

// One life of an endpoint. Its memory outlasts it, so that the model can still look there.
struct Process {
    // The last time that a peer was out of the address vector, as the ids of the operations posted meanwhile.
    struct Absence {
        static constexpr std::size_t lasting = SIZE_MAX;
        std::size_t first = 0, end = 0;
    };

    std::size_t number;
    Address address;
    std::unique_ptr<SimulatedHost> host;  // null once it has ended
    bool closing = false;                 // or closed
    bool killed = false;
    Time died_at = never;
    Time hindered_until{};  // by a stop, a want of memory, or not reading its queue
    std::map<const Process*, Absence> absences;
    std::uint64_t counter = 0;  // the target of every fetch-add

    bool open() const { return host && !closing; }
    bool can_call() const { return open() && !host->stopped(); }
    Absence absence_of(const Process& peer) const {
        const auto found = absences.find(&peer);
        return found == absences.end() ? Absence{} : found->second;
    }
    bool knows(const Process& peer) const { return absence_of(peer).end != Absence::lasting; }
};

struct Operation {
    enum class Kind { send, receive, write, read, fetch_add };

    Kind kind;
    Process* owner;
    Process* peer;  // null for a receive from anyone
    std::size_t size = 0;
    std::uint64_t flags = FI_COMPLETION;
    bool tagged = false;
    std::uint64_t tag = 0;
    std::uint64_t ignore = 0;

    bool is_source() const { return kind == Kind::send || kind == Kind::write; }
    bool is_access() const { return kind != Kind::send && kind != Kind::receive; }
    bool accepts(const Operation& send) const {
        return kind == Kind::receive && send.kind == Kind::send && send.peer == owner &&
               (!peer || peer == send.owner) && tagged == send.tagged && ((tag ^ send.tag) & ~ignore) == 0;
    }
};

// A region of its own for each buffer. One that has been handed back is wiped, so that a late read gives
// wrong bytes and a late write shows.
struct Memory {
    enum class State { registered, closing, closed };

    std::vector<std::byte> bytes;
    MemoryOwner region;
    State state = State::registered;

    bool revoked() const { return state != State::registered; }
    void wipe() { std::fill(bytes.begin(), bytes.end(), std::byte{0}); }
};

struct Record : Operation {
    // Of an `abandoned` one, nobody was told more than that its buffer is free.
    enum class Outcome { pending, succeeded, failed, cancelled, refused, abandoned };

    std::size_t id;
    Time posted_at;
    std::uint64_t earlier_wants = 0;  // the allocations of its process that had failed by then
    Outcome outcome = Outcome::pending;
    std::size_t place_in_queue = 0;  // among all completions
    Time ended_after{}, ended_by = never;
    Memory local, remote;
    Record* match = nullptr;  // of a send and a receive, each other
    std::uint64_t fetched = 0;
    bool noticed = false;  // a write has made its completion at the target
    bool cancelling = false;
    bool renewed = false;

    std::string describe() const {
        constexpr std::array names{"send", "receive", "write", "read", "fetch-add"};
        return concat(names.at(static_cast<std::size_t>(kind)), ' ', id, " (", size, " bytes, process ",
                      owner->number, " with ", peer ? std::to_string(peer->number) : "any", ')');
    }
    void require(bool condition, const char* otherwise) const {
        if (!condition) throw Objection(concat(describe(), ' ', otherwise));
    }
};

inline bool same(Bytes left, Bytes right) {
    return left.size() == right.size() &&
           (left.empty() || !std::memcmp(left.data(), right.data(), left.size()));
}

inline bool blank(Bytes bytes) {
    return bytes.empty() ||
           (bytes[0] == std::byte{0} && same(bytes.first(bytes.size() - 1), bytes.subspan(1)));
}

}  // namespace srd::test
