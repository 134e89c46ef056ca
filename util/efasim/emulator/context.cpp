#include "context.hpp"

#include <rdma/ib_user_ioctl_cmds.h>

#include <bit>

#include "base/log.hpp"
#include "base/random.hpp"
#include "nic.hpp"
#include "queries.hpp"

namespace efasim {
namespace {

using srd::refuse;

constexpr std::uint32_t extended(std::uint32_t number) { return IB_USER_VERBS_CMD_FLAG_EXTENDED | number; }

template <class Object>
const Object& find(const UserContext::Table<Object>& table, std::uint32_t handle) {
    const auto found = table.find(handle);
    if (found == table.end()) refuse(EINVAL, "there is no object with handle ", handle);
    return found->second;
}

template <class Object>
Object& unused(const std::shared_ptr<Object>& object) {
    if (object.use_count() > 1) refuse(EBUSY, "the object is still in use");
    return *object;
}

void check_limit(std::size_t used, std::size_t limit, const char* objects) {
    if (used >= limit) refuse(ENOMEM, "all ", limit, ' ', objects, " are in use");
}

unsigned supported_access() {
    const unsigned generation = Config::current().generation;
    return IBV_ACCESS_LOCAL_WRITE | (generation >= rdma_read ? IBV_ACCESS_REMOTE_READ : 0) |
           (generation >= rdma_write ? IBV_ACCESS_REMOTE_WRITE : 0);
}

void check_rings(const EmulatedQp::Shape& shape, const driver::QpRequest& rings) {
    const ibv_qp_cap& capacity = shape.capacity;
    const bool wide = shape.send_entry_size == SendDescriptor::wide;
    if (!std::has_single_bit(capacity.max_send_wr) || capacity.max_send_wr < limits::least_send_depth ||
        (!wide && shape.send_entry_size != SendDescriptor::narrow) ||
        rings.send_ring_size > limits::send_depth * SendDescriptor::narrow ||
        capacity.max_send_sge > limits::send_buffers ||
        capacity.max_inline_data > (wide ? wide_inline_size : narrow_inline_size))
        refuse(EINVAL, "the send queue is beyond the device's limits");
    if (std::popcount(shape.receive_descriptors) > 1 ||
        shape.receive_descriptors > limits::receive_descriptors ||
        capacity.max_recv_wr > shape.receive_descriptors || capacity.max_recv_sge > limits::receive_buffers)
        refuse(EINVAL, "the receive queue is beyond the device's limits");
}

bool destroys(std::uint32_t command) {
    return command == IB_USER_VERBS_CMD_DEALLOC_PD || command == IB_USER_VERBS_CMD_DEREG_MR ||
           command == IB_USER_VERBS_CMD_DESTROY_AH || command == IB_USER_VERBS_CMD_DESTROY_CQ ||
           command == IB_USER_VERBS_CMD_DESTROY_QP;
}

// A counter, scrambled one to one: no key comes again until all have been used, so a stale key fails, and a
// good one's neighbour is all but sure to.
std::uint32_t next_key() {
    static std::atomic<std::uint32_t> counter = srd::unguessable<std::uint32_t>();
    std::uint32_t key = ++counter;
    for (const std::uint32_t odd : {0x9e3779U, 0x85ebcbU}) {
        key = key * odd & local_key_mask;
        key ^= key >> 12;
    }
    return key;
}

}  // namespace

UserContext::~UserContext() {
    for (const auto& [handle, queue_pair] : queue_pairs_) nic_.drain(queue_pair->release_wire());
}

void UserContext::add_to(Usage& usage) const {
    usage.protection_domains += domains_.size();
    usage.regions += regions_.size();
    for (const auto& [handle, domain] : domains_) usage.peers += domain->peer_count();
    usage.completion_queues += completion_queues_.size();
    usage.queue_pairs += queue_pairs_.size();
}

Usage UserContext::usage() const { return nic_.usage(device_); }

void UserContext::lose_pages_to_child() {
    for (const auto& [key, domain] : regions_) domain->regions.at(key).memory.lose_pages_to_child();
}

void UserContext::execute(const Command& command) {
    if (nic_.has_failed() && !destroys(command.number())) refuse(EIO, "the device has failed");
    switch (command.number()) {
    case Command::register_dma_buffer: return register_dma_buffer(command);
    case IB_USER_VERBS_CMD_GET_CONTEXT: return get_context(command);
    case IB_USER_VERBS_CMD_QUERY_DEVICE: return query_device(command, device_);
    case extended(IB_USER_VERBS_EX_CMD_QUERY_DEVICE): return query_device_extended(command, device_);
    case IB_USER_VERBS_CMD_QUERY_PORT: return query_port(command);
    case IB_USER_VERBS_CMD_ALLOC_PD: return allocate_domain(command);
    case IB_USER_VERBS_CMD_DEALLOC_PD: return deallocate_domain(command);
    case IB_USER_VERBS_CMD_REG_MR: return register_region(command);
    case IB_USER_VERBS_CMD_DEREG_MR: return deregister_region(command);
    case IB_USER_VERBS_CMD_CREATE_AH: return create_address_handle(command);
    case IB_USER_VERBS_CMD_DESTROY_AH: return destroy_address_handle(command);
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: return create_channel(command);
    case IB_USER_VERBS_CMD_CREATE_CQ: return create_cq<ib_uverbs_create_cq>(command);
    case extended(IB_USER_VERBS_EX_CMD_CREATE_CQ): return create_cq<ib_uverbs_ex_create_cq>(command);
    case IB_USER_VERBS_CMD_DESTROY_CQ: return destroy_cq(command);
    case IB_USER_VERBS_CMD_CREATE_QP: return create_qp<ib_uverbs_create_qp>(command);
    case extended(IB_USER_VERBS_EX_CMD_CREATE_QP): return create_qp<ib_uverbs_ex_create_qp>(command);
    case IB_USER_VERBS_CMD_MODIFY_QP: return modify_qp(command);
    case IB_USER_VERBS_CMD_QUERY_QP: return query_qp(command);
    case IB_USER_VERBS_CMD_DESTROY_QP: return destroy_qp(command);
    default: refuse(EOPNOTSUPP, "EFA has no command ", command.number());
    }
}

void UserContext::allocate_domain(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_alloc_pd_resp));
    check_limit(usage().protection_domains, limits::protection_domains, "protection domains");
    domains_[++last_handle_] = std::make_shared<EmulatedPd>();
    command.reply(ib_uverbs_alloc_pd_resp{.pd_handle = last_handle_});
    command.driver_reply(driver::NumberReply{.number = static_cast<std::uint16_t>(last_handle_)});
}

