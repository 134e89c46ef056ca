#include "rdm/rendezvous.hpp"

namespace srd::rdm {
namespace {

// Whether the peer's device would land a write as the program has been promised.
bool device_keeps(WriteOrder order, const Abilities& link, const RemoteRange& range) {
    if (order == WriteOrder::aligned_blocks) return link.orders_blocks;
    if (DeviceKey::names_accelerator(range.key)) return true;  // where copies keep no order either
    const std::size_t block = link.orders_blocks ? ordered_block_size : sizeof(std::uint64_t);
    return range.length > wire::max_ordered_write_size || range.length <= block - range.address % block;
}

}  // namespace

RdmaTransfer::Copy RdmaTransfer::copy(Direction direction, std::uint64_t window_start) {
    Link& link = channel().link();
    const Slice run = buffers_.slice_at(next_);
    const std::size_t most = link.shares(run) ? run.size : link.abilities().rdma_size;
    const auto local = transfers_.registered(lease_, run.first(std::min({run.size, end_ - next_, most})),
                                             {.local_write = direction == Direction::read});
    if (local && local->size == 0) return Copy::impossible;
    if (!local || !link.start({direction, *local, remote_, next_ - window_start, id()})) return Copy::later;
    Hook<InQueue>::unlink();
    copying_ = local->size;
    return Copy::started;
}

std::size_t RdmaTransfer::end_copy(Status status) {
    const std::size_t moved = status == Status::ok ? copying_ : 0;
    copying_ = 0;
    if (moved == 0) remote_ = {};
    next_ += moved;
    return moved;
}

bool RdmaTransfer::release_memory(Direction exposed_for) {
    if (exposed_ && (!channel().has_link() || channel().link().withdraw(exposed_, exposed_for)))
        exposed_ = {};
    // A window that its peer has finished with may stay open for the next transfer.
    Deferred* const deferred = channel().context().deferred;
    if (!exposed_ && (!lease_ || status_ == Status::ok || lease_.retire(*deferred))) {
        if (lease_) lease_.release(*deferred);
        return true;
    }
    channel().wake();
    return false;
}

bool Source::has_window(const Link& link, const Buffers& buffers) {
    const Slice memory = buffers.slice_at(0);
    return link.registrar() && link.abilities().rdma_read && memory.size == buffers.size() &&
           memory.is_registered() && memory.owner->registration->remote_read;
}

// Each packet would cost an accelerator's side a copy by the device, which takes as long as the read.
bool Source::is_long(const Link& link, const Buffers& buffers, std::size_t headers) {
    return buffers.size() >
               (link.abilities().slow_round_trips ? wire::max_eager_size : wire::usual_eager_size) ||
           (buffers.accelerator() && headers + buffers.size() > link.abilities().packet_size &&
            has_window(link, buffers));
}

std::optional<Slice> Source::prepare(Transfers& transfers, Lease& lease, const Buffers& buffers) {
    const Slice memory = buffers.slice_at(0);
    if (has_window(transfers.channel().link(), buffers)) return memory;
    if (memory.size == buffers.size() && transfers.channel().link().shares(memory)) return memory;
    const Abilities& link = transfers.channel().link().abilities();
    if (!link.rdma_read || memory.size < std::max<std::size_t>(buffers.size(), link.least_window_size) ||
        buffers.accelerator())
        return Slice{};
    return transfers.registered(lease, memory, {.remote_read = true});
}

const Window& Source::announce(const Slice& memory, Lease lease) {
    lease_ = std::move(lease);
    if (memory.size > 0) exposed_ = channel().link().expose(memory, Direction::read);
    return exposed_;
}

void Source::serve(PoolId sink) {
    partner_ = sink;
    stage_ = Stage::offering;
    transfers_.pushes().push_back(*this);
}

bool Source::advance(std::size_t& budget) {
    if (stage_ == Stage::offering) return offer();
    if (next_ < end_ && remote_ && channel().link().abilities().rdma_write) {
        if (const Copy result = copy(Direction::write, window_start_); result != Copy::impossible)
            return result == Copy::started;
    }
    const bool pushed = push(budget);
    if (packer_.take_loan())
        loan_ = channel().link().take_ticket(awaits_done_ ? Urgency::relaxed : Urgency::prompt);
    if (!pushed) return false;
    Hook<InQueue>::unlink();
    stage_ = awaits_done_ ? Stage::announced : Stage::delivering;
    if (status_ != Status::ok || !awaits_done_) end(status_);
    return true;
}

bool Source::offer() {
    const auto memory = is_long(channel().link(), buffers_, wire::Data::size())
                            ? prepare(transfers_, lease_, buffers_)
                            : Slice{};
    if (!memory) return false;
    awaits_done_ = bool(announce(*memory, std::move(lease_)));
    if (awaits_done_) {
        Hook<InQueue>::unlink();
        stage_ = Stage::announced;
        channel().reply(wire::Offer{partner_, id(), exposed_});
    } else {
        stage_ = Stage::pushing;
        end_ = length();
    }
    return true;
}

// False if the link is full, or the turn is over.
bool Source::push(std::size_t& budget) {
    Link& link = channel().link();
    while (next_ < end_) {
        if (budget == 0) {
            channel().wake();
            return false;
        }
        const bool small = wire::Data::size() + end_ - next_ <= guaranteed_packet_size;
        const auto [result, size, handover] =
            packer_.send(link, wire::Data{partner_, next_}, buffers_, next_, end_,
                         small ? Packer::Split::never : Packer::Split::allowed);
        budget -= std::min(budget, size);
        if (result == Packer::Result::no_room) return false;
        if (result == Packer::Result::unreadable) {
            status_ = Status::local_access;
            break;
        }
    }
    return true;
}

void Source::on_pull(const wire::Pull& pull) {
    wire::require(stage_ == Stage::announced && pull.begin <= pull.end && pull.end <= length(),
                  "a pull asks for what was not announced");
    partner_ = pull.sink;
    remote_ = buffers_.accelerator() ? Window{} : pull.window;
    window_start_ = next_ = pull.begin;
    end_ = pull.end;
    stage_ = Stage::pushing;
    transfers_.pushes().push_back(*this);
}

void Source::on_done(Status status) {
    partner_ = PoolId::none;
    end(status);
}

void Source::on_rdma_done(Status status) {
    if (const std::size_t moved = end_copy(status)) channel().reply(wire::Written{partner_, moved});
    if (next_ < end_)
        transfers_.pushes().push_front(*this);
    else
        stage_ = Stage::announced;
}

void Source::revoke() {
    stage_ = Stage::announced;  // no longer patient
    if (is_in_regions_window()) closing_region_ = buffers_.slice_at(0).owner->lifetime;
    end(Status::local_access);
}

// A region's own registration stays open, and only the end of the link keeps the peer from trusting what it
// reads.
void Source::abandon() {
    if (is_in_regions_window() && channel().has_link() && channel().link().registrar())
        channel().fail(Status::flushed);
    stage_ = Stage::announced;
    end(Status::local_access);
}

bool Source::settle() {
    Channel& to_peer = channel();
    // A closing endpoint hands nothing back until its devices are gone.
    if (loan_ && to_peer.has_link() && !to_peer.context().closing) {
        // Recalling may cost a copy, which is a waste when the ack is on its way.
        if (stage_ == Stage::delivering && !to_peer.failed()) {
            if (!to_peer.link().delivered(*loan_)) return false;
        } else if (!to_peer.link().recall(*loan_)) {
            to_peer.wake();
            return false;
        }
    }
    loan_.reset();
    if (!release_memory(Direction::read)) return false;
    if (closing_region_.expired()) return true;
    // A window that is the region's own registration shuts only with the region.
    buffers_ = {};
    to_peer.wake();
    return false;
}

// The sink says when it has finished. A source need only speak up when it gives up.
void Source::tell_partner() {
    if (partner_ != PoolId::none && status_ != Status::ok && status_ != Status::flushed)
        channel().reply(wire::Done{partner_}, wire::for_peer(status_));
}

fi_srd_wait Source::waits_for() const {
    return stage_ == Stage::pushing ? FI_SRD_WAIT_ROOM
           : report_.kind & FI_SEND ? FI_SRD_WAIT_RECEIVE
                                    : FI_SRD_WAIT_ANSWER;
}

void Sink::begin(PoolId source, const Window& window) {
    partner_ = source;
    remote_ = window;
    end_ = missing_;
    if (missing_ == 0) return end(Status::ok);
    transfers_.fetches().push_back(*this);
    transfers_.fetch();
}

bool Sink::advance(std::size_t&) {
    const Abilities& link = channel().link().abilities();
    const bool is_worth_reading = wanted() >= link.least_window_size || buffers_.slice_at(0).is_registered();
    const bool is_reachable = !buffers_.accelerator() || channel().link().registrar();
    if (!channel().link().shares(buffers_.slice_at(next_))) {
        if (!link.rdma_read || !is_worth_reading || !is_reachable) remote_ = {};
        if (!plan()) return false;
    }
    if (remote_) {
        if (const Copy result = copy(Direction::read); result != Copy::impossible)
            return result == Copy::started;
        remote_ = {};
    }
    Hook<InQueue>::unlink();
    // A source serves one pull at a time. If it has one, the end of that brings us back here.
    if (missing_ == end_ - next_) pull(next_, {});
    return true;
}

// Has the link choose a method, once. False if earlier fetches must end first.
bool Sink::plan() {
    if (!remote_ || method_ || wanted() <= wire::usual_eager_size) return true;
    Link& link = channel().link();
    method_ = link.begin_fetch(wanted());
    if (method_ == FetchMethod::push) remote_ = {};
    if (method_ == FetchMethod::halves) {
        const std::size_t half = round_up(end_ / 2, cache_line);
        const Slice second = buffers_.slice_at(half);
        if (second.size >= end_ - half) exposed_ = link.expose(second.first(end_ - half), Direction::write);
        if (exposed_) pull(half, exposed_);
    }
    return method_.has_value();
}

// Leaves the bytes from `begin` to `end_` to the source.
void Sink::pull(std::uint64_t begin, const Window& window) {
    channel().reply(wire::Pull{partner_, id(), begin, end_, window});
    staging_.begin_at(begin);
    end_ = begin;
}

void Sink::on_offer(const wire::Offer& offer) {
    wire::require(partner_ == PoolId::none && missing_ == length() && offer.source != PoolId::none,
                  "an offer answers no read");
    begin(offer.source, offer.window);
}

void Sink::on_data(std::uint64_t offset, Bytes payload) {
    check_asked(payload.size());
    wire::require(fits_within(offset, payload.size(), wanted()), "data lies outside its buffer");
    // It carries on after a failed copy, so that the transfer still ends on both sides.
    if (!staging_.write(buffers_, offset, payload, wanted())) status_ = Status::local_access;
    count_arrived(payload.size());
}

void Sink::on_written(std::uint64_t length) {
    check_asked(length);
    wire::require(bool(exposed_), "a write is reported where no window was open");
    count_arrived(length);
}

void Sink::on_done(Status status) {
    wire::require(status != Status::ok, "a transfer ended without its data");
    partner_ = PoolId::none;
    end(status);
}

void Sink::on_rdma_done(Status status) { count_arrived(end_copy(status)); }

void Sink::check_asked(std::uint64_t count) const {
    wire::require(count <= missing_ - (end_ - next_), "data came that was not asked for");
}

void Sink::count_arrived(std::uint64_t count) {
    missing_ -= count;
    if (missing_ == 0) return end(Status::ok);
    if (next_ == end_ || copying_ > 0) return;
    transfers_.fetches().push_front(*this);
    transfers_.fetch();
}

bool Sink::settle() {
    if (method_) {
        channel().link().end_fetch(*std::exchange(method_, std::nullopt), wanted());
        if (!transfers_.fetches().empty()) channel().wake();
    }
    return release_memory(Direction::write);
}

// Even at a close: the source may be closing too, and waiting to be rid of an inject.
void Sink::tell_partner() {
    const Status status = status_ == Status::flushed ? Status::no_destination : wire::for_peer(status_);
    if (partner_ != PoolId::none) channel().reply(wire::Done{partner_}, status);
}

std::optional<Rdma> DirectAccess::plan(const Abilities& link, const wire::Access& access,
                                       const Buffers& buffers, WriteOrder order) {
    if (!link.program_regions || access.kind == wire::Kind::atomic || access.ranges.size() != 1)
        return std::nullopt;
    const Slice local = buffers.slice_at(0);
    const std::optional<DeviceKey> key = DeviceKey::unwrap(access.ranges[0].key);
    if (!key || local.size == 0 || local.size != buffers.size() || local.size > link.rdma_size)
        return std::nullopt;

    const Window remote{access.ranges[0].address + key->displacement, key->own};
    Rdma rdma{Direction::read, local, remote, 0, PoolId::none, true};
    if (access.kind == wire::Kind::read) return link.rdma_read ? std::optional(rdma) : std::nullopt;
    if (!link.rdma_write || !device_keeps(order, link, access.ranges[0])) return std::nullopt;
    rdma.direction = Direction::write;
    if (access.flags & wire::has_data) {
        if (!link.write_with_immediate || access.data > UINT32_MAX) return std::nullopt;
        rdma.immediate = static_cast<std::uint32_t>(access.data);
    }
    return rdma;
}

bool DirectAccess::start(Rdma rdma, Lease& lease) {
    rdma.token = id();
    if (!channel().link().start(rdma)) return false;
    copying_ = rdma.local.size;
    lease_ = std::move(lease);
    return true;
}

}  // namespace srd::rdm
