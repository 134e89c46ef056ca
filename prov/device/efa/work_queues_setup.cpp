// Creating the hardware's queues.
#include <fcntl.h>

#include "device/efa/work_queues.hpp"

namespace srd::efa {
namespace {

constexpr std::size_t datagram_packet_size = 2048;
// The device puts a routing header before each UD packet.
constexpr std::size_t datagram_prefix = sizeof(ibv_grh);
// Few, so that a slow receiver's packets wait here rather than in the network.
constexpr std::uint8_t hardware_rnr_retries = 3;
constexpr std::uint8_t low_latency_service_level = 8;
// For ibv_query_qp_data_in_order, from rdma-core 46. An older one answers 0.
constexpr std::uint32_t ask_for_orders = 1;
constexpr int aligned_blocks_order = 2;

// efadv_qp_init_attr as it is from rdma-core 55. An older one refuses what it takes for reserved.
struct SrdAttributes {
    static constexpr std::uint16_t unsolicited_writes = 1;

    std::uint64_t comp_mask = 0;
    std::uint32_t driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD;
    std::uint16_t flags = 0;
    std::uint8_t service_level = 0;
    std::uint8_t reserved = 0;
};

}  // namespace

void start_queue_pair(ibv_qp& queue_pair, std::uint32_t qkey, bool limit_retries) {
    ibv_qp_attr state{.qkey = qkey, .port_num = port_number, .rnr_retry = hardware_rnr_retries};
    const auto enter = [&](ibv_qp_state next, int fields) {
        state.qp_state = next;
        if (const int error = Verbs::get().modify_qp(&queue_pair, &state, IBV_QP_STATE | fields))
            refuse_creation(error, "to start a queue pair", "check the kernel log");
    };
    enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    enter(IBV_QPS_RTR, 0);
    enter(IBV_QPS_RTS, IBV_QP_SQ_PSN | (limit_retries ? IBV_QP_RNR_RETRY : 0));
}

WorkQueues::WorkQueues(EfaDevice& device, const QueuePairContext& context, std::uint32_t qkey)
    : device_(device),
      context_(context),
      // A receive's length has 16 bits.
      packet_size_(context.datagrams ? datagram_packet_size : std::min(device.info().packet_size, 32 * KiB)),
      buffer_size_(round_up(headroom + packet_size_ + datagram_prefix, 2 * cache_line)),
      send_buffers_(device.domain(), buffer_size_, std::min(max_sends, device.info().send_queue_size)),
      receive_buffers_(device.domain(), buffer_size_,
                       std::min(max_receives, device.info().receive_queue_size)) {
    const DeviceInfo& info = device.info();
    if (info.unsolicited_writes && !context.datagrams && info.completion_queue_size > most_posted())
        unsolicited_writes_ = std::min(max_unsolicited_writes, info.completion_queue_size - most_posted());
    channel_.reset(Verbs::get().create_comp_channel(&device.context()));
    if (!channel_) refuse_creation(errno, "a completion channel", "raise ulimit -n");
    checked(::fcntl(channel_->fd, F_SETFL, O_NONBLOCK), "fcntl");
    completions_ = create_completion_queue(channel_.get());
    has_interrupts_ = completions_ || errno != EOPNOTSUPP;
    if (!has_interrupts_) completions_ = create_completion_queue(nullptr);
    if (!completions_)
        refuse_creation(errno, "a completion queue",
                        "its limit is max_cq in ibv_devinfo -v; open fewer endpoints");
    queue_pair_ = create_queue_pair(device.domain(), static_cast<std::uint32_t>(send_depth()),
                                    static_cast<std::uint32_t>(receive_buffers_.capacity()), qkey);
    sends_ = Verbs::get().qp_to_qp_ex(queue_pair_.get());
    if (device.strict_domain() && !context.datagrams)
        region_queue_pair_ = create_queue_pair(*device.strict_domain(), 1, 1, qkey);
    qpn_ = static_cast<std::uint16_t>(queue_pair_->qp_num);
    region_qpn_ = region_queue_pair_ ? static_cast<std::uint16_t>(region_queue_pair_->qp_num) : qpn_;
    orders_blocks_ = info.rdma_write && !context.datagrams &&
                     (Verbs::get().query_order(queue_pair_.get(), IBV_WR_RDMA_WRITE, ask_for_orders) &
                      aligned_blocks_order);
    for (std::uint32_t index = 0; index < receives_posted(); ++index) repost(index);
    add_receives(PacketBuffers::usual_count - receives_posted());
    if (!add_works()) throw std::bad_alloc();
    if (broken_) refuse(FI_EIO, "the EFA device refused a receive buffer");
}

Work* WorkQueues::add_works() noexcept try {
    if (works_.size() == send_buffers_.count()) send_buffers_.grow(works_.size());  // memory was short before
    for (std::size_t index = works_.size(); index < send_buffers_.count(); ++index) {
        Work& work = works_.emplace_back();
        work.index = static_cast<std::uint32_t>(index);
        work.buffer = send_buffers_[index].first(packet_size_);
        free_.push_back(work);
    }
    return free_.front();
} catch (const std::bad_alloc&) {
    return free_.front();
}

// Even if it cannot grow, it posts what waits for a batch, which may never fill while most are withheld.
void WorkQueues::add_receives(std::size_t more) {
    auto index = static_cast<std::uint32_t>(receives_posted());
    for (receive_buffers_.grow(more); index < receives_posted(); ++index) repost(index);
    post_receives();
}

Owned<ibv_cq_ex> WorkQueues::create_completion_queue(ibv_comp_channel* channel) {
    // It has room for all that can complete, since the device would not report an overflow.
    ibv_cq_init_attr_ex attributes{
        .cqe = most_posted() + unsolicited_writes_, .channel = channel, .wc_flags = IBV_WC_STANDARD_FLAGS};
    Owned<ibv_cq_ex> queue;
    if (device_.info().reports_source_gid) {
        efadv_cq_init_attr with_sources{.wc_flags = EFADV_WC_EX_WITH_SGID};
        queue.reset(
            Verbs::get().efa_create_cq(&device_.context(), &attributes, &with_sources, sizeof with_sources));
        if (queue) source_reporter_ = Verbs::get().efa_cq_of(queue.get());
    }
    if (!queue) queue.reset(ibv_create_cq_ex(&device_.context(), &attributes));
    return queue;
}

Owned<ibv_qp> WorkQueues::create_queue_pair(const ProtectionDomain& domain, std::uint32_t sends,
                                            std::uint32_t receives, std::uint32_t qkey) const {
    const DeviceInfo& info = device_.info();
    const bool reliable = !context_.datagrams;
    ibv_qp_init_attr_ex attributes{
        .send_cq = ibv_cq_ex_to_cq(completions_.get()),
        .recv_cq = ibv_cq_ex_to_cq(completions_.get()),
        .cap = {sends, receives, std::clamp(info.scatter_entries, 1U, 2U), 1, info.inline_size},
        .qp_type = reliable ? IBV_QPT_DRIVER : IBV_QPT_UD,
        .sq_sig_all = 1,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = domain.get(),
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
    };
    if (reliable && info.rdma_read) attributes.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ;
    if (reliable && info.rdma_write)
        attributes.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;

    ibv_context* const context = &device_.context();
    const auto create_reliable = [&](SrdAttributes srd) {
        if (unsolicited_writes_ > 0) srd.flags = SrdAttributes::unsolicited_writes;
        return Verbs::get().efa_create_qp(context, &attributes, reinterpret_cast<efadv_qp_init_attr*>(&srd),
                                          sizeof srd);
    };
    Owned<ibv_qp> queue_pair;
    if (reliable && context_.low_latency)
        queue_pair.reset(create_reliable({.service_level = low_latency_service_level}));
    if (!queue_pair)
        queue_pair.reset(reliable ? create_reliable({}) : Verbs::get().create_qp(context, &attributes));
    if (const int error = errno; !queue_pair)
        refuse_creation(
            error, "a queue pair",
            concat("max_qp is ", info.max_queue_pairs, " for the whole host; open fewer endpoints"));

    start_queue_pair(*queue_pair, qkey, reliable && info.limits_rnr_retries);
    return queue_pair;
}

}  // namespace srd::efa
