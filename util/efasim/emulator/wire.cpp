#include "wire.hpp"

#include <infiniband/verbs.h>
#include <sys/epoll.h>

#include "device/udp/open.hpp"

namespace efasim {
namespace {

using namespace std::chrono_literals;
using srd::Clock;
using srd::never;

constexpr srd::Duration probe_interval = 20ms;
constexpr srd::Duration max_reordering_lag = 200us;
constexpr srd::Duration first_rnr_pause = 100us;
constexpr unsigned max_rnr_doublings = 7;
constexpr unsigned retry_for_ever = 7;

srd::Settings wire_settings(std::uint64_t ordinal) {
    const Config& config = Config::current();
    srd::Settings settings;
    settings.timeout = std::chrono::milliseconds(config.timeout_ms);
    settings.paths = 1;  // the command has no descriptors to spare for us
    settings.faults.loss = config.loss;
    settings.faults.reordering = config.reorder;
    settings.faults.seed = config.seed + (ordinal << 32);
    return settings;
}

// The wire has no qkeys, and nobody knows a QPN before it exists.
std::unique_ptr<srd::QueuePair> open_software_srd(srd::QueuePairContext context, const srd::Place& place) {
    context.open_to_strangers = true;
    context.awaits_services = false;
    return srd::udp::open_queue_pair(context, place, place.gid);
}

// The bytes that travel with a request.
std::uint32_t carried(const Packet& packet) {
    return packet.operation == Opcode::read ? 0 : packet.remote.length;
}

}  // namespace

Wire::Wire(Poller& poller, DeviceId device, std::uint16_t qpn)
    : poller_(poller),
      settings_(wire_settings(poller.wires_opened++)),
      random_(~settings_.faults.seed),
      srd_(open_software_srd({*this, settings_, stats_, poller.activity}, place_of(device, qpn))) {
    epoll_event event{.events = EPOLLIN, .data = {.ptr = this}};
    srd::checked(::epoll_ctl(poller.epoll.get(), EPOLL_CTL_ADD, descriptor(), &event), "epoll_ctl");
}

Wire::~Wire() { ::epoll_ctl(poller_.epoll.get(), EPOLL_CTL_DEL, descriptor(), nullptr); }

bool Wire::service(Time now) {
    if (owner_ && has_failed()) leave();
    if (!readable_ && !has_output_ && now < deadline() && goodbye_at_ == never) return false;
    while (!postponed_.empty() && postponed_.begin()->first <= now) {
        const auto found = requests_.find(postponed_.extract(postponed_.begin()).mapped());
        if (found != requests_.end()) start(found->second);
    }
    if (probe_at_ <= now) {
        probe_peers();
        probe_at_ = requests_.empty() ? never : now + probe_interval;
    }
    if (goodbye_at_ != never && (goodbye_at_ <= now || settled())) {
        srd_->say_goodbye();
        peers_.clear();
        requests_.clear();
        said_goodbye_ = true;
        goodbye_at_ = never;
    }
    using Depth = srd::QueuePair::Depth;
    const bool busy = readable_ || has_output_;
    srd_->poll(readable_ || !srd_->polls_descriptor() ? Depth::thorough : Depth::quick);
    readable_ = has_output_ = false;
    return busy;
}

Time Wire::deadline() {
    return std::min({srd_->arm(), probe_at_, postponed_.empty() ? never : postponed_.begin()->first});
}

bool Wire::settled() const {
    const auto datagram = [](const auto& entry) { return entry.second.packet.flags & Packet::datagram; };
    const auto owed = [](const auto& entry) { return !entry.second.notices.empty(); };
    return srd_->drained() && std::none_of(requests_.begin(), requests_.end(), datagram) &&
           std::none_of(peers_.begin(), peers_.end(), owed);
}

void Wire::leave() {
    cancel();
    owner_ = nullptr;
    goodbye_at_ = Clock::now() + patience;
}

bool Wire::on_accept(srd::Link& link, const srd::Address& address) {
    const auto [entry, added] = peers_.try_emplace(address.place(), Peer{address.place(), &link});
    if (added) link.owner = &entry->second;
    return added;
}

bool Wire::on_packet(srd::Link& link, Bytes bytes) {
    Peer& peer = *static_cast<Peer*>(link.owner);
    const auto packet = srd::take<Packet>(bytes);
    if (!packet || !srd::fits_within(packet->offset, bytes.size(), packet->remote.length)) return true;
    if (packet->kind == Packet::Kind::request) {
        on_request(peer, *packet, bytes);
        transmit(peer);
        return true;
    }
    const auto found = requests_.find(packet->id);
    if (found == requests_.end() || found->second.destination != peer.place) return true;
    if (packet->kind == Packet::Kind::read_data) on_read_data(found->second, *packet, bytes);
    if (packet->kind == Packet::Kind::verdict) on_verdict(found->second, packet->status);
    return true;
}

void Wire::on_failure(srd::Link& link, Status status) {
    const srd::Place place = static_cast<Peer*>(link.owner)->place;
    // A new link does not know that the peer once answered.
    if (status == Status::unresponsive) fallen_silent_.insert(place);
    if (status == Status::unreachable && fallen_silent_.contains(place)) status = Status::unresponsive;
    finish_if(status, [&](const WorkRequest& request) { return request.destination == place; });
    peers_.erase(place);
}

// The three kinds of output take turns, so that a long transfer holds up neither of the others.
void Wire::transmit(Peer& peer) {
    has_output_ = true;
    for (bool moved = true; moved;) {
        moved = send_notice(peer);
        moved |= send_read_data(peer);
        moved |= send_request(peer);
    }
}

bool Wire::send_notice(Peer& peer) {
    const MutableBytes room = peer.notices.empty() ? MutableBytes{} : reserve(peer, 0);
    if (room.empty()) return false;
    commit(peer, peer.notices.front(), room);
    peer.notices.pop_front();
    return true;
}

// Room for a header and up to `wanted` bytes, or none.
MutableBytes Wire::reserve(Peer& peer, std::size_t wanted) {
    const std::size_t most = sizeof(Packet) + wanted;
    return peer.link->reserve(std::min(most, srd::guaranteed_packet_size), most);
}

// Sends the bytes that fill `room` after the header, and moves `packet` past them.
void Wire::commit(Peer& peer, Packet& packet, MutableBytes room) {
    std::memcpy(room.data(), &packet, sizeof packet);
    peer.link->commit(room.size());
    packet.offset += static_cast<std::uint32_t>(room.size() - sizeof packet);
}

void Wire::submit(WorkRequest request) {
    // The link would make good a datagram's loss, and would queue datagrams without bound.
    if ((request.packet.flags & Packet::datagram) &&
        (strikes(settings_.faults.loss) || requests_.size() >= limits::receive_descriptors))
        return;
    request.packet.id = ++last_id_;
    WorkRequest& stored = requests_[last_id_] = std::move(request);
    if (probe_at_ == never) probe_at_ = Clock::now() + probe_interval;
    // Small requests share a datagram, so reordering the datagrams is not enough.
    if (!strikes(settings_.faults.reordering)) return start(stored);
    postponed_.emplace(Clock::now() + srd::Duration(random_() % max_reordering_lag.count()), last_id_);
}

void Wire::start(WorkRequest& request) {
    const srd::Place place = request.destination;
    auto found = peers_.find(place);
    if (found == peers_.end()) {
        srd::Link* const link = place.qpn ? srd_->connect({.qpn = place.qpn, .gid = place.gid}) : nullptr;
        if (!link) return finish(request, Status::no_destination);
        found = peers_.try_emplace(place, Peer{place, link}).first;
        link->owner = &found->second;
    }
    request.packet.offset = 0;
    found->second.requests.push_back(request.packet.id);
    transmit(found->second);
}

bool Wire::send_request(Peer& peer) {
    if (peer.requests.empty()) return false;
    if (const auto found = requests_.find(peer.requests.front()); found != requests_.end()) {
        WorkRequest& request = found->second;
        Packet& packet = request.packet;
        const MutableBytes room = reserve(peer, carried(packet) - packet.offset);
        if (room.empty()) return false;
        const MutableBytes data = room.subspan(sizeof packet);
        if (!request.local) {
            srd::copy_bytes(data.data(), request.payload.data() + packet.offset, data.size());
        } else if (const auto source = owner_->domain().locate(*request.local, 0);
                   !source || !dma(data, source->subspan(packet.offset, data.size()))) {
            finish(request, Status::local_access);
            return true;
        }
        commit(peer, packet, room);
        if (packet.offset < carried(packet)) return true;
        if (packet.flags & Packet::datagram) requests_.erase(found);
    }
    peer.requests.pop_front();
    return true;
}

void Wire::on_read_data(WorkRequest& request, const Packet& packet, Bytes data) {
    if (request.packet.operation != Opcode::read || packet.remote.length != request.packet.remote.length)
        return finish(request, Status::bad_response);
    const auto target = owner_->domain().locate(*request.local, IBV_ACCESS_LOCAL_WRITE);
    if (!target || !dma(target->subspan(packet.offset), data)) return finish(request, Status::local_access);
    request.bytes_read += static_cast<std::uint32_t>(data.size());
    if (request.bytes_read == packet.remote.length) finish(request, Status::ok);
}

void Wire::on_verdict(WorkRequest& request, Status status) {
    const bool may_retry = request.rnr_retry == retry_for_ever || request.refusals < request.rnr_retry;
    if (status != Status::receiver_not_ready || !may_retry) return finish(request, status);
    const srd::Duration pause = first_rnr_pause * (1 << std::min(request.refusals++, max_rnr_doublings));
    postponed_.emplace(Clock::now() + pause, request.packet.id);
}

void Wire::finish(WorkRequest& request, Status status) {
    const auto finished = requests_.extract(request.packet.id);
    if (!(request.packet.flags & Packet::datagram)) owner_->complete(request, status);
}

// In the order of posting.
void Wire::finish_if(Status status, auto condition) {
    std::vector<std::uint32_t> ids;
    for (const auto& [id, request] : requests_) {
        if (condition(request)) ids.push_back(id);
    }
    std::sort(ids.begin(), ids.end());
    for (const std::uint32_t id : ids) finish(requests_.at(id), status);
}

void Wire::flush(std::optional<DeviceId> device) {
    finish_if(Status::flushed, [&](const WorkRequest& request) {
        return !(request.packet.flags & Packet::datagram) && (!device || request.packet.to == device);
    });
}

// Datagrams have completed already, so they still go.
void Wire::cancel() {
    std::erase_if(requests_,
                  [](const auto& entry) { return !(entry.second.packet.flags & Packet::datagram); });
}

// A link with nothing in flight would never notice that a peer died between its ack and its verdict.
void Wire::probe_peers() {
    for (const auto& [id, request] : requests_) {
        const auto found = peers_.find(request.destination);
        if (found == peers_.end()) continue;
        Peer& peer = found->second;
        if (peer.notices.empty() && peer.link->delivered(peer.link->take_ticket(srd::Urgency::relaxed))) {
            peer.notices.push_back({.kind = Packet::Kind::probe});
            send_notice(peer);
        }
    }
}

void Wire::on_request(Peer& peer, const Packet& packet, Bytes data) {
    if (packet.operation == Opcode::read) {
        peer.reads.push_back(packet);
        peer.reads.back().kind = Packet::Kind::read_data;
        return;
    }
    Reassembly& arrival = peer.arrivals[packet.id];
    arrival.bytes += static_cast<std::uint32_t>(data.size());
    if (arrival.status == Status::ok) arrival.status = absorb(arrival, packet, data);
    if (arrival.bytes < packet.remote.length) return;
    if (arrival.status == Status::ok && packet.completes_at_target())
        arrival.status = owner_->deliver(packet, arrival.message);
    if (!(packet.flags & Packet::datagram)) answer(peer, packet, arrival.status);
    peer.arrivals.erase(packet.id);
}

Status Wire::absorb(Reassembly& arrival, const Packet& packet, Bytes data) {
    const Status status = owner_ ? owner_->admit(packet) : Status::no_destination;
    if (status != Status::ok) return status;
    if (packet.operation == Opcode::send) {
        arrival.message.resize(packet.remote.length);
        srd::copy_bytes(arrival.message.data() + packet.offset, data.data(), data.size());
        return Status::ok;
    }
    const auto target = owner_->domain().locate(packet.remote, IBV_ACCESS_REMOTE_WRITE);
    return target && dma(target->subspan(packet.offset), data) ? Status::ok : Status::remote_access;
}

bool Wire::send_read_data(Peer& peer) {
    if (peer.reads.empty()) return false;
    Packet& packet = peer.reads.front();
    Status status = owner_ ? owner_->admit(packet) : Status::no_destination;
    if (status == Status::ok) {
        const MutableBytes room = reserve(peer, packet.remote.length - packet.offset);
        if (room.empty()) return false;
        const MutableBytes data = room.subspan(sizeof packet);
        const auto source = owner_->domain().locate(packet.remote, IBV_ACCESS_REMOTE_READ);
        if (source && dma(data, source->subspan(packet.offset, data.size())))
            commit(peer, packet, room);
        else
            status = Status::remote_access;
    }
    if (status != Status::ok) answer(peer, packet, status);
    if (status != Status::ok || packet.offset == packet.remote.length) peer.reads.pop_front();
    return true;
}

void Wire::answer(Peer& peer, Packet packet, Status status) {
    packet.kind = Packet::Kind::verdict;
    packet.status = status;
    peer.notices.push_back(packet);
}

}  // namespace efasim
