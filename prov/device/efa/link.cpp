#include "device/efa/link.hpp"

#include "base/log.hpp"

namespace srd::efa {
namespace {

// A share of the send queue, so that one stuck peer leaves the others room. With a close, it fits in a
// bitmap.
constexpr std::size_t max_in_flight = 32;
constexpr std::uint32_t first_generation = 0xefa0;
// A rendezvous registers each piece in turn, so this also bounds what one request pins.
constexpr std::size_t max_rdma_size = 1024 * MiB;
// The window of a registration whose key happens to be 0 must still be one.
constexpr std::uint64_t window_mark = 1ULL << 32;

}  // namespace

EfaLink::EfaLink(LinkId id, LinkCommons& commons, const Address& peer)
    : commons_(commons), id_(id), named_as_(id), peer_(peer) {
    if (commons.context.datagrams) {
        state_ = State::up;
        abilities_ = {.packet_size = commons.queues.packet_size() - sizeof(Header) - sizeof(Address),
                      .lossy = true};
    }
    try {
        address_handle_ = commons.device.domain().address_handle(peer.gid);
    } catch (const std::exception& error) {
        log::warn(error.what());
        fail(Status::invalid_ah);
    }
}

Work* EfaLink::next_work() {
    if (in_flight_ >= max_in_flight || (state_ == State::up && sent_ - delivered_ >= max_in_flight))
        return nullptr;
    Work* work = commons_.queues.next_free();
    if (!work && !linked()) commons_.starved.push_back(*this);
    return work;
}

void EfaLink::stage(Work& work) {
    work.link = this;
    work.address_handle = address_handle_.get();
    work.qpn = work.rdma && work.rdma->program_region ? region_qpn_ : peer_.qpn;
    work.qkey = peer_.qkey;
    ++in_flight_;
    commons_.queues.stage(work);
}

// Gives their size.
std::size_t EfaLink::write_headers(Work& work, Kind kind) const {
    MutableBytes output = work.buffer;
    const Header header{wire_version, kind,      static_cast<std::uint16_t>(status_),
                        peer_id_,     named_as_, commons_.address.qkey};
    put(output, header);
    if (kind == Kind::datagram) put(output, commons_.address);
    if (kind == Kind::hello || kind == Kind::welcome) {
        const Greeting greeting = own_greeting();
        put(output, greeting);
        put(output, commons_.prove(header, greeting, peer_));
    }
    return work.size = work.buffer.size() - output.size();
}

MutableBytes EfaLink::make_room(std::size_t, std::size_t most, std::uintptr_t) {
    Work* work = state_ == State::up ? next_work() : nullptr;
    if (!work) return {};
    const std::size_t headers = write_headers(*work, abilities_.lossy ? Kind::datagram : Kind::data);
    return work->buffer.subspan(headers, std::min(most, abilities_.packet_size));
}

Handover EfaLink::commit(std::size_t size) {
    ++commons_.context.stats.efa_packets_sent;
    stage_packet(*commons_.queues.next_free(), size);
    return Handover::staged;
}

void EfaLink::stage_packet(Work& work, std::size_t size) {
    work.size += size;
    work.number = sent_++;
    stage(work);
}

Window EfaLink::expose(const Slice& slice, Direction direction) {
    const MutableBytes memory = slice.bytes();
    // Nothing asks for a window to write through: a read by the device takes no CPU from either side.
    if (direction != Direction::read || !abilities_.rdma_read) return {};
    try {
        SharedRegistration region =
            commons_.device.registrar()->register_memory(memory, {.remote_read = true});
        const Window window{reinterpret_cast<std::uint64_t>(memory.data()), window_mark | region->remote_key};
        windows_.emplace(window.key, std::move(region));
        return window;
    } catch (const std::exception& error) {
        log::warn("sending instead of RDMA, since ", error.what());
        return {};
    }
}

bool EfaLink::withdraw(const Window& window, Direction) {
    const auto exposed = windows_.find(window.key);
    commons_.device.registrar()->retire(*exposed->second);
    windows_.erase(exposed);
    return true;
}

bool EfaLink::start(const Rdma& rdma) {
    Work* work = state_ == State::up ? next_work() : nullptr;
    if (!work) return false;
    const bool reading = rdma.direction == Direction::read;
    if (SharedRegistration registration = rdma.local.registration()) {
        work->registration = std::move(registration);
    } else if (rdma.local.size > work->buffer.size()) {
        try {
            work->registration =
                commons_.device.registrar()->register_memory(rdma.local.bytes(), {.local_write = reading});
        } catch (const std::exception& error) {
            log::warn(error.what());
            work->refusal = Status::local_access;
        }
    } else if (!reading) {
        copy_bytes(work->buffer.data(), rdma.local.start, rdma.local.size);
    }
    work->rdma = rdma;
    ++rdma_in_flight_;
    stage(*work);
    return true;
}

void EfaLink::start_connecting() {
    if (state_ != State::connecting) return;
    owed_ = Kind::hello;
    send_owed();
}

void EfaLink::accept(const Header& hello, const Greeting& greeting) {
    peer_id_ = hello.from;
    if (state_ == State::ended) return;
    state_ = State::welcoming;
    agree_on_abilities(greeting);
    owed_ = Kind::welcome;
    send_owed();
}

void EfaLink::turn_away(const Header& cause, Status status) {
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

Greeting EfaLink::own_greeting() const {
    EfaDevice& device = commons_.device;
    const DeviceInfo& info = device.info();
    return {.sender = commons_.address,
            .packet_size = static_cast<std::uint32_t>(commons_.queues.packet_size()),
            .part_id = info.part_id,
            .rdma_size = static_cast<std::uint32_t>(std::min(info.rdma_size, max_rdma_size)),
            .region_qpn = commons_.queues.region_qpn(),
            .flags = static_cast<std::uint16_t>((info.rdma_read ? Greeting::reads : 0) |
                                                (info.rdma_write ? Greeting::writes : 0) |
                                                (device.region_registrar() ? Greeting::serves_regions : 0) |
                                                (device.strict_domain() ? 0 : Greeting::takes_immediates))};
}

void EfaLink::agree_on_abilities(const Greeting& theirs) {
    const Greeting ours = own_greeting();
    const std::size_t packet_size = std::min(ours.packet_size, theirs.packet_size);
    // The first generation does RDMA only with its own kind.
    const bool compatible =
        (ours.part_id == first_generation) == (theirs.part_id == first_generation) && theirs.rdma_size > 0;
    const unsigned shared = compatible ? ours.flags & theirs.flags : 0;
    region_qpn_ = theirs.region_qpn;
    abilities_ = {
        .packet_size = std::max(packet_size, guaranteed_packet_size + sizeof(Header)) - sizeof(Header),
        .rdma_read = (shared & Greeting::reads) != 0,
        .rdma_write = (shared & Greeting::writes) != 0,
        .write_with_immediate = (shared & Greeting::writes) && (theirs.flags & Greeting::takes_immediates),
        .rdma_size = std::min(ours.rdma_size, theirs.rdma_size),
        .unregistered_rdma_size = commons_.queues.packet_size(),
        .program_regions = (theirs.flags & Greeting::serves_regions) != 0,
        .device_acknowledges = true,
    };
}

void EfaLink::on_packet(const Header& header, Bytes body) {
    Stats& stats = commons_.context.stats;
    if (header.kind == Kind::close) return fail(status_from_peer(Status{header.status}));
    if (header.kind == Kind::welcome && state_ == State::connecting) {
        const auto greeting = take<Greeting>(body);
        const auto proof = take<Proof>(body);
        if (!greeting || !proof) return fail(Status::bad_response);
        if (!commons_.is_proof(*proof, header, *greeting)) return fail(Status::wrong_job_key);
        peer_id_ = header.from;
        agree_on_abilities(*greeting);
        state_ = State::up;
        commons_.changed.push_back(*this);
    } else if (header.kind >= Kind::data && (state_ == State::up || state_ == State::welcoming)) {
        ++stats.efa_packets_received;
        commons_.context.events.on_packet(*this, body);
    } else if (state_ != State::ended) {
        ++stats.efa_bad_packets;
    }
}

void EfaLink::on_completion(Work& work, Status status) {
    --in_flight_;
    commons_.changed.push_back(*this);
    if (work.rdma) return on_rdma_completion(work, status);
    if (status != Status::ok && !abilities_.lossy) {
        const bool peer_is_gone = status == Status::no_destination || status == Status::unreachable ||
                                  status == Status::unresponsive;
        // The peer would otherwise wait for the lost packet.
        if (state_ != State::ended && !peer_is_gone && peer_id_ != LinkId::none) owed_ = Kind::close;

        return fail(status);
    }

    for (delivered_beyond_ |= 1ULL << (work.number - delivered_); delivered_beyond_ & 1;
         delivered_beyond_ >>= 1)
        ++delivered_;
    if (state_ == State::welcoming) state_ = State::up;
}

void EfaLink::on_rdma_completion(Work& work, Status status) {
    --rdma_in_flight_;
    if (!owner) return;
    const Rdma& rdma = *work.rdma;
    const bool reading = rdma.direction == Direction::read;
    if (status == Status::ok) {
        if (reading && !work.registration) copy_bytes(rdma.local.start, work.buffer.data(), rdma.local.size);
        ++(reading ? commons_.context.stats.efa_rdma_reads : commons_.context.stats.efa_rdma_writes);
    }
    work.registration.reset();
    commons_.context.events.on_rdma_done(*this, rdma.token, status);
}

void EfaLink::report() {
    send_owed();
    if (!owner) return;
    LinkEvents& events = commons_.context.events;
    if (peer_id_ != LinkId::none || abilities_.lossy) events.on_advance(*this);
    // Until its RDMA has ended, the device is still using the program's buffers.
    if (state_ != State::ended || rdma_in_flight_ > 0) return;
    events.on_failure(*this, status_);
    owner = nullptr;
}

void EfaLink::close(Status status) {
    owner = nullptr;
    if (state_ != State::ended) owed_ = peer_id_ != LinkId::none ? std::optional(Kind::close) : std::nullopt;
    fail(status);
}

void EfaLink::fail(Status status) {
    commons_.changed.push_back(*this);
    if (state_ == State::ended) return;
    state_ = State::ended;
    status_ = status;
    if (owed_ != Kind::close) owed_.reset();
}

}  // namespace srd::efa
