#include "harness.hpp"

#include <dlfcn.h>

#include <cstring>
#include <random>

namespace efasim::test {
namespace {

constexpr std::uint32_t qkey = 0x1234;

// Not REQUIRE, because forked children come here too.
template <class Object>
Handle<Object> must(Handle<Object> object) {
    srd::checked(object ? 0 : -1, "making a verbs object");
    return object;
}

Handle<ibv_context> open_device(unsigned index) {
    int count = 0;
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(&count),
                                                                    ibv_free_device_list);
    // Outside a launch, a device of that name would be a real one.
    if (!std::getenv("EFASIM_HOST")) srd::refuse(ENODEV, "run this under efasim");
    for (ibv_device* device : std::span(list.get(), count)) {
        if (device->name == "efa_" + std::to_string(index))
            return Handle<ibv_context>(ibv_open_device(device));
    }
    srd::refuse(ENODEV, "there is no device ", index);
}

}  // namespace

Node::Node(const Setup& setup)
    : setup(setup), memory(setup.memory), context(must(open_device(setup.device))) {
    static std::minstd_rand random;
    for (std::byte& byte : memory) byte = static_cast<std::byte>(random());
    domain = must(Handle<ibv_pd>(ibv_alloc_pd(context.get())));
    channel = must(Handle<ibv_comp_channel>(ibv_create_comp_channel(context.get())));
    ibv_cq_init_attr_ex attributes{
        .cqe = 4 * setup.depth, .channel = channel.get(), .wc_flags = IBV_WC_STANDARD_FLAGS};
    efadv_cq_init_attr extras{.wc_flags = EFADV_WC_EX_WITH_SGID};
    cq = must(Handle<ibv_cq_ex>(efadv_create_cq(context.get(), &attributes, &extras, sizeof extras)));
    region = must(make_region(memory, setup.access));

    const off_t send_ring_offset = ::lseek(context->cmd_fd, 0, SEEK_END);
    qp = must(make_qp());
    file_ = srd::Mapping(::lseek(context->cmd_fd, 0, SEEK_END), context->cmd_fd);
    send_ring_ = file_.as<std::byte>() + send_ring_offset;
    if (move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) || move_to(IBV_QPS_RTR) ||
        move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN | (setup.datagram ? 0 : IBV_QP_RNR_RETRY)))
        srd::refuse(EINVAL, "the queue pair did not become ready");
}

Name Node::name() const {
    Name name{.qpn = qp->qp_num, .qkey = qkey};
    ibv_query_gid(context.get(), 1, 0, &name.gid);
    return name;
}

ibv_sge Node::buffer(std::size_t length, std::size_t offset) const {
    return {reinterpret_cast<std::uintptr_t>(memory.data()) + offset, static_cast<std::uint32_t>(length),
            region->lkey};
}

