// Taking buffers back before their operations have ended: fi_cancel, and closing a region.
#include "rdm/endpoint.hpp"

namespace srd::rdm {
namespace {

bool unstarted(const Operation& operation) {
    return operation.stage == Stage::waiting || operation.stage == Stage::paused;
}

}  // namespace

bool Endpoint::cancel(const void* context) {
    for (Matcher* matcher : {&tagged_, &untagged_}) {
        if (Receive* receive = matcher->find_receive(context)) {
            withdraw(*receive);
            return true;
        }
    }
    const auto has_context = [&](const Operation& operation) {
        return operation.request.context == context && unstarted(operation);
    };
    for (Channel& channel : channels_) {
        if (Operation* operation = channel.operations.find(has_context)) {
            withdraw(*operation);
            return true;
        }
    }
    return false;
}

void Endpoint::withdraw(Receive& receive) {
    matcher_for(receive.request.kind & FI_TAGGED).remove(receive);
    receive.state = Receive::State::cancelled;
    if (receive.slices > 0) return;
    report_cancelled(receive.request);
    receives_.destroy(receive);
}

// For a request of which nothing has been sent.
void Endpoint::withdraw(Operation& operation) {
    mark_busy(*operation.channel);  // it may have held up others
    attention_.rouse();
    report_cancelled(operation.request);
    release(operation);
}

bool Endpoint::revoke(const MemoryOwner& region) {
    receives_.for_each([&](Receive& receive) {
        if (receive.state == Receive::State::posted && receive.request.buffers.belongs_to(region))
            withdraw(receive);
    });
    operations_.for_each([&](Operation& operation) {
        if (operation.request.buffers.belongs_to(region)) take_buffers_from(operation);
    });
    for (Channel& channel : channels_) fail_unanswered(channel, Status::local_access, &region);
    return ending_ == 0;
}

void Endpoint::take_buffers_from(Operation& operation) {
    attention_.rouse();
    Buffers& buffers = operation.request.buffers;
    if (unstarted(operation)) return withdraw(operation);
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
