// libibverbs and libefa, loaded when first needed, so that the provider also runs where they are not
// installed. The data path needs nothing here: its calls are inline functions that go through the device's
// own tables.
#pragma once

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "base/cancellation.hpp"
#include "base/per_process.hpp"
#include "base/shared_library.hpp"

namespace srd::efa {

// rdma-core names it from release 46 on, and an older library never reports it.
inline constexpr std::uint32_t caps_rdma_write = 1 << 3;
#ifdef SRD_EFADV_HAS_RDMA_WRITE
static_assert(caps_rdma_write == EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE);
#endif
// The same, from release 52.
inline constexpr std::uint32_t caps_unsolicited_writes = 1 << 4;

struct Verbs {
    // Throws FI_ENODEV, saying what is missing.
    static const Verbs& get() {
        static const Verbs verbs;
        return verbs;
    }

    static constexpr const char* remedy = "install rdma-core 44 or later";
    SharedLibrary ibverbs{"libibverbs.so.1", FI_ENODEV, remedy};
    SharedLibrary efa{"libefa.so.1", FI_ENODEV, remedy};

    decltype(&::ibv_get_device_list) get_device_list = ibverbs.find("ibv_get_device_list");
    decltype(&::ibv_free_device_list) free_device_list = ibverbs.find("ibv_free_device_list");
    decltype(&::ibv_open_device) open_device = ibverbs.find("ibv_open_device");
    decltype(&::ibv_close_device) close_device = ibverbs.find("ibv_close_device");
    decltype(&::ibv_query_device) query_device = ibverbs.find("ibv_query_device");
    decltype(&::ibv_query_port) query_port = ibverbs.find("ibv_query_port");
    decltype(&::ibv_query_gid) query_gid = ibverbs.find("ibv_query_gid");
    decltype(&::ibv_alloc_pd) alloc_pd = ibverbs.find("ibv_alloc_pd");
    decltype(&::ibv_dealloc_pd) dealloc_pd = ibverbs.find("ibv_dealloc_pd");
    decltype(&::ibv_reg_mr_iova2) reg_mr = ibverbs.find("ibv_reg_mr_iova2");
    decltype(&::ibv_reg_dmabuf_mr) reg_dmabuf_mr = ibverbs.find("ibv_reg_dmabuf_mr");
    decltype(&::ibv_dereg_mr) dereg_mr = ibverbs.find("ibv_dereg_mr");
    decltype(&::ibv_create_ah) create_ah = ibverbs.find("ibv_create_ah");
    decltype(&::ibv_destroy_ah) destroy_ah = ibverbs.find("ibv_destroy_ah");
    decltype(&::ibv_create_comp_channel) create_comp_channel = ibverbs.find("ibv_create_comp_channel");
    decltype(&::ibv_destroy_comp_channel) destroy_comp_channel = ibverbs.find("ibv_destroy_comp_channel");
    decltype(&::ibv_destroy_cq) destroy_cq = ibverbs.find("ibv_destroy_cq");
    decltype(&::ibv_get_cq_event) get_cq_event = ibverbs.find("ibv_get_cq_event");
    decltype(&::ibv_ack_cq_events) ack_cq_events = ibverbs.find("ibv_ack_cq_events");
    decltype(&::ibv_modify_qp) modify_qp = ibverbs.find("ibv_modify_qp");
    decltype(&::ibv_query_qp_data_in_order) query_order = ibverbs.find("ibv_query_qp_data_in_order");
    decltype(&::ibv_is_fork_initialized) fork_status =
        ibverbs.find_as_program_would("ibv_is_fork_initialized");
    decltype(&::ibv_qp_to_qp_ex) qp_to_qp_ex = ibverbs.find("ibv_qp_to_qp_ex");
    decltype(&::efadv_query_device) efa_query_device = efa.find("efadv_query_device");
    decltype(&::efadv_query_ah) efa_query_ah = efa.find("efadv_query_ah");
    decltype(&::efadv_create_cq) efa_create_cq = efa.find("efadv_create_cq");
    decltype(&::efadv_cq_from_ibv_cq_ex) efa_cq_of = efa.find("efadv_cq_from_ibv_cq_ex");

    // These go one at a time. From release 46 on, rdma-core forgets a queue pair only after the device has
    // its number back, and would then forget another thread's new one, whose completions would be lost.
    ibv_qp* create_qp(ibv_context* context, ibv_qp_init_attr_ex* attributes) const {
        const std::lock_guard lock(per_process<QueuePairTable>().mutex);
        return verbs_get_ctx(context)->create_qp_ex(context, attributes);  // ibv_create_qp_ex must be linked
    }
    ibv_qp* efa_create_qp(ibv_context* context, ibv_qp_init_attr_ex* attributes, efadv_qp_init_attr* own,
                          std::uint32_t own_size) const {
        const std::lock_guard lock(per_process<QueuePairTable>().mutex);
        return efa_create_qp_(context, attributes, own, own_size);
    }
    void destroy_qp(ibv_qp* queue_pair) const {
        const std::lock_guard lock(per_process<QueuePairTable>().mutex);
        uncancelled(destroy_qp_, queue_pair);
    }

    // For one that completes nothing: only a command shows whether it ever will.
    bool has_stopped(ibv_qp& queue_pair) const {
        ibv_qp_attr state{};
        ibv_qp_init_attr shape{};
        const int error = uncancelled(query_qp_, &queue_pair, &state, IBV_QP_STATE, &shape);
        return error == 0 ? state.qp_state != IBV_QPS_RTS : error != ENOMEM;
    }

private:
    struct QueuePairTable {
        std::mutex mutex;
    };

    decltype(&::efadv_create_qp_ex) efa_create_qp_ = efa.find("efadv_create_qp_ex");
    decltype(&::ibv_query_qp) query_qp_ = ibverbs.find("ibv_query_qp");
    decltype(&::ibv_destroy_qp) destroy_qp_ = ibverbs.find("ibv_destroy_qp");
};

struct VerbsDeleter {
    void operator()(ibv_device** list) const { Verbs::get().free_device_list(list); }
    void operator()(ibv_context* context) const { Verbs::get().close_device(context); }
    void operator()(ibv_pd* domain) const { Verbs::get().dealloc_pd(domain); }
    void operator()(ibv_mr* region) const { uncancelled(Verbs::get().dereg_mr, region); }
    void operator()(ibv_ah* handle) const { uncancelled(Verbs::get().destroy_ah, handle); }
    void operator()(ibv_comp_channel* channel) const { Verbs::get().destroy_comp_channel(channel); }
    void operator()(ibv_cq_ex* queue) const { Verbs::get().destroy_cq(ibv_cq_ex_to_cq(queue)); }
    void operator()(ibv_qp* queue_pair) const { Verbs::get().destroy_qp(queue_pair); }
};

template <class T>
using Owned = std::unique_ptr<T, VerbsDeleter>;

// For a verb that has failed with this errno.
[[noreturn]] inline void refuse_creation(int error, const char* what, const std::string& advice) {
    refuse(error > 0 ? error : FI_EOTHER, "the EFA device refused ", what, " (",
           std::generic_category().message(error), "): ", advice);
}

}  // namespace srd::efa
