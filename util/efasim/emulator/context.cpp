#include "context.hpp"

#include <rdma/ib_user_ioctl_cmds.h>

#include <bit>

#include "base/log.hpp"
#include "detours/verbs.hpp"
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

void check_rings(const QpShape& shape, const driver::QpRequest& rings) {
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
           command == IB_USER_VERBS_CMD_DESTROY_QP || command == method::destroy_counter;
}

// A method's attributes are numbered in order, those of the driver apart.
void query_counters(const Command& command) {
    const bool has_them = Config::current().has(Feature::counters);
    command.give_output(0, has_them ? limits::counters : 0);
    command.give_output(1, has_them ? UINT64_MAX : 0);
    command.give_output(2, has_them ? AttachedCounters::all_events : 0);
}

PinnedMemory pin_word(const method::Location& location) {
    constexpr std::size_t size = sizeof(std::uint64_t);
    if (location.length != size || location.address % size != 0)
        refuse(EINVAL, "a counter needs an aligned word");
    return location.type == method::Location::in_dma_buffer
               ? PinnedMemory::of_dma_buffer(location.descriptor, location.address, size)
               : PinnedMemory::of_program(location.address, size, true);
}

}  // namespace

UserContext::~UserContext() {
    for (const auto& [handle, queue_pair] : queue_pairs_) nic_.drain(queue_pair->release_wire());
}

void UserContext::publish() const {
    for (const auto& [handle, queue] : completion_queues_) queue->publish();
    if (!opening_.state().removed) return;
    for (const auto& [descriptor, channel] : channels_) channel->hang_up();
}

void UserContext::execute(const Command& command) {
    if (opening_.state().removed && !destroys(command.number())) refuse(EIO, "the device has been removed");
    opening_.count(Count::commands);
    const unsigned device = opening_.index();
    switch (command.number()) {
    case method::register_dma_buffer: return register_dma_buffer(command);
    case method::query_port_speed: return query_port_speed(command);
    case method::query_region: return query_region(command);
    case method::query_counters: return query_counters(command);
    case method::create_counter: return create_counter(command);
    case method::modify_counter: return modify_counter(command);
    case method::attach_counter: return attach_counter(command);
    case method::destroy_counter: return destroy_counter(command);
    case IB_USER_VERBS_CMD_GET_CONTEXT: return get_context(command);
    case IB_USER_VERBS_CMD_QUERY_DEVICE: return query_device(command, device);
    case extended(IB_USER_VERBS_EX_CMD_QUERY_DEVICE): return query_device_extended(command, device);
    case IB_USER_VERBS_CMD_QUERY_PORT: return query_port(command, is_down(Clock::now()));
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
    opening_.take(Resource::protection_domains, limits::protection_domains, "protection domains");
    domains_[++last_handle_] = std::make_shared<EmulatedPd>();
    command.reply(ib_uverbs_alloc_pd_resp{.pd_handle = last_handle_});
    command.driver_reply(driver::NumberReply{.number = static_cast<std::uint16_t>(last_handle_)});
}

void UserContext::deallocate_domain(const Command& command) {
    const std::uint32_t handle = command.request<ib_uverbs_dealloc_pd>().pd_handle;
    unused(find(domains_, handle));
    domains_.erase(handle);
    opening_.give_back(Resource::protection_domains);
}

void UserContext::register_region(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_reg_mr_resp));
    const auto request = command.request<ib_uverbs_reg_mr>();
    const std::uint32_t key =
        regions_.add(find(domains_, request.pd_handle), request, std::nullopt, nic_.locked_bytes());
    command.reply(ib_uverbs_reg_mr_resp{.mr_handle = key, .lkey = key, .rkey = key});
}

void UserContext::register_dma_buffer(const Command& command) {
    if (!Config::current().has(Feature::dma_buf)) refuse(EOPNOTSUPP, "this kernel registers no dma-buf");
    const ib_uverbs_reg_mr request{
        .start = command.value(method::dma_buffer::offset),
        .length = command.value(method::dma_buffer::length),
        .hca_va = command.value(method::dma_buffer::iova),
        .pd_handle = static_cast<std::uint32_t>(command.value(method::dma_buffer::pd_handle)),
        .access_flags = static_cast<std::uint32_t>(command.value(method::dma_buffer::access_flags))};
    const auto file = static_cast<int>(command.value(method::dma_buffer::fd));
    const std::uint32_t key =
        regions_.add(find(domains_, request.pd_handle), request, file, nic_.locked_bytes());
    command.give_handle(method::dma_buffer::handle, key);
    command.give_output(method::dma_buffer::resp_lkey, key);
    command.give_output(method::dma_buffer::resp_rkey, key);
}

