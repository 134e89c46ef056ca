// Tells the program how its requests ended, through the queues and counters bound to the endpoint.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "base/stats.hpp"
#include "completion/completion_queue.hpp"
#include "rdm/peers.hpp"
#include "rdm/request.hpp"

namespace srd::rdm {

// Any pointer but `addresses` may be null.
struct Bindings {
    AddressTable* addresses = nullptr;
    CompletionQueue* transmit_queue = nullptr;
    CompletionQueue* receive_queue = nullptr;
    Counter* remote_reads = nullptr;
    Counter* remote_writes = nullptr;
    bool report_source = false;            // FI_SOURCE
    bool unknown_source_is_error = false;  // FI_SOURCE_ERR
    // A receive context is yet to bring its queue, and perhaps counters.
    bool queue_to_come = false;
    bool counters_to_come = false;
};

// Report::flags, beyond libfabric's: the completion releases a multi-receive buffer.
inline constexpr std::uint64_t releases_buffer = 1ULL << 60;

class Reporter {
public:
    Reporter(Stats& stats, const PeerTable& peers) : stats_(stats), peers_(peers) {}

    // `count_open` gives no less than the operations that have been admitted and have not ended. A queue that
    // was bound before keeps its room.
    void bind(const Bindings& bindings, std::function<std::size_t()> count_open);
    // For an endpoint that is closing.
    void fall_silent();

    // Before anything is accepted that will make an entry. Throws std::bad_alloc if the queues cannot have
    // room for it. They set that aside for many at a time.
    [[gnu::always_inline]] void admit() {
        if (!admit_quickly()) [[unlikely]]
            admit_more();
    }
    // If not, admit() must follow.
    [[nodiscard, gnu::always_inline]] bool admit_quickly() { return --admissions_ >= 0; }
    [[nodiscard]] bool try_admit();
    // For a receive that takes a held message, and so frees memory. It may use the last of the room.
    void admit_relief();
    // The one that peers can add to, if there is one.
    const CompletionQueue* receive_queue() const { return bound_.receive_queue; }
    // Whether a peer's access must wait, since it could not be reported yet.
    bool is_too_early(bool has_data) const {
        return bound_.counters_to_come || (has_data && bound_.queue_to_come);
    }
    bool counts_served() const { return bound_.remote_reads || bound_.remote_writes; }
    // As in CompletionQueue.
    std::size_t trim();
    bool is_swollen() const;

    [[gnu::always_inline]] void transmitted(const Report& report) {
        if ((report.flags & FI_COMPLETION) && bound_.transmit_queue)
            bound_.transmit_queue->push(
                {{report.context, report.kind, report.length, nullptr, 0, report.tag}});
        count(report);
    }
    // For receives. It has no room if there is none, or if their entries must name the source.
    CompletionQueue& simple_queue() const { return *simple_queue_; }
    // For any receive. The report has the message's length, which may be over the `capacity` of the buffers.
    void received(const Report& report, std::size_t capacity, const Peer& from);

    // A peer's RMA or atomic has ended well here. `report.kind` has FI_REMOTE_READ or FI_REMOTE_WRITE.
    [[gnu::always_inline]] void served(const Report& report, const Peer& from) {
        if (report.flags & FI_REMOTE_CQ_DATA) push_from(Report(report), from);
        if (Counter* counter = report.kind & FI_REMOTE_READ ? bound_.remote_reads : bound_.remote_writes)
            counter->add_successes(1);
    }

    // For the failures with that peer that follow: what stood in the way to each of its addresses.
    void explain(const Peer& peer, auto trouble_at) {
        explained_ = peer.address;
        troubles_ = {};
        for (Trouble* trouble = troubles_.data(); const Gid& gid : peers_.name_of(peer).addresses())
            *trouble++ = trouble_at(gid);
    }
    void forget_explanation() { troubles_ = {}; }
    // MPI libraries print only a status, so the first failure that has such an explanation goes to standard
    // error.
    void tell_of_failure(const Peer& peer, Status status) noexcept;

    void failed(const Report& report, Status status, const Peer& peer);
    // For a receive that no message has matched, and whose peer has ended.
    void unmatched(Report report, Status status, const Peer& peer);
    // For a reason that is not the device's.
    void failed(Report report, int error);

    // By status and fi_cq_err_entry.err.
    using ErrorCounts = std::map<std::pair<Status, int>, std::uint64_t>;
    const ErrorCounts& error_counts() const { return error_counts_; }

private:
    [[gnu::noinline]] void admit_more();
    void set_aside(std::size_t admissions, std::size_t slack);
    void count(const Report& report) const {
        if (report.counter && !silent_) report.counter->add_successes(1);
    }
    Completion completion_for(const Report& report, const Peer* from) const;
    void push_from(const Report& report, const Peer& from);
    void push_failure(const Report& report, const Completion& completion, const Failure& failure);

    struct Room {
        CompletionQueue* queue = nullptr;
        std::size_t entries = 0;
    };

    std::ptrdiff_t admissions_ = 0;  // that the room still allows
    CompletionQueue* simple_queue_ = &CompletionQueue::with_no_room();
    Bindings bound_;
    bool silent_ = false;
    Stats& stats_;
    const PeerTable& peers_;
    Address explained_;
    Troubles troubles_{};
    bool has_told_ = false;
    ErrorCounts error_counts_;
    std::vector<Room> rooms_;
    std::function<std::size_t()> count_open_;
};

}  // namespace srd::rdm
