#include "device/efa/queue_pair.hpp"

#include "base/log.hpp"
#include "base/random.hpp"

namespace srd::efa {

// The top bit of a qkey is privileged.
EfaQueuePair::EfaQueuePair(const QueuePairContext& context, EfaDevice& device)
    : EfaQueuePair(context, device, unguessable<std::uint32_t>() % INT32_MAX + 1) {}

EfaQueuePair::EfaQueuePair(const QueuePairContext& context, EfaDevice& device, std::uint32_t qkey)
    : queues_(std::make_unique<WorkQueues>(device, context, qkey)),
      commons_{context, device, *queues_, device.info().address} {
    commons_.address.qpn = queues_->qpn();
    commons_.address.qkey = qkey;
}

Link* EfaQueuePair::connect(const Address& peer) {
    if (peer.transport != Transport::efa) return nullptr;
    EfaLink& link = links_.add(commons_, peer);
    if (queues_->broken()) link.fail(Status::flushed);
    link.start_connecting();
    return &link;
}

bool EfaQueuePair::poll(Depth depth) {
    if (depth == Depth::thorough) queues_->consume_events();
    const bool was_broken = queues_->broken();
    bool worked = queues_->poll(*this);
    if (queues_->broken() && !was_broken) {
        log::warn("the EFA device has shut the queue pair down; the endpoint must be closed");
        links_.for_each([](EfaLink& link) { link.fail(Status::flushed); });
    }
    if (queues_->next_free()) commons_.changed.append(commons_.starved);
    while (EfaLink* link = commons_.changed.pop_front()) {
        worked = true;
        link->report();
        if (link->finished()) links_.remove(*link);
    }
    queues_->ring_doorbell();
    return worked;
}

void EfaQueuePair::say_goodbye() {
    leaving_ = true;
    links_.for_each([](EfaLink& link) { link.close(Status::no_destination); });
}

void EfaQueuePair::on_receive(const Received& received) try {
    if (received.immediate) return on_immediate(received);
    std::uint64_t& bad = commons_.context.stats.efa_bad_packets;
    Bytes body = received.packet;
    const auto header = take<Header>(body);
    if (!header) return void(++bad);
    if (header->version != wire_version && header->kind != Kind::close) {
        log::warn("a peer speaks EFA wire version ", int{header->version}, ", and we speak ",
                  int{wire_version});
        return turn_away(received, *header, Status::feature_mismatch);
    }
    if (header->kind > Kind::datagram || (header->kind == Kind::datagram) != commons_.context.datagrams)
        return void(++bad);
    if (header->kind == Kind::datagram) return on_datagram(*header, body);
    if (header->kind == Kind::hello) return on_hello(received, *header, body);

    EfaLink* link = links_.find(header->to);
    if (link && (link->peer_id() == header->from || link->peer_id() == LinkId::none))
        return link->on_packet(*header, body);
    if (header->kind != Kind::close) turn_away(received, *header, Status::remote_abort);
} catch (const std::bad_alloc&) {
    return;  // there is no link to answer on, so the peer will find us silent
}

void EfaQueuePair::on_hello(const Received& received, const Header& header, Bytes body) {
    const auto greeting = take<Greeting>(body);
    const auto proof = take<Proof>(body);
    if (!greeting || !proof || header.from == LinkId::none)
        return void(++commons_.context.stats.efa_bad_packets);
    const Address& peer = greeting->sender;
    if (!peer.complete() || peer.transport != Transport::efa || peer.qpn != received.source_qpn ||
        peer.gid != received.source.value_or(peer.gid))
        return void(++commons_.context.stats.efa_bad_packets);
    if (!commons_.is_proof(*proof, header, *greeting)) {
        ++commons_.context.stats.wrong_job_keys;
        return turn_away({peer.gid, peer.qpn}, header, Status::wrong_job_key);
    }
    if (EfaLink* link = accept_link(peer)) return link->accept(header, *greeting);
    turn_away({peer.gid, peer.qpn}, header, leaving_ ? Status::no_destination : Status::remote_abort);
}

void EfaQueuePair::on_datagram(const Header& header, Bytes body) {
    const auto peer = take<Address>(body);
    if (!peer || !peer->complete()) return void(++commons_.context.stats.efa_bad_packets);
    EfaLink* link = find_open_link(*peer);
    if (!link) link = accept_link(*peer);
    if (link) link->on_packet(header, body);
}

void EfaQueuePair::on_immediate(const Received& received) {
    EfaLink* link =
        received.source
            ? find_open_link(
                  {.transport = Transport::efa, .qpn = received.source_qpn, .gid = *received.source})
            : nullptr;
    if (link)
        commons_.context.events.on_immediate(*link, *received.immediate, received.written);
    else
        ++commons_.context.stats.efa_bad_packets;
}

void EfaQueuePair::turn_away(const Received& received, const Header& header, Status status) {
    ++commons_.context.stats.efa_bad_packets;
    if (!received.source || commons_.context.datagrams) return;
    links_
        .add(commons_, Address{.transport = Transport::efa,
                               .qpn = received.source_qpn,
                               .qkey = header.sender_qkey,
                               .gid = *received.source})
        .turn_away(header, status);
}

// Null if it is not wanted.
EfaLink* EfaQueuePair::accept_link(const Address& peer) {
    if (leaving_) return nullptr;
    EfaLink& link = links_.add(commons_, peer);
    if (commons_.context.events.on_accept(link, peer)) return &link;
    link.close();
    return nullptr;
}

EfaLink* EfaQueuePair::find_open_link(const Address& peer) {
    return links_.find(peer.place(), [&](const EfaLink& link) {
        return link.state() != EfaLink::State::ended && link.peer().same_endpoint(peer);
    });
}

}  // namespace srd::efa
