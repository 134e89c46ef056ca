#include "rdm/reporter.hpp"

namespace srd::rdm {

void Reporter::failed(const Request& request, std::size_t length, Status status, const Peer& peer) {
    Completion completion = describe(request, length);
    if (request.kind & FI_RECV) completion.source = source_id(peer);
    push_failure(request, completion,
                 {.error = srd::describe(status).error, .status = status, .peer = peer.address});
}

void Reporter::failed(const Request& request, int error) {
    Completion completion = describe(request, 0);
    completion.entry.flags |= request.flags & FI_MULTI_RECV;  // this is the end of the whole buffer
    push_failure(request, completion, {.error = error});
}

void Reporter::unknown_source(fi_cq_tagged_entry entry, const Peer& from) {
    bound_.receive_queue->push({entry}, {.error = FI_EADDRNOTAVAIL, .peer = from.address});
}

void Reporter::truncated(const Request& request, std::size_t length, const Peer& from) {
    Completion completion = describe(request, request.buffers.size());
    completion.source = source_id(from);
    push_failure(request, completion,
                 {.error = FI_ETRUNC, .overflow = length - request.buffers.size(), .peer = from.address});
}

void Reporter::push_failure(const Request& request, const Completion& completion, const Failure& failure) {
    if (silent_) return;
    if (CompletionQueue* queue = request.kind & FI_RECV ? bound_.receive_queue : bound_.transmit_queue)
        queue->push(completion, failure);
    if (request.counter) request.counter->add_errors(1);
    if (failure.error == FI_ENOMSG || failure.error == FI_ECANCELED) return;
    ++stats_.errors;
    try {
        ++error_counts_[{failure.status, failure.error}];
    } catch (const std::bad_alloc&) {  // the operation has been reported, and must still be released
    }
}

}  // namespace srd::rdm