void UserContext::deallocate_domain(const Command& command) {
    const std::uint32_t handle = command.request<ib_uverbs_dealloc_pd>().pd_handle;
    unused(find(domains_, handle));
    domains_.erase(handle);
}

void UserContext::register_region(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_reg_mr_resp));
    const auto request = command.request<ib_uverbs_reg_mr>();
    const std::uint32_t key = add_region(request, std::nullopt);
    command.reply(ib_uverbs_reg_mr_resp{.mr_handle = key, .lkey = key, .rkey = key});
}

void UserContext::register_dma_buffer(const Command& command) {
    if (!Config::current().has(Feature::dma_buf)) refuse(EOPNOTSUPP, "this kernel registers no dma-buf");
    const ib_uverbs_reg_mr request{
        .start = command.value(UVERBS_ATTR_REG_DMABUF_MR_OFFSET),
        .length = command.value(UVERBS_ATTR_REG_DMABUF_MR_LENGTH),
        .hca_va = command.value(UVERBS_ATTR_REG_DMABUF_MR_IOVA),
        .pd_handle = static_cast<std::uint32_t>(command.value(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)),
        .access_flags = static_cast<std::uint32_t>(command.value(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS))};
    const auto file = static_cast<int>(command.value(UVERBS_ATTR_REG_DMABUF_MR_FD));
    const std::uint32_t key = add_region(request, file);
    command.give_handle(UVERBS_ATTR_REG_DMABUF_MR_HANDLE, key);
    command.give_output(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, key);
    command.give_output(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, key);
}

std::uint32_t UserContext::add_region(const ib_uverbs_reg_mr& request, std::optional<int> dma_buffer) {
    const Domain& domain = find(domains_, request.pd_handle);
    const unsigned access = request.access_flags & (IBV_ACCESS_OPTIONAL_FIRST - 1);
    const bool writable = access & IBV_ACCESS_LOCAL_WRITE;
    if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) && !writable)
        refuse(EINVAL, "remote write access needs local write access");
    if (access & ~supported_access())
        refuse(EOPNOTSUPP, "this generation lacks access flags ", access & ~supported_access());
    if (request.length == 0 || request.length > limits::region_size ||
        !srd::fits_within(request.start, request.length, UINT64_MAX) ||
        (request.start - request.hca_va) % MappedRing::page_size() != 0)
        refuse(EINVAL, "a region cannot have that address and length");
    check_limit(usage().regions, Config::current().max_mr, "memory regions");
    PinnedMemory memory = dma_buffer ? PinnedMemory::of_dma_buffer(*dma_buffer, request.start, request.length)
                                     : PinnedMemory::of_program(request.start, request.length, writable);
    if (nic_.locked_bytes() + memory.locked_size() > Config::current().max_locked.value_or(UINT64_MAX))
        refuse(ENOMEM, "too much memory is locked");
    locked_bytes_ += memory.locked_size();

    std::uint32_t key = 0;
    if (!keys_to_reuse_.empty()) {
        key = keys_to_reuse_.back();
        keys_to_reuse_.pop_back();
    }
    while (key == 0 || regions_.contains(key)) key = next_key();
    regions_[key] = domain;
    domain->regions[key] = {std::move(memory), request.hca_va, access};
    return key;
}

