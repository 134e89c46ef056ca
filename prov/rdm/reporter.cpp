#include "rdm/reporter.hpp"

namespace srd::rdm {

void Reporter::received(const Report& report, std::size_t capacity, const Peer& from) {
    if (report.length > capacity && !(report.flags & (FI_PEEK | FI_DISCARD))) {
        Completion completion = completion_for(report, &from);
        completion.entry.len = capacity;
        return push_failure(report, completion,
                            {.error = FI_ETRUNC, .overflow = report.length - capacity, .peer = from.address});
    }
    if (report.flags & (FI_COMPLETION | releases_buffer)) push_from(report, from);
    count(report);
}

void Reporter::failed(const Report& report, Status status, const Peer& peer) {
    push_failure(report, completion_for(report, report.kind & FI_RECV ? &peer : nullptr),
                 {.error = srd::describe(status).error, .status = status, .peer = peer.address});
}

void Reporter::failed(Report report, int error) {
    report.length = 0;
    if (report.flags & FI_MULTI_RECV) report.flags |= releases_buffer;  // this is the end of the whole buffer
    push_failure(report, completion_for(report, nullptr), {.error = error});
}

// `from` is for what came in.
Completion Reporter::completion_for(const Report& report, const Peer* from) const {
    const std::uint64_t flags = report.kind | (from ? report.flags & FI_REMOTE_CQ_DATA : 0) |
                                (report.flags & releases_buffer ? FI_MULTI_RECV : 0);
    const bool named = from && bound_.report_source && from->inserted();
    return {{report.context, flags, report.length, report.buffer, report.data, report.tag},
            named ? bound_.addresses->find(from->index)->source_id : FI_ADDR_NOTAVAIL};
}

void Reporter::push_from(const Report& report, const Peer& from) {
    if (!bound_.receive_queue) return;
    if (bound_.unknown_source_is_error && !from.inserted())
        return bound_.receive_queue->push(completion_for(report, &from),
                                          {.error = FI_EADDRNOTAVAIL, .peer = from.address});
    bound_.receive_queue->push(completion_for(report, &from));
}

void Reporter::push_failure(const Report& report, const Completion& completion, const Failure& failure) {
    if (silent_) return;
    if (CompletionQueue* queue = report.kind & FI_RECV ? bound_.receive_queue : bound_.transmit_queue)
        queue->push(completion, failure);
    if (report.counter) report.counter->add_errors(1);
    if (failure.error == FI_ENOMSG || failure.error == FI_ECANCELED) return;
    ++stats_.errors;
    try {
        ++error_counts_[{failure.status, failure.error}];
    } catch (const std::bad_alloc&) {  // the operation has been reported, and must still be released
    }
}

}  // namespace srd::rdm
