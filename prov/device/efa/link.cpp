#include "device/efa/link.hpp"

#include "base/log.hpp"

namespace srd::efa {
namespace {

// The most that a message with a tag or data has before its payload, once it is shortened.
constexpr std::size_t usual_header_size = 16;
// The window of a registration whose key happens to be 0 must still be one.
constexpr std::uint64_t window_mark = 1ULL << 32;
constexpr Duration offer_interval = 2ms;
// What a link may have in flight whatever others have, and all that it may while its peer is not ready.
constexpr std::size_t small_share = 32;

// An immediate must be raised, and a window holds its message only while the link lasts at its owner.
bool needs_pledge(const Rdma& rdma) {
    return rdma.immediate || (rdma.direction == Direction::read && !rdma.program_region);
}

}  // namespace

EfaLink::EfaLink(LinkId id, EfaLinkContext& shared, const Address& peer)
    : shared_(shared), id_(id), named_as_(id), peer_(peer) {
    if (shared.context.datagrams) {
        state_ = State::up;
        abilities_ = {.packet_size = shared.queues.packet_size() - sizeof(EfaHeader) - sizeof(Greeting),
                      .lossy = true};
    }
    try {
        address_handle_ = shared.device.domain().address_handle(peer.gid);
    } catch (const Error& error) {
        log::warn(error.what());
        fail(Status::invalid_ah);
    }
}

// Busy links leave a quarter of the queue for small shares. Those shrink with what is free, so that many
// stuck peers together still leave some.
bool EfaLink::has_room() const {
    const std::size_t used = std::max(in_flight_, unended_rdma_), free = shared_.queues.free_count();
    const std::size_t depth = shared_.queues.send_depth();
    return state_ == State::up && !held_back_ && (!owed_ || own_in_flight_) &&
           (used < small_share ? 4 * in_flight_ < free : postponed_ == 0 && used < depth && 4 * free > depth);
}

Work* EfaLink::next_work() {
    if (Work* const work = has_room() ? shared_.queues.next_free() : nullptr) return work;
    blocked_ = true;
    wait_for_work();
    return nullptr;
}

void EfaLink::wait_for_work() {
    if (!shared_.queues.next_free() && !Hook<>::linked()) shared_.starved.push_back(*this);
}

void EfaLink::stage(Work& work) {
    work.link = this;
    work.address_handle = address_handle_->get();
    work.qpn = work.rdma && work.rdma->program_region ? region_qpn_ : peer_.qpn;
    work.qkey = peer_.qkey;
    ++in_flight_;
    shared_.queues.stage(work);
}

// Gives their size.
std::size_t EfaLink::write_headers(Work& work, EfaKind kind) {
    work.kind = kind;
    // Most packets have no news of pledges, and are then short enough to go inline.
    if (kind == EfaKind::data && !pledge_.has_news() && !trust_.wants_round()) return work.size = 0;
    MutableBytes output = work.buffer;
    EfaHeader header{wire_version, kind,      static_cast<std::uint16_t>(status_),
                     peer_id_,     named_as_, shared_.address.qkey};
    if (kind != EfaKind::close && kind != EfaKind::datagram)
        header.status = static_cast<std::uint16_t>(pledge_.echo() << 8 | trust_.round());
    put(output, header);
    if (kind == EfaKind::notice) put(output, make_notice());
    if (kind == EfaKind::datagram) put(output, shared_.greeter.greeting_for(peer_));
    if (kind == EfaKind::close) put(output, std::uint32_t{shared_.context.protocol_version});
    if (kind == EfaKind::hello || kind == EfaKind::welcome) {
        put(output, shared_.greeter.sign(kind == EfaKind::hello ? GreetingKind::hello : GreetingKind::welcome,
                                         peer_, own_parameters(), bytes_of(EfaBinding{header, peer_})));
    }
    return work.size = work.buffer.size() - output.size();
}

MutableBytes EfaLink::make_room(std::size_t, std::size_t most, std::uintptr_t) {
    Work* work = next_work();
    if (!work) return {};
    const std::size_t headers = write_headers(*work, abilities_.lossy ? EfaKind::datagram : EfaKind::data);
    return work->buffer.subspan(headers, std::min(most, abilities_.packet_size));
}

Handover EfaLink::commit(std::size_t size) {
    ++shared_.context.stats.efa_packets_sent;
    stage_packet(*shared_.queues.next_free(), size);
    return Handover::staged;
}

// What goes inline is copied in any case.
bool EfaLink::borrows(const Slice& payload) const {
    const DeviceInfo& info = shared_.device.info();
    return (payload.accelerator() || usual_header_size + payload.size > info.inline_size) &&
           info.scatter_entries > 1 && payload.is_registered();
}

void EfaLink::gather(std::size_t headers, const Slice& payload) {
    if (payload.size > 0) {
        Work& work = *shared_.queues.next_free();
        work.payload = payload;
        work.registration = payload.registration();
        borrowing_.push_back(work);
        ++shared_.context.stats.efa_packets_gathered;
    }
    commit(headers);
}

// Posted work cannot be taken back, but it leaves the device after one try.
bool EfaLink::recall(Ticket ticket) {
    return borrowing_.empty() || borrowing_.front()->number >= static_cast<std::uint64_t>(ticket);
}

Ticket EfaLink::take_ticket(Urgency) {
    if (std::exchange(awaited_, sent_) <= delivered_ && in_doubt()) shared_.changed.push_back(*this);
    return Ticket{sent_};
}

// A receiver may stay unready for long, and whoever wants the payload back should not wait for that.
bool EfaLink::on_postponed(Work& work) {
    if (state_ == State::ended && (work.rdma || work.kind != EfaKind::close)) return false;
    postponed_ += work.waited == 0s;
    if (work.payload.size == 0 || !work.payload.read(work.buffer.subspan(work.size, work.payload.size)))
        return true;
    work.size += std::exchange(work.payload, {}).size;
    work.registration.reset();
    borrowing_.remove(work);
    advanced_ = true;
    shared_.changed.push_back(*this);
    return true;
}

void EfaLink::stage_packet(Work& work, std::size_t size) {
    if (work.size == 0) work.skipped = work.label.emplace(peer_id_).shorten(work.buffer.first(size));
    work.size += size;
    work.number = sent_++;
    unacked_.push_back(work);
    stage(work);
}

// Nothing asks for a window to write through: a read by the device takes no CPU from either side.
Window EfaLink::expose(const Slice& memory, Direction direction) {
    const SharedRegistration registration = memory.registration();
    if (direction != Direction::read || !abilities_.rdma_read || !registration) return {};
    return {registration->device_address(memory.start), window_mark | registration->remote_key};
}

bool EfaLink::start(const Rdma& rdma) {
    const bool unsolicited = rdma.immediate && shared_.queues.unsolicited_writes() > 0;
    if (unsolicited && !allowance_.left()) {
        ask_for_writes();
        return false;
    }
    Work* work = next_work();
    if (!work) return false;
    if (unsolicited) allowance_.spend();
    work->registration = rdma.local.registration();
    if (!work->registration && rdma.local.size > work->buffer.size())
        work->refusal = Status::local_access;
    else if (!work->registration && rdma.direction == Direction::write)
        copy_bytes(work->buffer.data(), rdma.local.start, rdma.local.size);
    try {
        if (needs_pledge(rdma)) doubted_rdma_.reserve(std::bit_ceil(unended_rdma_ + 1));
    } catch (const std::bad_alloc&) {
        work->refusal = Status::internal_error;
    }
    work->rdma = rdma;
    ++unended_rdma_;
    stage(*work);
    return true;
}

void EfaLink::on_completion(Work& work, Status status) {
    --in_flight_;
    postponed_ -= work.waited > 0s;
    shared_.changed.push_back(*this);
    if (work.rdma) return on_rdma_completion(work, status);
    borrowing_.remove(work);
    unacked_.remove(work);
    const EfaKind kind = work.kind;
    const bool own = kind != EfaKind::data && kind != EfaKind::datagram;
    if (own) own_in_flight_ = false;
    // The protocol takes an advance for a sign of life, which our own questions must not give.
    advanced_ |= !own || kind == EfaKind::welcome;
    if (status != Status::ok && !abilities_.lossy) {
        first_lost_ = std::min(first_lost_, work.number);
        if (status == Status::no_destination) return cut_off(status);
        // The peer would otherwise wait for the lost packet.
        const bool silent = status == Status::unreachable || status == Status::unresponsive;
        if (established() && !silent) owed_ = EfaKind::close;
        return fail(status);
    }

    acked_ = std::min(first_lost_, unacked_.empty() ? sent_ : unacked_.front()->number);
    if (kind == EfaKind::data) acked_at_ = shared_.queues.read_at();
    confirm();
    if (state_ == State::welcoming) state_ = State::up;
}

void EfaLink::confirm() {
    if (delivered_ == acked_ || !trust_.covers(acked_at_)) return;
    advanced_ |= delivered_ < awaited_;
    delivered_ = acked_;
    shared_.changed.push_back(*this);
}

void EfaLink::on_rdma_completion(Work& work, Status status) {
    if (!owner) return;
    const Rdma& rdma = *work.rdma;
    const bool reading = rdma.direction == Direction::read;
    if (status == Status::ok) {
        if (reading && !work.registration) copy_bytes(rdma.local.start, work.buffer.data(), rdma.local.size);
        ++(reading ? shared_.context.stats.efa_rdma_reads : shared_.context.stats.efa_rdma_writes);
    }
    work.registration.reset();
    if (rdma.immediate && shared_.queues.unsolicited_writes() > 0) {
        allowance_.on_ended();
        ask_for_writes();
    }
    if (status == Status::ok && needs_pledge(rdma)) {
        acked_at_ = shared_.queues.read_at();
        if (!trust_.covers(acked_at_)) return doubted_rdma_.push_back(rdma.token);
    }
    const bool not_retried = status == Status::receiver_not_ready && state_ == State::ended;
    end_rdma(rdma.token, not_retried ? status_ : status);
}

void EfaLink::end_rdma(PoolId token, Status status) {
    --unended_rdma_;
    advanced_ = true;
    shared_.context.events.on_rdma_done(*this, token, status);
}

void EfaLink::on_arrival(const Received& received) {
    if (offer(received) || abilities_.lossy) return;
    Shelved* const shelved = shared_.shelf.put(received);
    if (!shelved) {
        ++shared_.context.stats.efa_bad_packets;
        return;
    }
    if (refused_.empty()) {
        offer_at_ = Clock::now() + offer_interval;
        owe_notice();
    }
    if (shelved->in_receive_buffer) shared_.queues.withhold_buffer();
    refused_.push_back(*shelved);
}

bool EfaLink::offer(const Received& received) {
    LinkEvents& events = shared_.context.events;
    if (received.immediate) return events.on_immediate(*this, *received.immediate);
    const bool taken = events.on_packet(*this, received.packet);
    shared_.context.stats.efa_packets_received += taken;
    return taken;
}

// All of them, since the one that needs no memory may be the last.
void EfaLink::offer_refused() {
    if (refused_.empty() || (owner && Clock::now() < offer_at_)) return;
    for (Shelved& shelved : refused_) {
        if (!owner || offer(shelved.received)) unshelve(shelved);
    }
    offer_at_ = refused_.empty() ? never : Clock::now() + offer_interval;
    if (refused_.empty() && established()) owe_notice();
}

void EfaLink::unshelve(Shelved& shelved) {
    if (shelved.in_receive_buffer) shared_.queues.give_back(shelved.received.buffer);
    shared_.shelf.remove(shelved);
}

}  // namespace srd::efa
