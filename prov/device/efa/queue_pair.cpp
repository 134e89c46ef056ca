#include "device/efa/queue_pair.hpp"

#include "base/log.hpp"
#include "base/random.hpp"

namespace srd::efa {

// The top bit of a qkey is privileged.
EfaQueuePair::EfaQueuePair(const QueuePairContext& context, EfaDevice& device)
    : EfaQueuePair(context, device, unguessable<std::uint32_t>() % INT32_MAX + 1) {}

EfaQueuePair::EfaQueuePair(const QueuePairContext& context, EfaDevice& device, std::uint32_t qkey)
    : queues_(std::make_unique<WorkQueues>(device, context, qkey)),
      shared_{context,
              device,
              *queues_,
              shelf_,
              write_room_,
              {.transport = Transport::efa,
               .qpn = queues_->qpn(),
               .qkey = qkey,
               .gid = device.info().address.gid,
               .host = device.info().address.host}} {
    write_room_ = {queues_->unsolicited_writes()};
}

Link* EfaQueuePair::connect(const Name& peer) {
    if (peer.first.transport != Transport::efa) return nullptr;
    EfaLink& link = add_link(peer.first);
    if (queues_->broken()) link.fail(Status::flushed);
    link.start_connecting();
    return &link;
}

bool EfaQueuePair::poll(Depth depth) {
    const bool was_broken = queues_->broken();
    if (depth == Depth::thorough) queues_->attend(*this);
    bool worked = queues_->poll(*this);
    if (queues_->broken() && !was_broken) {
        log::warn("the EFA device has shut the queue pair down; the endpoint must be closed");
        links_.for_each([](EfaLink& link) { link.cut_off(Status::flushed); });
    }
    if (!shared_.timers.empty()) {
        const Time now = Clock::now();
        while (EfaLink* link = shared_.timers.pop_due(now)) shared_.changed.push_back(*link);
    }
    // The starved go first, but only as many as there is work for.
    while (EfaLink* link =
               (!shared_.starved.empty() && queues_->next_free() ? shared_.starved : shared_.changed)
                   .pop_front()) {
        worked = true;
        link->report();
        if (link->finished()) remove_link(*link);
    }
    queues_->ring_doorbell();
    return worked;
}

void EfaQueuePair::say_goodbye() {
    leaving_ = true;
    links_.for_each([](EfaLink& link) { link.close(Status::no_destination); });
}

void EfaQueuePair::on_receive(const Received& received) try {
    if (!dispatch(received)) ++shared_.context.stats.efa_bad_packets;
} catch (const std::bad_alloc&) {
    return;  // there is no link to answer on, and the peer will ask again
}

bool EfaQueuePair::dispatch(const Received& received) {
    if (received.immediate) return on_immediate(received);
    if (received.link) return on_labelled(received, *received.link);
    Bytes body = received.packet;
    const auto header = take<EfaHeader>(body);
    if (!header) return false;
    const EfaKind kind = header->kind;
    if (header->version != wire_version && kind != EfaKind::close) {
        on_other_version(received, *header, body);
        return false;
    }
    if (kind > EfaKind::notice || (kind == EfaKind::datagram) != shared_.context.datagrams) return false;
    if (kind == EfaKind::datagram) return on_datagram(body);
    if (kind == EfaKind::hello) return on_hello(received, *header, body);

    EfaLink* link = links_.find(header->to);
    const bool connecting = link && link->state() == EfaLink::State::connecting;
    if (!link || (link->peer_id() != header->from && !connecting)) {
        if (kind != EfaKind::close) on_unknown_link(received, *header, body);
        return kind == EfaKind::close;
    }
    if (kind == EfaKind::close) {
        link->on_close(*header, body);
    } else if (kind == EfaKind::welcome && connecting) {
        if (link->on_welcome(*header, body)) end_predecessors(link->peer());
    } else if (kind == EfaKind::welcome || !link->takes_packets()) {
        return link->state() == EfaLink::State::ended;
    } else if (kind == EfaKind::data) {
        if (link->take_proof()) end_predecessors(link->peer());
        link->hear(*header);
        link->on_arrival({.packet = body, .buffer = received.buffer});
    } else {
        const auto notice = take<EfaNotice>(body);
        if (link->take_proof()) end_predecessors(link->peer());
        if (notice) link->on_notice(*header, *notice);
        return notice.has_value();
    }
    return true;
}

// It cannot be answered if it is of no link, but its sender then soon asks about that.
bool EfaQueuePair::on_labelled(const Received& received, LinkId id) {
    EfaLink* const link = shared_.context.datagrams ? nullptr : links_.find(id);
    if (!link || link->peer().qpn != received.source_qpn) return false;
    if (!link->takes_packets()) return link->state() == EfaLink::State::ended;
    if (link->take_proof()) end_predecessors(link->peer());
    link->on_arrival({.packet = received.packet, .buffer = received.buffer});
    return true;
}

// Where the device does not tell the source, a notice does.
void EfaQueuePair::on_unknown_link(const Received& received, const EfaHeader& header, Bytes body) {
    std::optional<Place> source = source_of(received);
    if (const auto notice = take<EfaNotice>(body); !source && header.kind == EfaKind::notice && notice)
        source = {notice->sender, received.source_qpn, Transport::efa};
    if (source) turn_away(*source, header, Status::remote_abort);
}

bool EfaQueuePair::on_hello(const Received& received, const EfaHeader& header, Bytes body) {
    const auto hello = EfaGreeting::parse(body, Transport::efa);
    if (!hello || header.from == LinkId::none) return false;
    const Place peer = hello->sender.place();
    const std::optional<Place> source = source_of(received);
    if (peer != source.value_or(Place{peer.gid, received.source_qpn, Transport::efa})) return false;
    const auto answers_it = [&](const EfaLink& link) {
        return link.peer_id() == header.from && link.peer().qkey == header.sender_qkey;
    };
    if (links_.find(peer, answers_it)) return true;  // it has been repeated

    Greeter& greeter = shared_.greeter;
    Status status = Status::no_destination;
    if (!leaving_ && greeter.may_connect(*hello)) {
        status = greeter.verify(GreetingKind::hello, *hello, bytes_of(EfaBinding{header, address()}));
        if (status != Status::ok) greeter.report_refusal(*hello, status);
    }
    if (status == Status::ok) {
        // A link to a predecessor has an address handle, so the device knows a true successor's GID.
        if (source) end_predecessors(hello->sender);
        if (EfaLink* link = accept_link(hello->sender)) {
            link->accept(header, hello->parameters);
            knock_on_idle_links();
            return true;
        }
        status = Status::remote_abort;
    }
    turn_away(peer, header, status);
    return false;
}

bool EfaQueuePair::on_datagram(Bytes body) {
    const auto greeting = take<Greeting>(body);
    if (!greeting || !greeting->sender.complete()) return false;
    const Address& peer = greeting->sender;
    if (greeting->protocol_version != shared_.context.protocol_version) {
        shared_.greeter.report_refusal(*greeting, Status::feature_mismatch);
        return false;
    }
    EfaLink* link = links_.find(peer.place(), [&](const EfaLink& other) {
        return other.established() && other.peer().same_endpoint(peer);
    });
    if (!link && !leaving_) link = accept_link(peer);
    if (link && link->established()) link->on_arrival({.packet = body});
    return true;
}

bool EfaQueuePair::on_immediate(Received received) {
    const std::optional<std::uint16_t> handle = received.source_handle;
    const auto known = handle ? gids_.find(*handle) : gids_.end();
    if (handle && known == gids_.end()) return false;
    // Of a peer's two links, it writes on the one that it opened. Of two peers at one place, the later is
    // alive.
    const auto rank = [](const EfaLink& link) {
        return std::tuple(link.established(), link.accepted(), link.serial());
    };
    EfaLink* best = nullptr;
    const auto consider = [&](EfaLink& link) {
        if (!link.takes_packets()) return false;
        if (best && best->peer().gid != link.peer().gid) received.immediate->source_is_known = false;
        if (!best || (best->peer().same_endpoint(link.peer()) ? rank(link) > rank(*best)
                                                              : link.serial() > best->serial()))
            best = &link;
        return false;
    };
    if (handle) {
        links_.find({known->second.gid, received.source_qpn, Transport::efa}, consider);
    } else {
        // The device has let the write in, so it has a handle, but may be late to report one that is new.
        links_.for_each([&](EfaLink& link) {
            if (link.peer().qpn == received.source_qpn) consider(link);
        });
    }
    if (best) best->on_arrival(received);
    return best;
}

// Where the device does not tell the source, a greeting does.
void EfaQueuePair::on_other_version(const Received& received, const EfaHeader& header, Bytes body) {
    std::optional<Place> source = source_of(received);
    const bool greets = header.kind == EfaKind::hello || header.kind == EfaKind::datagram;
    if (const auto sender = take<Address>(body); !source && greets && sender)
        source = {sender->gid, received.source_qpn, Transport::efa};
    if (!source) return;
    shared_.greeter.report_versions(*source, header.version);
    if (!shared_.context.datagrams) turn_away(*source, header, Status::feature_mismatch);
}

// Nothing if the device does not know.
std::optional<Place> EfaQueuePair::source_of(const Received& received) const {
    const std::optional<Gid> gid = received.source_handle
                                       ? shared_.device.domain().gid_of(*received.source_handle)
                                       : received.source_gid;
    return gid ? std::optional(Place{*gid, received.source_qpn, Transport::efa}) : std::nullopt;
}

EfaLink& EfaQueuePair::add_link(const Address& peer) {
    shared_.timers.reserve(links_.size() + 1);
    EfaLink& link = links_.add(shared_, peer);
    try {
        if (const AddressHandle* handle = link.address_handle())
            ++gids_.try_emplace(handle->number(), SharedGid{peer.gid}).first->second.links;
    } catch (...) {
        links_.remove(link);
        throw;
    }
    rota_.push_back(link);
    return link;
}

void EfaQueuePair::remove_link(EfaLink& link) {
    const AddressHandle* handle = link.address_handle();
    if (handle && --gids_.at(handle->number()).links == 0) gids_.erase(handle->number());
    shared_.timers.cancel(link);
    links_.remove(link);
}

// An idle link sends nothing, and so would outlast its peer for good. With two for each newcomer, the dead
// cannot pile up.
void EfaQueuePair::knock_on_idle_links() {
    for (int count = 0; count < 2; ++count) {
        EfaLink& link = *rota_.front();
        rota_.push_back(link);
        if (link.quiet()) link.knock();
    }
}

// Null if it is not wanted.
EfaLink* EfaQueuePair::accept_link(const Address& peer) {
    EfaLink& link = add_link(peer);
    try {
        if (shared_.context.events.on_accept(link, peer)) return &link;
    } catch (const std::bad_alloc&) {
        link.close();
        throw;
    }
    link.close();
    return nullptr;
}

void EfaQueuePair::turn_away(const Place& peer, const EfaHeader& cause, Status status) {
    const Address address{
        .transport = Transport::efa, .qpn = peer.qpn, .qkey = cause.sender_qkey, .gid = peer.gid};
    add_link(address).turn_away(cause, status);
}

void EfaQueuePair::end_predecessors(const Address& proved) {
    const auto superseded = [&](const EfaLink& link) {
        return link.established() && is_predecessor(link.peer(), proved);
    };
    while (EfaLink* link = links_.find(proved.place(), superseded)) link->cut_off(predecessor_status);
}

}  // namespace srd::efa