Handle<ibv_qp> Node::make_qp() const {
    const bool rdma = !setup.datagram && (setup.access & IBV_ACCESS_REMOTE_READ);
    ibv_qp_init_attr_ex attributes{.send_cq = ibv_cq_ex_to_cq(cq.get()),
                                   .recv_cq = ibv_cq_ex_to_cq(cq.get()),
                                   .cap = {setup.depth, setup.depth, 2, 2, 32},
                                   .qp_type = setup.datagram ? IBV_QPT_UD : IBV_QPT_DRIVER,
                                   .sq_sig_all = 1,
                                   .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                   .pd = domain.get(),
                                   .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM |
                                                     (rdma ? std::uint64_t{IBV_QP_EX_WITH_RDMA_READ} : 0)};
    efadv_qp_init_attr extras{.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
    return Handle<ibv_qp>(setup.datagram
                              ? ibv_create_qp_ex(context.get(), &attributes)
                              : efadv_create_qp_ex(context.get(), &attributes, &extras, sizeof extras));
}

Handle<ibv_mr> Node::make_region(std::span<std::byte> bytes, unsigned access) const {
    return Handle<ibv_mr>(ibv_reg_mr(domain.get(), bytes.data(), bytes.size(), access));
}

Handle<ibv_ah> Node::make_handle(const ibv_gid& gid) const {
    ibv_ah_attr attributes{.grh = {.dgid = gid}, .is_global = 1, .port_num = 1};
    return Handle<ibv_ah>(ibv_create_ah(domain.get(), &attributes));
}

int Node::move_to(ibv_qp_state state, int mask) const {
    ibv_qp_attr attributes{.qp_state = state, .qkey = qkey, .port_num = 1, .rnr_retry = setup.rnr_retry};
    return ibv_modify_qp(qp.get(), &attributes, IBV_QP_STATE | mask);
}

void Node::aim_at(const Name& peer) {
    handle = must(make_handle(peer.gid));
    destination = peer;
}

int Node::receive(std::vector<ibv_sge> buffers, std::uint64_t id) const {
    ibv_recv_wr request{.wr_id = id, .sg_list = buffers.data(), .num_sge = static_cast<int>(buffers.size())};
    ibv_recv_wr* refused = nullptr;
    return ibv_post_recv(qp.get(), &request, &refused);
}

int Node::send(std::vector<ibv_sge> buffers, std::uint64_t id) const {
    ibv_send_wr request{.wr_id = id,
                        .sg_list = buffers.data(),
                        .num_sge = static_cast<int>(buffers.size()),
                        .opcode = IBV_WR_SEND};
    request.wr.ud = {handle.get(), destination.qpn, destination.qkey};
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(qp.get(), &request, &refused);
}

int Node::read(const ibv_sge& local, const ibv_sge& remote) const {
    ibv_qp_ex* const batch = ibv_qp_to_qp_ex(qp.get());
    ibv_wr_start(batch);
    ibv_wr_rdma_read(batch, remote.lkey, remote.addr);
    ibv_wr_set_sge(batch, local.lkey, local.addr, local.length);
    ibv_wr_set_ud_addr(batch, handle.get(), destination.qpn, destination.qkey);
    return ibv_wr_complete(batch);
}

void Node::tamper(const std::function<int()>& post, const std::function<void(SendDescriptor&)>& edit) {
    REQUIRE(move_to(IBV_QPS_SQD) == 0);
    std::byte* const entry =
        send_ring_ + ::getpagesize() + send_doorbell() % setup.depth * SendDescriptor::narrow;
    REQUIRE(post() == 0);
    SendDescriptor descriptor{};
    std::memcpy(&descriptor, entry, SendDescriptor::narrow);
    edit(descriptor);
    std::memcpy(entry, &descriptor, SendDescriptor::narrow);
    REQUIRE(move_to(IBV_QPS_RTS) == 0);
}

void Node::write(const ibv_sge& local, const ibv_sge& remote, std::optional<std::uint32_t> immediate) {
    tamper([&] { return send({local}); },
           [&](SendDescriptor& descriptor) {
               descriptor.kind |= static_cast<std::uint8_t>(Opcode::write);
               if (immediate) descriptor.kind |= SendDescriptor::has_immediate;
               descriptor.immediate = immediate.value_or(0);
               descriptor.buffers[1] = descriptor.buffers[0];
               descriptor.buffers[0] = {local.length, remote.lkey, remote.addr};
           });
}

std::optional<Outcome> Node::poll(srd::Duration patience) const {
    ibv_poll_cq_attr none{};
    for (const srd::Time limit = srd::Clock::now() + patience; ibv_start_poll(cq.get(), &none) != 0;) {
        if (srd::Clock::now() >= limit) return std::nullopt;
    }
    Outcome outcome{cq->wr_id, ibv_wc_read_vendor_err(cq.get()), ibv_wc_read_byte_len(cq.get()),
                    ibv_wc_read_src_qp(cq.get()), ibv_wc_read_slid(cq.get())};
    if (ibv_wc_read_wc_flags(cq.get()) & IBV_WC_WITH_IMM)
        outcome.immediate = be32toh(ibv_wc_read_imm_data(cq.get()));
    if (ibv_gid gid; efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq.get()), &gid) == 0)
        outcome.source_gid = gid;
    ibv_end_poll(cq.get());
    return outcome;
}

Outcome Node::next() const {
    const std::optional<Outcome> outcome = poll(5s);
    if (!outcome) srd::refuse(ETIMEDOUT, "no completion came");
    return *outcome;
}

std::uint64_t count_of(const char* name) {
    return reinterpret_cast<std::uint64_t (*)(const char*)>(::dlsym(RTLD_DEFAULT, "efasim_count"))(name);
}

bool same(const ibv_sge& left, const ibv_sge& right) {
    return left.length == right.length && std::memcmp(reinterpret_cast<void*>(left.addr),
                                                      reinterpret_cast<void*>(right.addr), left.length) == 0;
}

}  // namespace efasim::test
