// Work that the device does by RDMA: a program's RMA whole, or parts of a transfer.
#include "rdm/endpoint.hpp"

namespace srd::rdm {

// The request that does all of an RMA without the target's help, if there is one.
std::optional<Rdma> Endpoint::as_direct_rdma(const Channel& channel, Operation& operation) {
    const Abilities& link = channel.link->abilities();
    if (!link.program_regions || (operation.role != Role::read && operation.role != Role::write))
        return std::nullopt;
    const Request& request = operation.request;
    const MutableBytes local = request.buffers.contiguous_at(0);
    if (operation.ranges.size() != 1 || local.empty() || local.size() != operation.length ||
        local.size() > link.rdma_size)
        return std::nullopt;
    const std::optional<std::uint32_t> key = DeviceKey::unwrap(operation.ranges[0].key);
    if (!key) return std::nullopt;

    Rdma rdma{Direction::read,
              Slice::of(local),
              {operation.ranges[0].address, *key},
              0,
              operations_.id_of(operation),
              true};
    if (request.buffers.accelerator()) {
        const MemoryOwner* owner = request.buffers.run_at(0).owner;
        if (!owner || !owner->registration) return std::nullopt;
        rdma.local.owner = owner;
    }
    if (operation.role == Role::read) return link.rdma_read ? std::optional(rdma) : std::nullopt;
    // The bytes of a small write must land in order, which a device does not promise.
    if (!link.rdma_write || local.size() <= wire::max_ordered_write_size) return std::nullopt;
    rdma.direction = Direction::write;
    if (request.flags & FI_REMOTE_CQ_DATA) {
        if (!link.write_with_immediate || request.data > UINT32_MAX) return std::nullopt;
        rdma.immediate = static_cast<std::uint32_t>(request.data);
    }
    return rdma;
}

// The operation leaves its queue until the RDMA is done. False if the link is full.
bool Endpoint::start_rdma(Channel& channel, Operation& operation, const Rdma& rdma) {
    if (!channel.link->start(rdma)) return false;
    operation.Hook<Queued>::unlink();
    operation.copying = rdma.local.size;
    ++channel.copies;
    return true;
}

bool Endpoint::start_next_copy(Channel& channel, Operation& operation) {
    const MutableBytes run = operation.request.buffers.contiguous_at(operation.next);
    const std::size_t size =
        std::min({run.size(), operation.end - operation.next, channel.link->abilities().rdma_size});
    return start_rdma(
        channel, operation,
        {operation.is_source() ? Direction::write : Direction::read, Slice::of(run.first(size)),
         operation.remote, operation.next - operation.remote_start, operations_.id_of(operation)});
}

void Endpoint::on_rdma_done(Link& link, PoolId token, Status status) {
    Channel& channel = *static_cast<Channel*>(link.owner);
    Operation& operation = *operations_.find(token);
    const std::size_t size = std::exchange(operation.copying, 0);
    --channel.copies;
    channel.heard |= status == Status::ok && !link.abilities().rdma_takes_cpu;
    mark_busy(channel);
    if (operation.ending) return finish(operation, operation.status);
    if (operation.stage == Stage::direct) return finish(operation, status);

    // Whatever went wrong, packets can carry the rest, or else the peer will tell us why not.
    const std::size_t moved = status == Status::ok ? size : 0;
    if (moved == 0) operation.remote = {};
    operation.next += moved;
    if (operation.is_source()) {
        if (moved > 0) reply(channel, {wire::Kind::written}, wire::Written{operation.partner, moved});
        if (operation.next < operation.end)
            channel.pushes.push_front(operation);
        else
            operation.stage = Stage::announced;
        pump(channel);
    } else {
        operation.missing -= moved;
        advance_sink(channel, operation);
    }
}

void Endpoint::on_immediate(Link& link, std::uint32_t immediate, std::size_t length) {
    const Request write{.kind = FI_RMA | FI_REMOTE_WRITE, .flags = FI_REMOTE_CQ_DATA, .data = immediate};
    reporter_.served(write, length, static_cast<Channel*>(link.owner)->peer);
}

}  // namespace srd::rdm
