#include "device/efa/link.hpp"

#include "base/log.hpp"

namespace srd::efa {
namespace {

// A share of the send queue, so that one stuck peer leaves the others room. With a close, it fits in a
// bitmap.
constexpr std::size_t max_in_flight = 32;
// Below this, a copy costs less than a second read by the device.
constexpr std::size_t min_borrowed_size = 2 * KiB;
constexpr std::uint32_t first_generation = 0xefa0;
// A rendezvous registers each piece in turn, so this also bounds what one request pins.
constexpr std::size_t max_rdma_size = 1024 * MiB;
// The window of a registration whose key happens to be 0 must still be one.
constexpr std::uint64_t window_mark = 1ULL << 32;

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
    } catch (const std::exception& error) {
        log::warn(error.what());
        fail(Status::invalid_ah);
    }
}

Work* EfaLink::next_work() {
    if (in_flight_ >= max_in_flight || (state_ == State::up && sent_ - delivered_ >= max_in_flight))
        return nullptr;
    Work* work = shared_.queues.next_free();
    if (!work && !linked()) shared_.starved.push_back(*this);
    return work;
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
std::size_t EfaLink::write_headers(Work& work, EfaKind kind) const {
    MutableBytes output = work.buffer;
    const EfaHeader header{wire_version, kind,      static_cast<std::uint16_t>(status_),
                           peer_id_,     named_as_, shared_.address.qkey};
    put(output, header);
    if (kind == EfaKind::datagram) put(output, shared_.greeter.greeting_for(peer_));
    if (kind == EfaKind::close) put(output, std::uint32_t{shared_.context.protocol_version});
    if (kind == EfaKind::hello || kind == EfaKind::welcome) {
        put(output, shared_.greeter.sign(kind == EfaKind::hello ? GreetingKind::hello : GreetingKind::welcome,
                                         peer_, own_parameters(), bytes_of(EfaBinding{header, peer_})));
    }
    return work.size = work.buffer.size() - output.size();
}

MutableBytes EfaLink::make_room(std::size_t, std::size_t most, std::uintptr_t) {
    Work* work = state_ == State::up ? next_work() : nullptr;
    if (!work) return {};
    const std::size_t headers = write_headers(*work, abilities_.lossy ? EfaKind::datagram : EfaKind::data);
    return work->buffer.subspan(headers, std::min(most, abilities_.packet_size));
}

Handover EfaLink::commit(std::size_t size) {
    ++shared_.context.stats.efa_packets_sent;
    stage_packet(*shared_.queues.next_free(), size);
    return Handover::staged;
}

bool EfaLink::borrows(const Slice& payload) const {
    return payload.size >= min_borrowed_size && shared_.device.info().scatter_entries > 1 &&
           !payload.accelerator() && payload.registration();
}

void EfaLink::gather(std::size_t headers, const Slice& payload) {
    if (payload.size > 0) {
        Work& work = *shared_.queues.next_free();
        work.payload = payload.bytes();
        work.registration = payload.registration();
        borrowing_ |= bit_of(sent_);
        ++shared_.context.stats.efa_packets_gathered;
    }
    commit(headers);
}

// Posted work cannot be taken back, but it leaves the device after one try.
bool EfaLink::recall(Ticket ticket) {
    return delivered(ticket) || (borrowing_ & (bit_of(static_cast<std::uint64_t>(ticket)) - 1)) == 0;
}

// A receiver may stay unready for long, and whoever wants the payload back should not wait for that.
void EfaLink::on_postponed(Work& work) {
    if (work.payload.empty()) return;
    copy_bytes(work.buffer.data() + work.size, work.payload.data(), work.payload.size());
    work.size += std::exchange(work.payload, {}).size();
    work.registration.reset();
    borrowing_ &= ~bit_of(work.number);
    shared_.changed.push_back(*this);
}

void EfaLink::stage_packet(Work& work, std::size_t size) {
    work.size += size;
    work.number = sent_++;
    stage(work);
}

// Nothing asks for a window to write through: a read by the device takes no CPU from either side.
Window EfaLink::expose(const Slice& memory, Direction direction) {
    const SharedRegistration registration = memory.registration();
    if (direction != Direction::read || !abilities_.rdma_read || !registration) return {};
    return {reinterpret_cast<std::uint64_t>(memory.start), window_mark | registration->remote_key};
}

bool EfaLink::start(const Rdma& rdma) {
    Work* work = state_ == State::up ? next_work() : nullptr;
    if (!work) return false;
    work->registration = rdma.local.registration();
    if (!work->registration && rdma.local.size > work->buffer.size())
        work->refusal = Status::local_access;
    else if (!work->registration && rdma.direction == Direction::write)
        copy_bytes(work->buffer.data(), rdma.local.start, rdma.local.size);
    work->rdma = rdma;
    ++rdma_in_flight_;
    stage(*work);
    return true;
}

void EfaLink::start_connecting() {
    if (state_ != State::connecting) return;
    owed_ = EfaKind::hello;
    send_owed();
}

void EfaLink::accept(const EfaHeader& hello, const EfaParameters& theirs) {
    peer_id_ = hello.from;
    if (state_ == State::ended) return;
    state_ = State::welcoming;
    agree_on_abilities(theirs);
    owed_ = EfaKind::welcome;
    send_owed();
}

void EfaLink::turn_away(const EfaHeader& cause, Status status) {
    named_as_ = cause.to;
    peer_id_ = cause.from;
    close(status);
}

void EfaLink::send_owed() {
    Work* work = owed_ ? next_work() : nullptr;
    if (!work) return;
    write_headers(*work, *std::exchange(owed_, std::nullopt));
    stage_packet(*work, 0);
}

EfaParameters EfaLink::own_parameters() const {
    EfaDevice& device = shared_.device;
    const DeviceInfo& info = device.info();
    return {.packet_size = static_cast<std::uint32_t>(shared_.queues.packet_size()),
            .part_id = info.part_id,
            .rdma_size = static_cast<std::uint32_t>(std::min(info.rdma_size, max_rdma_size)),
            .region_qpn = shared_.queues.region_qpn(),
            .flags = static_cast<std::uint16_t>(
                (info.rdma_read ? EfaParameters::reads : 0) | (info.rdma_write ? EfaParameters::writes : 0) |
                (device.region_registrar() ? EfaParameters::serves_regions : 0) |
                (device.strict_domain() ? 0 : EfaParameters::takes_immediates))};
}

void EfaLink::agree_on_abilities(const EfaParameters& theirs) {
    const EfaParameters ours = own_parameters();
    const std::size_t packet_size = std::min(ours.packet_size, theirs.packet_size);
    // The first generation does RDMA only with its own kind.
    const bool compatible =
        (ours.part_id == first_generation) == (theirs.part_id == first_generation) && theirs.rdma_size > 0;
    const unsigned common = compatible ? ours.flags & theirs.flags : 0;
    region_qpn_ = theirs.region_qpn;
    abilities_ = {
        .packet_size = std::max(packet_size, guaranteed_packet_size + sizeof(EfaHeader)) - sizeof(EfaHeader),
        .rdma_read = (common & EfaParameters::reads) != 0,
        .rdma_write = (common & EfaParameters::writes) != 0,
        .write_with_immediate =
            (common & EfaParameters::writes) && (theirs.flags & EfaParameters::takes_immediates),
        .rdma_size = std::min(ours.rdma_size, theirs.rdma_size),
        .unregistered_rdma_size = static_cast<std::uint32_t>(shared_.queues.packet_size()),
        .program_regions = (theirs.flags & EfaParameters::serves_regions) != 0,
    };
}

bool EfaLink::on_welcome(const EfaHeader& header, Bytes body) {
    const auto welcome = EfaGreeting::parse(body, Transport::efa);
    const Status status = welcome ? shared_.greeter.verify(GreetingKind::welcome, *welcome,
                                                           bytes_of(EfaBinding{header, shared_.address}))
                                  : Status::bad_response;
    if (status != Status::ok) {
        fail(status);
        return false;
    }
    peer_id_ = header.from;
    agree_on_abilities(welcome->parameters);
    state_ = State::up;
    shared_.changed.push_back(*this);
    return true;
}

void EfaLink::on_close(const EfaHeader& header, Bytes body) {
    const Status status = status_from_peer(Status{header.status});
    if (status == Status::feature_mismatch)
        shared_.greeter.report_versions(peer_.place(), header.version, take<std::uint32_t>(body).value_or(0));
    fail(status);
}

void EfaLink::on_data(Bytes packet) {
    ++shared_.context.stats.efa_packets_received;
    shared_.context.events.on_packet(*this, packet);
}

void EfaLink::on_completion(Work& work, Status status) {
    --in_flight_;
    shared_.changed.push_back(*this);
    if (work.rdma) return on_rdma_completion(work, status);
    borrowing_ &= ~bit_of(work.number);
    if (status != Status::ok && !abilities_.lossy) {
        const bool peer_is_gone = status == Status::no_destination || status == Status::unreachable ||
                                  status == Status::unresponsive;
        // The peer would otherwise wait for the lost packet.
        if (state_ != State::ended && !peer_is_gone && peer_id_ != LinkId::none) owed_ = EfaKind::close;

        return fail(status);
    }

    delivered_beyond_ |= bit_of(work.number);
    const int count = std::countr_one(delivered_beyond_);
    delivered_ += count;
    delivered_beyond_ >>= count;
    borrowing_ >>= count;
    if (state_ == State::welcoming) state_ = State::up;
}

void EfaLink::on_rdma_completion(Work& work, Status status) {
    --rdma_in_flight_;
    if (!owner) return;
    const Rdma& rdma = *work.rdma;
    const bool reading = rdma.direction == Direction::read;
    if (status == Status::ok) {
        if (reading && !work.registration) copy_bytes(rdma.local.start, work.buffer.data(), rdma.local.size);
        ++(reading ? shared_.context.stats.efa_rdma_reads : shared_.context.stats.efa_rdma_writes);
    }
    work.registration.reset();
    shared_.context.events.on_rdma_done(*this, rdma.token, status);
}

void EfaLink::report() {
    send_owed();
    if (!owner) return;
    LinkEvents& events = shared_.context.events;
    if (peer_id_ != LinkId::none || abilities_.lossy) events.on_advance(*this);
    // Until its RDMA and its loans have ended, the device is still using the program's buffers.
    if (state_ != State::ended || rdma_in_flight_ > 0 || borrowing_ != 0) return;
    events.on_failure(*this, status_);
    owner = nullptr;
}

void EfaLink::close(Status status) {
    owner = nullptr;
    if (state_ != State::ended)
        owed_ = peer_id_ != LinkId::none ? std::optional(EfaKind::close) : std::nullopt;
    fail(status);
}

void EfaLink::fail(Status status) {
    shared_.changed.push_back(*this);
    if (state_ == State::ended) return;
    state_ = State::ended;
    status_ = status;
    if (owed_ != EfaKind::close) owed_.reset();
}

}  // namespace srd::efa
