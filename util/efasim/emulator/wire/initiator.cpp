#include "initiator.hpp"

#include <infiniband/verbs.h>

namespace efasim {
namespace {

constexpr srd::Duration probe_interval = 20ms;
constexpr srd::Duration first_rnr_pause = 100us;
constexpr unsigned max_rnr_doublings = 7;
constexpr unsigned retry_for_ever = 7;
// About what it takes a link to make good a loss.
constexpr srd::Duration resend_pause = 200us;
constexpr srd::Duration stranded_pause = 5ms;

}  // namespace

WorkRequest Initiator::blank_request() {
    WorkRequest request;
    if (!spare_snapshots_.empty()) {
        request.snapshot = std::move(spare_snapshots_.back());
        spare_snapshots_.pop_back();
    }
    return request;
}

void Initiator::submit(WorkRequest request) {
    const Config& config = Config::current();
    const bool lost = strikes(config.loss), held = strikes(config.reorder);
    // A link would queue datagrams without bound.
    if (request.is_datagram() && (lost || datagrams_ >= limits::receive_descriptors)) return;
    datagrams_ += request.is_datagram();
    if (request.packet.operation != Opcode::send && strikes(config.reorder))
        request.packet.flags |= Packet::tail_first;

    Flight& flight = flights_.create(Flight{std::move(request), ++submitted_});
    flight.request.packet.id = srd::Pool<Flight>::id_of(flight);
    if (probe_at_ == srd::never) probe_at_ = Clock::now() + probe_interval;
    if (lost) return postpone(flight, resend_pause);
    held ? postpone(flight, srd::Duration(random_() % longest_hold.count())) : start(flight);
}

void Initiator::postpone(Flight& flight, srd::Duration pause) {
    flight.peer = nullptr;
    postponed_.emplace(Clock::now() + pause, flight.request.packet.id);
}

void Initiator::start(Flight& flight) {
    WorkRequest& request = flight.request;
    Packet& packet = request.packet;
    if (request.destination_qpn >= limits::queue_pair_numbers) return finish(flight, Status::no_destination);
    if (routes_.is_cut_off()) {
        if (!strand(flight)) postpone(flight, stranded_pause);
        return;
    }
    flight.peer = &routes_.peer_at(place_of(packet.to, request.destination_qpn));
    ++packet.attempt;
    flight.bytes_read = 0;
    flight.peer->requests.push_back({packet});
    if (flight.may_lend && flight.peer->lends && packet.remote.length >= Loan::least_size)
        flight.peer->requests.back().packet.flags |= Packet::lent;
    routes_.transmit(*flight.peer);
}

bool Initiator::strand(Flight& flight) {
    const Time now = Clock::now();
    const std::chrono::milliseconds timeout(Config::current().timeout_ms);
    flight.stranded_at = std::min(flight.stranded_at, now);
    const bool lost = flight.request.is_datagram() || (timeout > 0s && now > flight.stranded_at + timeout);
    if (lost) finish(flight, Status::unresponsive);
    return lost;
}

// Null if the packet belongs to an attempt that is over.
Initiator::Flight* Initiator::flight_of(const Packet& packet, const Peer* peer) {
    Flight* const flight = flights_.find(packet.id);
    return flight && flight->peer == peer && flight->request.packet.attempt == packet.attempt ? flight
                                                                                              : nullptr;
}

bool Initiator::send_request(Peer& peer) {
    if (peer.requests.empty()) return false;
    Departure& departure = peer.requests.front();
    if (Flight* const flight = flight_of(departure.packet, &peer)) {
        const WorkRequest& request = flight->request;
        std::optional<Peer::Source> source = Peer::Source{request.snapshot};
        if (request.packet.operation == Opcode::write && request.is_long()) {
            const auto memory = owner_->domain().locate(request.buffers[0], 0);
            source = memory ? std::optional(Peer::Source{*memory, request.buffers[0].key}) : std::nullopt;
        }
        const Peer::Sent sent = source ? peer.send_fragment(departure, *source) : Peer::Sent::fault;
        if (sent == Peer::Sent::nothing || sent == Peer::Sent::part) return sent == Peer::Sent::part;
        if (sent == Peer::Sent::fault || request.is_datagram()) finish(*flight, Status::local_access);
    }
    peer.requests.pop_front();
    return true;
}

void Initiator::on_answer(Peer& peer, const Packet& packet, const Fragment& fragment) {
    fragment.is_lent() ? borrowed_.push_back({&peer, packet, fragment})
                       : take_answer(&peer, packet, fragment);
}

// One at a time, so that a peer's own reads are answered between the copies, and both sides copy at once.
bool Initiator::copy_borrowed() {
    if (borrowed_.empty()) return false;
    const Borrowed next = borrowed_.front();
    borrowed_.pop_front();
    take_answer(next.peer, next.packet, next.fragment);
    return true;
}

void Initiator::take_answer(const Peer* peer, const Packet& packet, const Fragment& fragment) {
    Flight* const flight = flight_of(packet, peer);
    if (!flight) return;
    if (packet.kind == Packet::Kind::verdict) return on_verdict(*flight, packet.status);

    const WorkRequest& request = flight->request;
    if (request.packet.operation != Opcode::read || packet.remote.length != request.packet.remote.length)
        return finish(*flight, Status::bad_response);
    const auto memory = owner_->domain().locate(request.buffers[0], IBV_ACCESS_LOCAL_WRITE);
    const Status status = memory ? fragment.land(*memory, Status::local_access) : Status::local_access;
    flight->bytes_read += fragment.size();
    if (status != Status::ok || flight->bytes_read == packet.remote.length) on_verdict(*flight, status);
}

void Initiator::on_verdict(Flight& flight, Status status) {
    if (status == loan_spoilt || status == loans_refused) {
        flight.peer->lends &= status != loans_refused;
        flight.may_lend = false;
        flight.request.packet.flags |= Packet::counted;
        return start(flight);
    }
    WorkRequest& request = flight.request;
    const bool may_retry = request.rnr_retry == retry_for_ever || request.refusals < request.rnr_retry;
    if (status != Status::receiver_not_ready || !may_retry) return finish(flight, status);
    postpone(flight, first_rnr_pause * (1 << std::min(request.refusals++, max_rnr_doublings)));
}

// In the order of posting.
std::vector<srd::PoolId> Initiator::flights_where(auto condition) {
    std::vector<srd::PoolId> ids;
    flights_.for_each([&](Flight& flight) {
        if (condition(flight)) ids.push_back(flight.request.packet.id);
    });
    std::ranges::sort(ids, {}, [&](srd::PoolId id) { return flights_.find(id)->serial; });
    return ids;
}

void Initiator::on_failure(const Peer& peer, Status status) {
    // Another queue pair may have the number by now, and a device would reach that.
    const bool may_have_successor =
        status == Status::no_destination && (peer.has_answered || peer.process != 0);
    for (const srd::PoolId id : flights_where([&](const Flight& flight) { return flight.peer == &peer; })) {
        Flight& flight = *flights_.find(id);
        if (may_have_successor && !std::exchange(flight.rerouted, true))
            postpone(flight, 0s);
        else
            finish(flight, status);
    }
}

void Initiator::flush(std::optional<DeviceId> device) {
    Loan::recall_all();
    const auto concerned = [&](const Flight& flight) {
        return !flight.request.is_datagram() && (!device || flight.request.packet.to == device);
    };
    for (const srd::PoolId id : flights_where(concerned)) finish(*flights_.find(id), Status::flushed);
}

// Datagrams have completed already, so they still go.
void Initiator::cancel() {
    Loan::recall_all();
    flights_.for_each([&](Flight& flight) {
        if (!flight.request.is_datagram()) forget(flight);
    });
}

void Initiator::finish(Flight& flight, Status status) {
    const WorkRequest& request = flight.request;
    if (status != Status::ok && request.is_long()) Loan::recall(request.buffers[0].key);
    if (!request.is_datagram()) owner_->complete(request, status);
    forget(flight);
}

void Initiator::forget(Flight& flight) {
    datagrams_ -= flight.request.is_datagram();
    flight.request.snapshot.clear();
    spare_snapshots_.push_back(std::move(flight.request.snapshot));
    flights_.destroy(flight);
}

bool Initiator::run_timers(Time now) {
    bool started = false;
    while (!postponed_.empty() && postponed_.top().first <= now) {
        Flight* const flight = flights_.find(postponed_.top().second);
        postponed_.pop();
        if (flight) start(*flight);
        started = true;
    }
    if (probe_at_ <= now) {
        probe_peers();
        probe_at_ = flights_.size() == 0 ? srd::never : now + probe_interval;
    }
    return started;
}

// A link with nothing in flight would never notice that a peer died between its ack and its verdict.
void Initiator::probe_peers() {
    flights_.for_each([&](Flight& flight) {
        if (routes_.is_cut_off()) {
            strand(flight);
            return;
        }
        flight.stranded_at = srd::never;
        if (!flight.peer) return;
        Peer& peer = *flight.peer;
        if (peer.notices.empty() && peer.link.delivered(peer.link.take_ticket(srd::Urgency::relaxed))) {
            peer.notices.push_back({.kind = Packet::Kind::probe});
            routes_.transmit(peer);
        }
    });
}

}  // namespace efasim
