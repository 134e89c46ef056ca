#include "api/deferred_work.hpp"

#include "api/atomic_calls.hpp"
#include "api/message_calls.hpp"
#include "api/rma_calls.hpp"

namespace srd::api {
namespace {

void queue_counter_update(Domain& domain, const fi_deferred_work& work) {
    if (work.completion_cntr) refuse(FI_EINVAL, "a counter operation cannot have a completion counter");
    const fi_op_cntr& update = required(work.op.cntr, "op");
    CounterHandle& trigger = CounterHandle::within(domain, work.triggering_cntr);
    CounterHandle& target = CounterHandle::within(domain, update.cntr);
    progress::CounterChange change = &rdm::Counter::set_successes;
    if (work.op_type == FI_OP_CNTR_ADD) change = &rdm::Counter::add_successes;
    domain.workers().triggers().arm_change(trigger.reaching(work.threshold), &work,
                                           target.poll_set().worker(), target.core(), change, update.value);
}

}  // namespace

void queue_work(Domain& domain, const fi_deferred_work& work) {
    // Checks `operation` and its endpoint, and passes `post` the call and the operation.
    const auto queue = [&](const auto* operation, auto post) {
        fid_ep* const endpoint = required(operation, "op").ep;
        EndpointHandle::within(domain, endpoint ? &endpoint->fid : nullptr, "an endpoint");
        post(Call::deferred(endpoint, operation->flags, work), *operation);
    };
    const auto message = [](std::uint64_t direction) {
        return [direction](const Call& call, const auto& operation) {
            post_message(call, direction, operation.msg);
        };
    };
    const auto rma = [](std::uint64_t direction) {
        return [direction](const Call& call, const fi_op_rma& operation) {
            post_rma(call, direction, operation.msg);
        };
    };
    const auto elements = [](const auto& array) {
        return Elements{array.msg_iov, array.desc, array.iov_count};
    };

    switch (work.op_type) {
    case FI_OP_RECV: return queue(work.op.msg, message(FI_RECV));
    case FI_OP_SEND: return queue(work.op.msg, message(FI_SEND));
    case FI_OP_TRECV: return queue(work.op.tagged, message(FI_RECV));
    case FI_OP_TSEND: return queue(work.op.tagged, message(FI_SEND));
    case FI_OP_READ: return queue(work.op.rma, rma(FI_READ));
    case FI_OP_WRITE: return queue(work.op.rma, rma(FI_WRITE));
    case FI_OP_ATOMIC:
        return queue(work.op.atomic, [](const Call& call, const fi_op_atomic& operation) {
            post_atomic(call, rdm::AtomicForm::base, operation.msg);
        });
    case FI_OP_FETCH_ATOMIC:
        return queue(work.op.fetch_atomic, [&](const Call& call, const fi_op_fetch_atomic& operation) {
            post_atomic(call, rdm::AtomicForm::fetch, operation.msg, elements(operation.fetch));
        });
    case FI_OP_COMPARE_ATOMIC:
        return queue(work.op.compare_atomic, [&](const Call& call, const fi_op_compare_atomic& operation) {
            post_atomic(call, rdm::AtomicForm::compare, operation.msg, elements(operation.fetch),
                        elements(operation.compare));
        });
    case FI_OP_CNTR_SET:
    case FI_OP_CNTR_ADD: return queue_counter_update(domain, work);
    }
    refuse(FI_ENOSYS, "there is no deferred operation of type ", work.op_type);
}

void cancel_work(Domain& domain, const fi_deferred_work& work) {
    if (!domain.workers().triggers().drop_work(&work))
        refuse(FI_ENOENT, "the work has started, or was never queued");
}

void flush_work(Domain& domain, void* which) {
    // The manual page does not say which of the two a program passes. Both are at least as large as a fid.
    const CounterHandle* counter = CounterHandle::try_from(static_cast<fid*>(which));
    if (which && !counter)
        counter = &CounterHandle::within(domain, static_cast<fi_deferred_work*>(which)->triggering_cntr);
    domain.workers().triggers().drop_all_work(counter ? counter->core().get() : nullptr);
}

}  // namespace srd::api
