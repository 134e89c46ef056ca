#include "queries.hpp"

#include <endian.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>

#include "abi.hpp"
#include "host/config.hpp"

namespace efasim {
namespace {

void describe_device(ib_uverbs_query_device_resp& reply, unsigned device) {
    const Config& config = Config::current();
    reply.node_guid = htobe64(config.guid(device));
    reply.max_mr_size = limits::region_size;
    reply.page_size_cap = ~std::uint64_t{0xfff};
    reply.vendor_id = amazon_vendor_id;
    reply.vendor_part_id = reply.hw_ver = config.part_id();
    reply.max_qp = config.max_qp;
    reply.max_qp_wr = limits::send_depth;
    reply.max_sge = limits::send_buffers;
    reply.max_sge_rd = 1;
    reply.max_cq = limits::completion_queues;
    reply.max_cqe = limits::completion_depth;
    reply.max_mr = config.max_mr;
    reply.max_pd = limits::protection_domains;
    reply.max_ah = config.max_ah;
    reply.max_pkeys = 1;
    reply.phys_port_cnt = 1;
}

}  // namespace

void get_context(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_get_context_resp));
    // The driver raises no asynchronous events, so nothing ever writes to this.
    const auto events = static_cast<std::uint32_t>(srd::checked(::eventfd(0, EFD_CLOEXEC), "eventfd"));
    const std::uint32_t vectors = Config::current().has(Feature::cq_events) ? limits::completion_vectors : 1;
    command.reply(ib_uverbs_get_context_resp{.async_fd = events, .num_comp_vectors = vectors});
    const bool newest = Config::current().generation == rdma_write;
    command.driver_reply(
        driver::ContextReply{.batch_limit = Config::current().max_tx_batch,
                             .wide_inline_size = newest ? wide_inline_size : narrow_inline_size});
}

void query_device(const Command& command, unsigned device) {
    ib_uverbs_query_device_resp reply{};
    command.expect_reply(sizeof reply);
    describe_device(reply, device);
    command.reply(reply);
}

void query_device_extended(const Command& command, unsigned device) {
    ib_uverbs_ex_query_device_resp reply{};
    command.expect_reply(offsetof(ib_uverbs_ex_query_device_resp, odp_caps));
    describe_device(reply.base, device);
    reply.response_length = static_cast<std::uint32_t>(std::min(sizeof reply, command.reply_size()));
    command.reply(reply);

    using Reply = driver::DeviceReply;
    const Config& config = Config::current();
    const unsigned generation = config.generation;
    Reply abilities{.rdma_size = generation == no_rdma ? 0 : limits::rdma_size};
    if (config.has(Feature::rnr_retry)) abilities.capabilities |= Reply::rnr_retry;
    if (config.has(Feature::cq_events)) abilities.capabilities |= Reply::cq_events;
    if (config.has(Feature::source_gid)) abilities.capabilities |= Reply::source_gid;
    if (generation >= rdma_read) abilities.capabilities |= Reply::read;
    if (generation >= rdma_write) abilities.capabilities |= Reply::write;
    if (config.has(Feature::unsolicited_write)) abilities.capabilities |= Reply::unsolicited_write;
    if (config.has(Feature::ordered_blocks)) abilities.capabilities |= Reply::ordered_blocks;
    if (config.has(Feature::counters)) abilities.capabilities |= Reply::counters;
    command.driver_reply(abilities);
}

// In units of 100 Mb/s.
void query_port_speed(const Command& command) {
    if (command.value(0) != 1) srd::refuse(EINVAL, "the only port is 1");
    command.give_output(1, std::uint64_t{10} * std::stoul(Config::current().profile().rate.text));
}

void query_port(const Command& command, bool down) {
    command.expect_reply(sizeof(ib_uverbs_query_port_resp));
    if (command.request<ib_uverbs_query_port>().port_num != 1) srd::refuse(EINVAL, "the only port is 1");
    constexpr std::uint8_t polling = 2, link_up = 5;
    const PortRate& rate = Config::current().profile().rate;
    command.reply(ib_uverbs_query_port_resp{.max_msg_sz = limits::message_size,
                                            .gid_tbl_len = 1,
                                            .pkey_tbl_len = 1,
                                            .state = std::uint8_t(down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE),
                                            .max_mtu = IBV_MTU_4096,
                                            .active_mtu = IBV_MTU_4096,
                                            .lmc = 1,
                                            .max_vl_num = 1,
                                            .active_width = rate.width,
                                            .active_speed = rate.speed,
                                            .phys_state = down ? polling : link_up});
}

}  // namespace efasim
