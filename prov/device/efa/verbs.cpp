#include "device/efa/verbs.hpp"

#include "base/shared_library.hpp"

namespace srd::efa {
namespace {

Verbs load() {
    Verbs verbs{};
    constexpr const char* remedy = "install rdma-core 44 or later";
    const SharedLibrary ibverbs("libibverbs.so.1", FI_ENODEV, remedy), efa("libefa.so.1", FI_ENODEV, remedy);
    ibverbs.find(verbs.get_device_list, "ibv_get_device_list");
    ibverbs.find(verbs.free_device_list, "ibv_free_device_list");
    ibverbs.find(verbs.open_device, "ibv_open_device");
    ibverbs.find(verbs.close_device, "ibv_close_device");
    ibverbs.find(verbs.query_device, "ibv_query_device");
    ibverbs.find(verbs.query_port, "ibv_query_port");
    ibverbs.find(verbs.query_gid, "ibv_query_gid");
    ibverbs.find(verbs.alloc_pd, "ibv_alloc_pd");
    ibverbs.find(verbs.dealloc_pd, "ibv_dealloc_pd");
    ibverbs.find(verbs.reg_mr, "ibv_reg_mr");
    ibverbs.find(verbs.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
    ibverbs.find(verbs.dereg_mr, "ibv_dereg_mr");
    ibverbs.find(verbs.create_ah, "ibv_create_ah");
    ibverbs.find(verbs.destroy_ah, "ibv_destroy_ah");
    ibverbs.find(verbs.create_comp_channel, "ibv_create_comp_channel");
    ibverbs.find(verbs.destroy_comp_channel, "ibv_destroy_comp_channel");
    ibverbs.find(verbs.destroy_cq, "ibv_destroy_cq");
    ibverbs.find(verbs.get_cq_event, "ibv_get_cq_event");
    ibverbs.find(verbs.ack_cq_events, "ibv_ack_cq_events");
    ibverbs.find(verbs.modify_qp, "ibv_modify_qp");
    ibverbs.find(verbs.destroy_qp, "ibv_destroy_qp");
    ibverbs.find(verbs.qp_to_qp_ex, "ibv_qp_to_qp_ex");
    efa.find(verbs.efa_query_device, "efadv_query_device");
    efa.find(verbs.efa_query_ah, "efadv_query_ah");
    efa.find(verbs.efa_create_qp, "efadv_create_qp_ex");
    efa.find(verbs.efa_create_cq, "efadv_create_cq");
    efa.find(verbs.efa_cq_of, "efadv_cq_from_ibv_cq_ex");
    return verbs;
}

}  // namespace

const Verbs& Verbs::get() {
    static const Verbs verbs = load();
    return verbs;
}

void refuse_creation(int error, const char* what, const std::string& advice) {
    refuse(error > 0 ? error : FI_EOTHER, "the EFA device refused ", what, " (",
           std::generic_category().message(error), "): ", advice);
}

}  // namespace srd::efa