void UserContext::deregister_region(const Command& command) {
    const std::uint32_t key = command.request<ib_uverbs_dereg_mr>().mr_handle;
    locked_bytes_ -= find(regions_, key)->regions.extract(key).mapped().memory.locked_size();
    regions_.erase(key);
    if (Config::current().reuse_keys) keys_to_reuse_.push_back(key);
}

void UserContext::create_address_handle(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_create_ah_resp));
    const auto request = command.request<ib_uverbs_create_ah>();
    const Domain& domain = find(domains_, request.pd_handle);
    if (request.attr.port_num != 1) refuse(EINVAL, "the only port is 1");
    const std::optional<DeviceId> peer = device_of(std::to_array(request.attr.grh.dgid));
    if (!peer || !request.attr.is_global) refuse(EINVAL, "no emulated device has that GID");
    if (domain->handle_for(*peer) == no_address_handle)
        check_limit(usage().peers, Config::current().max_ah, "address handles");
    address_handles_[++last_handle_] = {domain, *peer};
    command.driver_reply(driver::NumberReply{.number = domain->hold_peer(*peer)});
    command.reply(ib_uverbs_create_ah_resp{.ah_handle = last_handle_});
}

void UserContext::destroy_address_handle(const Command& command) {
    const std::uint32_t handle = command.request<ib_uverbs_destroy_ah>().ah_handle;
    const AddressHandle& address = find(address_handles_, handle);
    if (address.domain->release_peer(address.peer)) {
        for (const auto& [qp_handle, queue_pair] : queue_pairs_) {
            if (&queue_pair->domain() == address.domain.get()) queue_pair->wire().flush(address.peer);
        }
    }
    address_handles_.erase(handle);
}

// No command destroys a channel: the program just closes it.
void UserContext::create_channel(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_create_comp_channel_resp));
    std::erase_if(channels_, [](const auto& entry) { return entry.second->abandoned(); });
    const auto channel = std::make_shared<EventChannel>();
    const auto descriptor = static_cast<std::uint32_t>(channel->program_end());
    channels_[descriptor] = channel;
    command.reply(ib_uverbs_create_comp_channel_resp{.fd = descriptor});
}

template <class WorkRequest>
void UserContext::create_cq(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_create_cq_resp));
    const auto request = command.request<WorkRequest>();
    const auto ring = command.driver_request<driver::CqRequest>();
    const bool with_source_gid = ring.flags & driver::CqRequest::with_source_gid;
    const bool short_entries = ring.entry_size == sizeof(CompletionEntry) / 2 && !with_source_gid;
    if (!std::has_single_bit(request.cqe) || request.cqe > limits::completion_depth || ring.rings != 1 ||
        (ring.entry_size != sizeof(CompletionEntry) && !short_entries) ||
        request.comp_vector >= limits::completion_vectors)
        refuse(EINVAL, "the completion queue is beyond the device's limits");
    const bool has_events = Config::current().has(Feature::cq_events);
    if (request.comp_channel >= 0 && !has_events) refuse(EOPNOTSUPP, "this device has no interrupts");
    check_limit(usage().completion_queues, limits::completion_queues, "completion queues");

    const auto queue = std::make_shared<EmulatedCq>(
        file_, EmulatedCq::Shape{request.cqe, ring.entry_size, with_source_gid},
        request.comp_channel < 0 ? nullptr : find(channels_, request.comp_channel), request.user_handle);
    completion_queues_[++last_handle_] = queue;
    command.reply(ib_uverbs_ex_create_cq_resp{.base = {.cq_handle = last_handle_, .cqe = request.cqe},
                                              .response_length = sizeof(ib_uverbs_ex_create_cq_resp)});
    command.driver_reply(driver::CqReply{.has_doorbell = has_events,
                                         .ring_key = queue->ring().key(),
                                         .ring_size = queue->ring().mapped_size(),
                                         .number = last_handle_ & UINT16_MAX,
                                         .doorbell_key = queue->ring().doorbell_key()});
}

void UserContext::destroy_cq(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_destroy_cq_resp));
    const std::uint32_t handle = command.request<ib_uverbs_destroy_cq>().cq_handle;
    const std::uint32_t events = unused(find(completion_queues_, handle)).stop_events();
    completion_queues_.erase(handle);
    command.reply(ib_uverbs_destroy_cq_resp{.comp_events_reported = events});
}

