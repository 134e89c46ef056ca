#include "device/efa/loopback_copier.hpp"

#include <sched.h>

#include "base/log.hpp"
#include "base/random.hpp"
#include "device/efa/work_queues.hpp"

namespace srd::efa {
namespace {

constexpr std::size_t scratch_size = 64 * KiB;
constexpr Rights both_ways{.local_write = true, .remote_read = true};
// A read takes some 10 µs. A longer wait suggests that something else needs our core.
constexpr Duration spin_before_yield = 50us;
// A device that has failed completes nothing, and only a command shows it.
constexpr Duration wait_before_check = 500ms;

}  // namespace

LoopbackCopier::LoopbackCopier(ibv_context& context, ProtectionDomain& domain, const DeviceInfo& info)
    : domain_(domain),
      longest_read_(info.rdma_size),
      qkey_(unguessable<std::uint32_t>() % INT32_MAX + 1),
      scratch_(scratch_size),
      pinned_{domain.register_memory(scratch_.bytes(), both_ways)},
      self_(domain.address_handle(info.address.gid)) {
    ibv_cq_init_attr_ex depth{.cqe = 2, .wc_flags = IBV_WC_STANDARD_FLAGS};
    completions_.reset(ibv_create_cq_ex(&context, &depth));
    if (!completions_) refuse_creation(errno, "a completion queue", "its limit is max_cq in ibv_devinfo -v");

    ibv_qp_init_attr_ex attributes{
        .send_cq = ibv_cq_ex_to_cq(completions_.get()),
        .recv_cq = ibv_cq_ex_to_cq(completions_.get()),
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_DRIVER,
        .sq_sig_all = 1,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = domain.get(),
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_READ,
    };
    efadv_qp_init_attr reliable{.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
    queue_pair_.reset(Verbs::get().efa_create_qp(&context, &attributes, &reliable, sizeof reliable));
    if (const int error = errno; !queue_pair_)
        refuse_creation(error, "a queue pair", concat("max_qp is ", info.max_queue_pairs, " for the host"));
    start_queue_pair(*queue_pair_, qkey_, false);
}

bool LoopbackCopier::read(const Slice& from, MutableBytes into) {
    const Registration& source = *from.owner->registration;
    const std::lock_guard lock(mutex_);
    if (const Registration* own = find_pinned(into))
        return copy({into.data(), *own}, {from.start, source}, from.size);
    for (std::size_t done = 0; done < from.size; done += scratch_size) {
        const std::size_t size = std::min(from.size - done, scratch_size);
        if (!copy({scratch_.as<std::byte>(), *pinned_.front()}, {from.start + done, source}, size))
            return false;
        copy_bytes(into.data() + done, scratch_.as<std::byte>(), size);
    }
    return true;
}

bool LoopbackCopier::write(const Slice& to, Bytes from) {
    const Registration& sink = *to.owner->registration;
    const std::lock_guard lock(mutex_);
    if (const Registration* own = find_pinned(from))
        return copy({to.start, sink}, {from.data(), *own}, to.size);
    for (std::size_t done = 0; done < to.size; done += scratch_size) {
        const std::size_t size = std::min(to.size - done, scratch_size);
        copy_bytes(scratch_.as<std::byte>(), from.data() + done, size);
        if (!copy({to.start + done, sink}, {scratch_.as<std::byte>(), *pinned_.front()}, size)) return false;
    }
    return true;
}

void LoopbackCopier::pin(MutableBytes host) try {
    SharedRegistration registration = domain_.register_memory(host, both_ways);
    const std::lock_guard lock(mutex_);
    pinned_.push_back(std::move(registration));
} catch (const Error& error) {
    log::info("a bounce buffer will cost another copy, since ", error.what());
}

const Registration* LoopbackCopier::find_pinned(Bytes host) const {
    const auto found = std::ranges::find_if(pinned_, [&](const auto& other) { return other->covers(host); });
    return found == pinned_.end() ? nullptr : found->get();
}

bool LoopbackCopier::copy(Pinned to, Pinned from, std::size_t size) {
    for (std::size_t done = 0; done < size; done += longest_read_) {
        if (!queue_pair_) return false;
        ibv_qp_ex* const work = Verbs::get().qp_to_qp_ex(queue_pair_.get());
        ibv_wr_start(work);
        work->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_read(work, from.registration.remote_key,
                         from.registration.device_address(from.start + done));
        ibv_wr_set_sge(work, to.registration.local_key, to.registration.device_address(to.start + done),
                       static_cast<std::uint32_t>(std::min(size - done, longest_read_)));
        ibv_wr_set_ud_addr(work, self_->get(), queue_pair_->qp_num, qkey_);
        if (const int error = ibv_wr_complete(work)) return give_up(error);
        if (!await_completion()) return false;
    }
    return true;
}

// It has no deadline of its own: the device ends every read, or else has failed.
bool LoopbackCopier::await_completion() {
    ibv_cq_ex* const queue = completions_.get();
    ibv_poll_cq_attr attributes{};
    for (Time since = Clock::now(); const int result = ibv_start_poll(queue, &attributes);) {
        if (result != ENOENT) return give_up(result);
        const Duration waited = Clock::now() - since;
        if (waited > spin_before_yield) ::sched_yield();
        if (waited < wait_before_check) continue;
        if (Verbs::get().has_stopped(*queue_pair_)) return give_up(EIO);
        since = Clock::now();
    }
    const bool copied = queue->status == IBV_WC_SUCCESS;
    const std::uint32_t status = copied ? 0 : ibv_wc_read_vendor_err(queue);
    ibv_end_poll(queue);
    if (!copied) log::warn("the EFA device's copy of accelerator memory failed with status ", status);
    return copied;
}

// Without its queue pair, the read cannot touch the memory later.
bool LoopbackCopier::give_up(int error) {
    queue_pair_.reset();
    log::warn("the EFA device no longer copies accelerator memory (errno ", error, "); see the kernel's log");
    return false;
}

}  // namespace srd::efa
