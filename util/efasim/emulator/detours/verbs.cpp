#include "verbs.hpp"

#include <infiniband/verbs.h>

#include "detour.hpp"
#include "emulator/nic.hpp"

namespace efasim {
namespace {

EmulatedNic::Call call_on(const ibv_qp& queue_pair) {
    return {queue_pair.context->cmd_fd, queue_pair.qp_num};
}
EmulatedNic::Call call_on(const ibv_qp_ex& queue_pair) { return call_on(queue_pair.qp_base); }

struct VerbsPost {
    static int call(auto original, auto* queue_pair, auto... rest) {
        const int result = original(queue_pair, rest...);
        EmulatedNic::instance().after_post(call_on(*queue_pair));
        return result;
    }
};

struct VerbsPoll {
    static int call(auto original, auto* queue, auto... rest) {
        EmulatedNic::instance().before_poll({queue->context->cmd_fd, queue->handle});
        return original(queue, rest...);
    }
};

struct VerbsNextPoll {
    static int call(auto original, ibv_cq_ex* queue) {
        const int result = original(queue);
        if (result != 0) EmulatedNic::instance().after_draining({queue->context->cmd_fd, queue->handle});
        return result;
    }
};

struct VerbsArm {
    static int call(auto original, ibv_cq* queue, int solicited_only) {
        const int result = original(queue, solicited_only);
        if (result == 0) EmulatedNic::instance().after_arming({queue->context->cmd_fd, queue->handle});
        return result;
    }
};

}  // namespace

// libefa makes every object in its extended form, and leaves the entries null where nobody asked for them.
void detour_verbs(std::uint64_t queue_pair, std::uint32_t handle) {
    ibv_qp plain{};
    // The program may have made its commands without libibverbs.
    if (!dma(std::as_writable_bytes(std::span(&plain, 1)), memory_at(queue_pair, sizeof plain)) ||
        plain.handle != handle)
        return;
    ibv_context_ops& calls = plain.context->ops;
    detour<VerbsPost>(calls.post_send, calls.post_recv,
                      reinterpret_cast<ibv_qp_ex*>(queue_pair)->wr_complete);
    auto *const sends = reinterpret_cast<ibv_cq_ex*>(plain.send_cq), *const receives =
                                                                         reinterpret_cast<ibv_cq_ex*>(
                                                                             plain.recv_cq);
    detour<VerbsPoll>(calls.poll_cq, sends->start_poll, receives->start_poll);
    detour<VerbsNextPoll>(sends->next_poll, receives->next_poll);
    detour<VerbsArm>(calls.req_notify_cq);
}

}  // namespace efasim