// No interconnect is known to lead to any memory.
void UserContext::query_region(const Command& command) {
    regions_.domain_of(static_cast<std::uint32_t>(command.value(method::of_driver)));
    command.give_output(method::of_driver + 1, std::uint16_t{0});
}

void UserContext::deregister_region(const Command& command) {
    regions_.remove(command.request<ib_uverbs_dereg_mr>().mr_handle);
}

void UserContext::create_address_handle(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_create_ah_resp));
    const auto request = command.request<ib_uverbs_create_ah>();
    const Domain& domain = find(domains_, request.pd_handle);
    if (request.attr.port_num != 1) refuse(EINVAL, "the only port is 1");
    const std::optional<DeviceId> peer = device_of(std::to_array(request.attr.grh.dgid));
    if (!peer || !request.attr.is_global) refuse(EINVAL, "no emulated device has that GID");
    if (domain->handle_for(*peer) == no_address_handle)
        opening_.take(Resource::address_handles, Config::current().max_ah, "address handles");
    address_handles_[++last_handle_] = {domain, *peer};
    command.driver_reply(driver::NumberReply{.number = domain->hold_peer(*peer)});
    command.reply(ib_uverbs_create_ah_resp{.ah_handle = last_handle_});
}

void UserContext::destroy_address_handle(const Command& command) {
    const std::uint32_t handle = command.request<ib_uverbs_destroy_ah>().ah_handle;
    const AddressHandle& address = find(address_handles_, handle);
    if (address.domain->release_peer(address.peer)) {
        opening_.give_back(Resource::address_handles);
        for (const auto& [qp_handle, queue_pair] : queue_pairs_) {
            if (&queue_pair->domain() == address.domain.get())
                queue_pair->wire().initiator().flush(address.peer);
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

    const auto queue = std::make_shared<EmulatedCq>(
        file_, EmulatedCq::Shape{request.cqe, ring.entry_size, with_source_gid},
        request.comp_channel < 0 ? nullptr : find(channels_, request.comp_channel), request.user_handle);
    opening_.take(Resource::completion_queues, limits::completion_queues, "completion queues");
    completion_queues_[++last_handle_] = queue;
    command.reply(ib_uverbs_ex_create_cq_resp{.base = {.cq_handle = last_handle_, .cqe = request.cqe},
                                              .response_length = sizeof(ib_uverbs_ex_create_cq_resp)});
    command.driver_reply(driver::CqReply{.has_doorbell = has_events,
                                         .ring_key = queue->ring().key(),
                                         .ring_size = queue->ring().mapped_size(),
                                         .number = last_handle_ & UINT16_MAX,
                                         .doorbell_offset = MappedRing::doorbell_offset,
                                         .doorbell_key = queue->ring().doorbell_key()});
}

void UserContext::destroy_cq(const Command& command) {
    command.expect_reply(sizeof(ib_uverbs_destroy_cq_resp));
    const std::uint32_t handle = command.request<ib_uverbs_destroy_cq>().cq_handle;
    const std::uint32_t events = unused(find(completion_queues_, handle)).stop_events();
    completion_queues_.erase(handle);
    opening_.give_back(Resource::completion_queues);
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
    const bool has_unsolicited = config.generation == rdma_write && config.has(Feature::unsolicited_write);
    if (rings.flags & ~(has_unsolicited ? driver::QpRequest::unsolicited_write : 0))
        refuse(EOPNOTSUPP, "this generation lacks queue-pair flags ", rings.flags);

    QpShape shape{.opening = opening_,
                  .datagram = !reliable,
                  .unsolicited = rings.flags == driver::QpRequest::unsolicited_write,
                  .send_entry_size = rings.send_ring_size / std::max(request.max_send_wr, 1U),
                  .receive_descriptors = rings.receive_ring_size / std::uint32_t{sizeof(ReceiveDescriptor)},
                  .capacity = {request.max_send_wr, request.max_recv_wr, request.max_send_sge,
                               request.max_recv_sge, request.max_inline_data},
                  .domain = find(domains_, request.pd_handle),
                  .send_cq = find(completion_queues_, request.send_cq_handle),
                  .receive_cq = find(completion_queues_, request.recv_cq_handle)};
    check_rings(shape, rings);

    std::unique_ptr<Wire> wire = open_wire();
    shape.qpn = wire->qpn();
    auto made = std::make_unique<EmulatedQp>(file_, shape, std::move(wire), request.user_handle);
    opening_.take(Resource::queue_pairs, config.max_qp, "queue pairs");
    EmulatedQp& queue_pair = *(queue_pairs_[++last_handle_] = std::move(made));
    if (rings.service_level != 0)
        srd::log::info("queue pair ", queue_pair.wire().qpn(), " has service level ", +rings.service_level);
    command.reply(ib_uverbs_ex_create_qp_resp{
        .base = {last_handle_, queue_pair.wire().qpn(), request.max_send_wr, request.max_recv_wr,
                 request.max_send_sge, request.max_recv_sge, request.max_inline_data},
        .response_length = sizeof(ib_uverbs_ex_create_qp_resp)});
    command.driver_reply(driver::QpReply{.receive_doorbell_offset = MappedRing::doorbell_offset,
                                         .send_doorbell_offset = MappedRing::doorbell_offset,
                                         .receive_ring_key = queue_pair.receive_ring().key(),
                                         .receive_ring_size = queue_pair.receive_ring().mapped_size(),
                                         .receive_doorbell_key = queue_pair.receive_ring().doorbell_key(),
                                         .send_doorbell_key = queue_pair.send_ring().doorbell_key(),
                                         .send_ring_key = queue_pair.send_ring().key()});
}

// The lowest number that is free. libefa finds a queue pair by the low bits of it, so those must differ.
std::unique_ptr<Wire> UserContext::open_wire() {
    const unsigned slots = std::bit_ceil(Config::current().max_qp);
    std::vector<bool> taken(slots);
    for (const auto& [handle, queue_pair] : queue_pairs_) taken[queue_pair->wire().qpn() % slots] = true;
    for (std::uint16_t qpn = 0; qpn < limits::queue_pair_numbers; ++qpn) {
        try {
            if (!taken[qpn % slots])
                return std::make_unique<Wire>(nic_.poller(), opening_.id(), opening_.state(), qpn);
        } catch (const srd::Error& error) {
            if (error.code() != EADDRINUSE) throw;
        }
    }
    refuse(ENOMEM, "all queue pairs are in use");
}

void UserContext::modify_qp(const Command& command) {
    const auto request = command.request<ib_uverbs_modify_qp>();
    EmulatedQp& queue_pair = *find(queue_pairs_, request.qp_handle);
    queue_pair.modify(request);
    // By now libefa has filled in its objects.
    detour_verbs(queue_pair.program_object(), request.qp_handle);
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
    opening_.give_back(Resource::queue_pairs);
}

void UserContext::create_counter(const Command& command) {
    if (!Config::current().has(Feature::counters))
        refuse(EOPNOTSUPP, "this device has no completion counters");
    if (counters_.size() >= limits::counters) refuse(ENOMEM, "all completion counters are in use");
    auto counter =
        std::make_shared<EmulatedCounter>(pin_word(command.input<method::Location>(method::of_driver)),
                                          pin_word(command.input<method::Location>(method::of_driver + 1)));
    command.give_handle(0, ++last_handle_);
    counters_[last_handle_] = std::move(counter);
}

void UserContext::modify_counter(const Command& command) {
    EmulatedCounter& counter = *find(counters_, static_cast<std::uint32_t>(command.value(0)));
    const auto entry = command.value(1) == 0 ? EmulatedCounter::completions : EmulatedCounter::errors;
    const bool sets = command.value(2) == 0;
    sets ? counter.set(entry, command.value(3)) : counter.add(entry, command.value(3));
}

void UserContext::attach_counter(const Command& command) {
    find(queue_pairs_, static_cast<std::uint32_t>(command.value(0)))
        ->attach(find(counters_, static_cast<std::uint32_t>(command.value(1))),
                 command.input<std::uint32_t>(2));
}

void UserContext::destroy_counter(const Command& command) {
    const auto handle = static_cast<std::uint32_t>(command.value(0));
    unused(find(counters_, handle));
    counters_.erase(handle);
}

}  // namespace efasim
