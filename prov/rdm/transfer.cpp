#include "rdm/transfer.hpp"

#include "rdm/census.hpp"

namespace srd::rdm {
namespace {

// What one session pushes before the others, and the program, get a turn.
constexpr std::size_t bytes_per_turn = 2 * MiB;
// Pulls and offers take no credit. This is over twice the messages that an endpoint keeps waiting.
constexpr std::size_t max_unread_replies = 1 << 19;

}  // namespace

Transfer::Transfer(Transfers& transfers, const Report& report, const Buffers& buffers)
    : transfers_(transfers),
      report_(report),
      buffers_(buffers),
      long_wait_(channel().context(), report.length) {}

void Transfer::end(Status status) {
    if (!std::exchange(ending_, true) && status_ == Status::ok) status_ = status;
    Hook<InQueue>::unlink();
    if (transfers_.assembly_ == this) transfers_.assembly_ = nullptr;
    if (!transfers_.try_finish(*this)) transfers_.all_.push_front(*this);
}

bool Transfers::try_finish(Transfer& transfer) {
    if (transfer.copying_ > 0 || !transfer.settle()) return false;
    if (!channel_.can_reply()) {
        transfer.buffers_ = {};  // so that their region can close meanwhile
        return false;
    }
    transfer.tell_partner();
    transfer.finish(transfer.report_, transfer.status_);
    discard(transfer);
    return true;
}

void Transfers::settle() {
    for (Transfer& transfer : all_) {
        if (!transfer.ending_) return;
        try_finish(transfer);
    }
}

std::optional<Slice> Transfers::registered(Lease& lease, const Slice& memory, Rights rights) {
    const Link& link = channel_.link();
    Registrar* const registrar = link.registrar();
    // For a window, the program's registration has been found wanting.
    if (!registrar || (!rights.remote_read && memory.registration())) return memory;
    if (memory.accelerator()) return Slice{};
    if (!rights.remote_read && memory.size <= link.abilities().unregistered_rdma_size) return memory;
    const auto result = lease.acquire(*channel_.context().deferred, *registrar, memory.bytes(), rights);
    if (!result) channel_.wake();
    return result;
}

void Transfers::advance_all(List<Transfer, InQueue>& queue) {
    std::size_t budget = bytes_per_turn;
    while (!channel_.failed() && !queue.empty() && channel_.can_reply() && queue.front()->advance(budget))
        continue;
}

bool Transfers::on_segment(Bytes payload) {
    if (!assembly_) return false;
    assembly_->on_segment(payload);
    return true;
}

void Transfers::on_packet(const wire::Header& header, Bytes body) {
    if (header.kind == wire::Kind::data) {
        const auto data = wire::expect<wire::Data>(body);
        if (Transfer* sink = find(data.sink)) sink->on_data(data.offset, body);
    } else if (header.kind == wire::Kind::offer) {
        const auto offer = wire::expect<wire::Offer>(body);
        Transfer* sink = find(offer.sink);
        sink ? sink->on_offer(offer) : turn_down(offer.source);
    } else if (header.kind == wire::Kind::pull) {
        const auto pull = wire::expect<wire::Pull>(body);
        Transfer* source = find(pull.source);
        source ? source->on_pull(pull) : turn_down(pull.sink);
    } else if (header.kind == wire::Kind::written) {
        const auto written = wire::expect<wire::Written>(body);
        if (Transfer* sink = find(written.sink)) sink->on_written(written.length);
    } else if (Transfer* transfer = find(wire::expect<wire::Done>(body).transfer)) {
        transfer->on_done(Status{header.detail});
    }
}

// Null for one that has ended: packets for it may still be on their way.
Transfer* Transfers::find(PoolId id) {
    const TransferSlot* slot = table_.slots_.find(id);
    if (!slot) return nullptr;
    wire::require(&slot->get().transfers_ == this, "a packet names another peer's transfer");
    return slot->get().ending_ ? nullptr : &slot->get();
}

// Our side lost its buffers before it knew whom to tell.
void Transfers::turn_down(PoolId partner) {
    wire::require(channel_.unsent_replies() < max_unread_replies,
                  "the peer asks and does not read the answers");
    if (!channel_.context().closing) channel_.reply(wire::Done{partner}, Status::remote_access);
}

void Transfers::on_rdma_done(PoolId token, Status status) {
    Transfer& transfer = table_.slots_.find(token)->get();
    channel_.wake();  // the link has room for another
    if (!transfer.ending_) return transfer.on_rdma_done(status);
    transfer.copying_ = 0;
    try_finish(transfer);
}

bool Transfers::Table::revoke(const MemoryOwner& region) {
    by_region_.for_candidates(region, [&](Transfer& transfer) {
        if (!transfer.buffers_.belongs_to(region)) return;
        transfer.channel().context().activity.wake_soon();
        transfer.revoke();
    });
    bool free = true;
    by_region_.for_candidates(region,
                              [&](Transfer& transfer) { free &= !transfer.buffers_.belongs_to(region); });
    return free;
}

std::size_t Transfers::Table::trim() {
    by_region_.trim();
    return slots_.trim();
}

bool Transfers::abandon(std::uint64_t directions) {
    const auto has_buffers = [&](const Transfer& transfer) {
        return (transfer.report_.kind & directions) && !(transfer.report_.flags & FI_INJECT) &&
               transfer.buffers_.size() > 0;
    };
    for (Transfer& transfer : all_) {
        if (transfer.report_.kind & directions) transfer.report_.disown();
        if (has_buffers(transfer)) transfer.abandon();
    }
    return !all_.find(has_buffers);
}

void Transfers::begin_closing() {
    for (Transfer& transfer : all_) {
        if (!transfer.outlasts_close()) transfer.end(Status::flushed);
    }
}

void Transfers::end_all(Status status, bool link_failed) {
    for (Transfer& transfer : all_) {
        if (link_failed) transfer.copying_ = 0;
        transfer.end(status);
    }
}

void Transfers::describe(Census& census) {
    for (Transfer& transfer : all_) {
        if (!(transfer.report_.kind & (FI_REMOTE_READ | FI_REMOTE_WRITE)))
            census.add_operation(transfer.report_, transfer.waits_for(), transfer.seen_);
    }
}

}  // namespace srd::rdm
