// The RMA and atomics that one peer asks of us. The AH rule, and key, range and right, are checked before any
// byte moves.
#pragma once

#include "rdm/transfer.hpp"

namespace srd::rdm {

// One endpoint's way into the domain's regions. It remembers the last, which the table cannot do for several
// workers.
class RegionLookup {
public:
    explicit RegionLookup(const RegionTable& table, const JobKey& job_key = {})
        : table_(table), job_key_(job_key) {}

    const RegionTable& table() const { return table_; }
    // Null unless it is the last that was found, and needs no further check.
    const Region* recall(std::uint64_t key) const {
        return key == key_ && removals_ == table_.removals() ? last_ : nullptr;
    }
    // Null if there is no such region, or if touching its memory so would fault.
    const Region* find(const RemoteRange& range, std::uint64_t rights) {
        const Region* const last = recall(range.key);
        return last ? last : find_anew(range, rights);
    }

private:
    const Region* find_anew(const RemoteRange& range, std::uint64_t rights);

    const RegionTable& table_;
    const Region* last_ = nullptr;
    std::uint64_t key_ = 0;
    std::uint64_t removals_ = 0;
    JobKey job_key_;
};

class Target {
public:
    Target(RegionLookup& regions, Transfers& transfers) : regions_(regions), transfers_(transfers) {}

    // For the usual kind, which is one packet with one range and no data, and succeeds. Otherwise these have
    // changed nothing.
    bool try_write(wire::Header header, Bytes body);
    bool try_atomic(wire::Header header, Bytes body);
    void on_write(const wire::Header& header, Bytes body);
    void on_read(const wire::Header& header, Bytes body);
    void on_atomic(const wire::Header& header, Bytes body);

    // One answer serves all the successes that a poll found in a row, so it waits for the session's turn.
    void send_owed_answer() {
        if (!owes_answer_ || !channel().can_reply()) return;
        owes_answer_ = false;
        channel().reply(wire::Answer{last_success_});
    }

private:
    // A request, decoded and judged. One that is refused has no buffers.
    struct Authorized {
        wire::Access access;
        Status status;
        Buffers buffers;

        Report report() const;
    };
    // The client of a transfer.
    struct Served {
        Target& target;
        wire::Ranges written;
        std::optional<std::uint32_t> to_answer;
        void finish(const Report& report, Status status) const;
    };

    Channel& channel() const { return transfers_.channel(); }
    inline MutableBytes find_usual(Bytes& body, std::uint64_t rights) const;
    Authorized authorize(const wire::Header& header, Bytes& body);
    bool is_refused_as_stranger() const;
    void begin_long_write(const Authorized& write, Bytes payload);
    template <class Kind>
    Kind& open(const Authorized& request, std::optional<std::uint32_t> to_answer = {});
    void report(const Report& report, const wire::Ranges& ranges, bool changed);
    void tell_observers(const wire::Ranges& written);
    inline void answer(std::uint32_t request, Status status, Bytes fetched = {});

    RegionLookup& regions_;
    Transfers& transfers_;
    std::uint32_t last_success_ = 0;
    bool owes_answer_ = false;
};

}  // namespace srd::rdm
