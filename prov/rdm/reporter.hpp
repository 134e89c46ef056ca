// Tells the program how its requests ended, through the queues and counters bound to the endpoint.
#pragma once

#include <map>

#include "base/stats.hpp"
#include "completion/completion_queue.hpp"
#include "completion/counter.hpp"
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
};

// Request::flags, beyond libfabric's: the completion releases a multi-receive buffer.
inline constexpr std::uint64_t releases_buffer = 1ULL << 60;

class Reporter {
public:
    explicit Reporter(Stats& stats) : stats_(stats) {}

    void bind(const Bindings& bindings) { bound_ = bindings; }
    // For an endpoint that is closing.
    void fall_silent() {
        bound_ = {.addresses = bound_.addresses};
        silent_ = true;
    }

    void transmitted(const Request& request, std::size_t length) {
        if ((request.flags & FI_COMPLETION) && bound_.transmit_queue)
            bound_.transmit_queue->push(describe(request, length));
        if (request.counter && !silent_) request.counter->add_successes(1);
    }

    // `length` is the message's own, which may be more than the buffers took.
    [[gnu::noinline]] void received(const Request& request, std::size_t length, const Peer& from) {
        if (length > request.buffers.size() && !(request.flags & (FI_PEEK | FI_DISCARD))) [[unlikely]]
            return truncated(request, length, from);
        if (request.flags & (FI_COMPLETION | releases_buffer)) push_from(describe(request, length), from);
        if (request.counter && !silent_) request.counter->add_successes(1);
    }

    // The same, when all of the message fits and the receive is neither a probe nor a slice.
    [[gnu::always_inline]] void received_plain(const Request& request, std::size_t length, const Peer& from) {
        CompletionQueue* const queue = bound_.receive_queue;
        if (!queue || !queue->has_room() || bound_.report_source || bound_.unknown_source_is_error ||
            !(request.flags & FI_COMPLETION) || request.counter) [[unlikely]]
            return received(request, length, from);
        const std::uint64_t flags = request.kind | (request.flags & FI_REMOTE_CQ_DATA);
        queue->push({{request.context, flags, length, request.buffers.start(), request.data, request.tag}});
    }

    // A peer's RMA or atomic has ended well here. `request.kind` has FI_REMOTE_READ or FI_REMOTE_WRITE.
    void served(const Request& request, std::size_t length, const Peer& from) {
        if (request.flags & FI_REMOTE_CQ_DATA) push_from(describe(request, length), from);
        if (Counter* counter = request.kind & FI_REMOTE_READ ? bound_.remote_reads : bound_.remote_writes)
            counter->add_successes(1);
    }

    void failed(const Request& request, std::size_t length, Status status, const Peer& peer);
    // For a reason that is not the device's.
    void failed(const Request& request, int error);

    // By status and fi_cq_err_entry.err.
    using ErrorCounts = std::map<std::pair<Status, int>, std::uint64_t>;
    const ErrorCounts& error_counts() const { return error_counts_; }

private:
    static Completion describe(const Request& request, std::size_t length) {
        const bool incoming = request.kind & (FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE);
        const std::uint64_t flags = request.kind | (incoming ? request.flags & FI_REMOTE_CQ_DATA : 0) |
                                    (request.flags & releases_buffer ? FI_MULTI_RECV : 0);
        void* const buffer = request.kind & FI_RECV ? request.buffers.start() : nullptr;
        return {{request.context, flags, length, buffer, incoming ? request.data : 0, request.tag}};
    }

    fi_addr_t source_id(const Peer& from) const {
        return bound_.report_source && from.inserted() ? bound_.addresses->find(from.index)->source_id
                                                       : FI_ADDR_NOTAVAIL;
    }

    void push_from(Completion completion, const Peer& from) {
        if (!bound_.receive_queue) return;
        if (bound_.unknown_source_is_error && !from.inserted()) [[unlikely]]
            return unknown_source(completion.entry, from);
        completion.source = source_id(from);
        bound_.receive_queue->push(completion);
    }

    void unknown_source(fi_cq_tagged_entry entry, const Peer& from);
    void truncated(const Request& request, std::size_t length, const Peer& from);
    void push_failure(const Request& request, const Completion& completion, const Failure& failure);

    Bindings bound_;
    bool silent_ = false;
    Stats& stats_;
    ErrorCounts error_counts_;
};

}  // namespace srd::rdm
