// What keeps unsolicited writes from overflowing their target's completion queue.
//
// Such a write with data takes no receive, so the device would let in any number, and silently lose
// completions. A link therefore starts only as many as its peer has set entries aside for. When half of those
// have ended it says so in a notice. That arrives behind their completions, so whoever reads it has them out
// of the queue, and raises the limit. Both sides count from the link's start, modulo 2^32.
#pragma once

#include <algorithm>
#include <cstdint>

namespace srd::efa {

// The entries of a completion queue that are for unsolicited writes.
struct WriteRoom {
    std::uint32_t size;
    std::uint32_t free = size;
};

// Ours to the peer.
class WriteGrant {
public:
    // A window doubles while it is used, but only the least come from the second half of the room, so that
    // links which have fallen idle leave some for thousands more.
    static constexpr std::uint32_t least_window = 4, first_window = 64, widest_window = 1024;

    explicit WriteGrant(WriteRoom& room) : room_(room) {}
    WriteGrant(const WriteGrant&) = delete;
    ~WriteGrant() { room_.free += window(); }

    std::uint32_t limit() const { return limit_; }
    // False if the peer can have none at all. A request that is repeated, or untrue, changes nothing.
    bool renew(std::uint32_t ended) {
        const std::uint32_t last = window(), freed = ended - ended_;
        if (freed > last || (freed == 0 && last > 0)) return true;
        ended_ = ended;
        room_.free += freed;
        const std::uint32_t spare = room_.free - std::min(room_.free, room_.size / 2);
        const std::uint32_t wanted = std::min(std::clamp(2 * last, first_window, widest_window), spare / 8);
        const std::uint32_t more = std::min(std::max(wanted, window() + least_window) - window(), room_.free);
        room_.free -= more;
        limit_ += more;
        return more > 0;
    }

private:
    std::uint32_t window() const { return limit_ - ended_; }

    WriteRoom& room_;
    std::uint32_t ended_ = 0;
    std::uint32_t limit_ = 0;
};

// The peer's to us.
class WriteAllowance {
public:
    bool left() const { return started_ != limit_; }
    void spend() { ++started_; }
    void on_ended() { ++ended_; }

    // Begins to ask for more if it is time, and says whether it has.
    bool ask_if_due() {
        if (asking_ || 2 * (ended_ - reported_) < limit_ - reported_) return false;
        reported_ = ended_;
        return asking_ = true;
    }
    bool asking() const { return asking_; }
    std::uint32_t reported() const { return reported_; }
    void hear(std::uint32_t limit, bool denied) {
        const bool raised = static_cast<std::int32_t>(limit - limit_) > 0;
        if (raised) limit_ = limit;
        if (raised || denied) asking_ = false;
    }

private:
    std::uint32_t started_ = 0;
    std::uint32_t ended_ = 0;
    std::uint32_t reported_ = 0;
    std::uint32_t limit_ = 0;
    bool asking_ = false;
};

}  // namespace srd::efa