template <class WorkRequest>
void UserContext::create_qp(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_create_qp_resp));
    const Config& config = Config::current();
    const auto request = command.request<WorkRequest>();
    const auto rings = command.driver_request<driver::QpRequest>();
    const bool reliable = request.qp_type == IBV_QPT_DRIVER && rings.driver_type == 0;
    if ((!reliable && request.qp_type != IBV_QPT_UD) || request.is_srq)
        refuse(EOPNOTSUPP, "EFA has only UD and SRD queue pairs, and no shared receive queues");
    if (rings.flags & ~(config.generation == rdma_write ? driver::QpRequest::unsolicited_write : 0))
        refuse(EOPNOTSUPP, "this generation lacks queue-pair flags ", rings.flags);

    const EmulatedQp::Shape shape{
        .device = config.device_id(device_),
        .datagram = !reliable,
        .unsolicited = rings.flags == driver::QpRequest::unsolicited_write,
        .send_entry_size = rings.send_ring_size / std::max(request.max_send_wr, 1U),
        .receive_descriptors = rings.receive_ring_size / std::uint32_t{sizeof(ReceiveDescriptor)},
        .capacity = {request.max_send_wr, request.max_recv_wr, request.max_send_sge, request.max_recv_sge,
                     request.max_inline_data},
        .domain = find(domains_, request.pd_handle),
        .send_cq = find(completion_queues_, request.send_cq_handle),
        .receive_cq = find(completion_queues_, request.recv_cq_handle)};
    check_rings(shape, rings);
    check_limit(usage().queue_pairs, config.max_qp, "queue pairs");

    auto made = std::make_unique<EmulatedQp>(file_, shape, open_wire());
    EmulatedQp& queue_pair = *(queue_pairs_[++last_handle_] = std::move(made));
    if (rings.service_level != 0)
        srd::log::info("queue pair ", queue_pair.wire().qpn(), " has service level ", +rings.service_level);
    command.reply(ib_uverbs_ex_create_qp_resp{
        .base = {last_handle_, queue_pair.wire().qpn(), request.max_send_wr, request.max_recv_wr,
                 request.max_send_sge, request.max_recv_sge, request.max_inline_data},
        .response_length = sizeof(ib_uverbs_ex_create_qp_resp)});
    command.driver_reply(driver::QpReply{.receive_ring_key = queue_pair.receive_ring().key(),
                                         .receive_ring_size = queue_pair.receive_ring().mapped_size(),
                                         .receive_doorbell_key = queue_pair.receive_ring().doorbell_key(),
                                         .send_doorbell_key = queue_pair.send_ring().doorbell_key(),
                                         .send_ring_key = queue_pair.send_ring().key()});
}

// The QPN is the wire's port. libefa finds a queue pair by the low bits of it, so those must differ.
std::unique_ptr<Wire> UserContext::open_wire() {
    const Config& config = Config::current();
    const unsigned slots = std::bit_ceil(config.max_qp);
    std::vector<bool> taken(slots);
    for (const auto& [handle, queue_pair] : queue_pairs_) taken[queue_pair->wire().qpn() % slots] = true;
    for (unsigned attempt = 0; attempt < 64 * slots; ++attempt) {
        // The lowest that is free, of a range that other launches are unlikely to use.
        const unsigned port = config.has(Quirk::reused_qpns) ? 10'000 + config.launch % 20'000 + attempt : 0;
        try {
            auto wire = std::make_unique<Wire>(nic_.poller(), config.device_id(device_),
                                               static_cast<std::uint16_t>(port));
            if (!taken[wire->qpn() % slots]) return wire;
        } catch (const srd::Error& error) {
            if (port == 0 || error.code() != EADDRINUSE) throw;
        }
    }
    refuse(ENOMEM, "no free UDP port makes a usable queue-pair number");
}

void UserContext::modify_qp(const Command& command) {
    const auto request = command.request<ib_uverbs_modify_qp>();
    find(queue_pairs_, request.qp_handle)->modify(request);
}

void UserContext::query_qp(const Command& command) {
    ib_uverbs_query_qp_resp reply{};
    command.expect_reply(sizeof reply);
    find(queue_pairs_, command.request<ib_uverbs_query_qp>().qp_handle)->describe(reply);
    command.reply(reply);
}

void UserContext::destroy_qp(const Command& command) {
    const std::uint32_t handle = command.request<ib_uverbs_destroy_qp>().qp_handle;
    nic_.drain(find(queue_pairs_, handle)->release_wire());
    queue_pairs_.erase(handle);
}

}  // namespace efasim
