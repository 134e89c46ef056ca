// Taking buffers back before their operations have ended: fi_cancel, and closing a region.
#include "rdm/endpoint.hpp"

namespace srd::rdm {
namespace {

bool unstarted(const Operation& operation) {
    return operation.stage == Stage::waiting || operation.stage == Stage::paused;
}

}  // namespace

bool Endpoint::cancel(const void* context) {
    Operation* found = tagged_.find_receive(context);
    if (!found) found = untagged_.find_receive(context);
    for (Channel& channel : channels_) {
        if (found) break;
        found = channel.operations.find([&](const Operation& operation) {
            return operation.request.context == context && unstarted(operation);
        });
    }
    if (found) withdraw(*found);
    return found;
}

// For a receive that is still posted, or a request of which nothing has been sent.
void Endpoint::withdraw(Operation& operation) {
    if (Channel* channel = operation.channel) {
        mark_busy(*channel);  // it may have held up others
        attention_.rouse();
    } else {
        matcher_for(operation.request.kind & FI_TAGGED).remove(operation);
        if (operation.request.flags & FI_MULTI_RECV) operation.request.flags |= releases_buffer;
        // A multi-receive buffer is handed back only when its slices are full.
        operation.stage = Stage::retired;
        operation.status = Status::flushed;
        if (operation.children > 0) return;
    }
    report_cancelled(operation.request);
    release(operation);
}

void Endpoint::revoke(const MemoryOwner& region) {
    operations_.for_each([&](Operation& operation) {
        if (operation.request.buffers.belongs_to(region)) take_buffers_from(operation);
    });
    while (ending_ > 0) poll(QueuePair::Depth::thorough);
}

void Endpoint::take_buffers_from(Operation& operation) {
    attention_.rouse();
    Buffers& buffers = operation.request.buffers;
    if (operation.stage == Stage::posted || unstarted(operation)) return withdraw(operation);
    if (operation.stage == Stage::retired) return;
    if (operation.stage == Stage::assembling) {  // its remaining segments must still be swallowed
        operation.status = Status::local_access;
        buffers = {};
        return;
    }
    const bool eager = operation.is_source() && is_initiator(operation.role) && operation.end > 0 &&
                       operation.partner == PoolId::none;
    if (!eager) return finish(operation, Status::local_access);
    // Its peer expects the rest, which is little enough to keep.
    if (operation.stage == Stage::segmenting && !keep_payload(operation))
        give_up(*operation.channel, Status::local_access);
    if (operation.stage != Stage::segmenting) buffers = {};
}

}  // namespace srd::rdm
