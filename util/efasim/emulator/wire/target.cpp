#include "target.hpp"

#include <infiniband/verbs.h>

#include "emulator/report.hpp"

namespace efasim {

// What it needs is allocated first, since the network offers the packet again if that fails.
void Target::on_request(Peer& peer, const Packet& packet, const Fragment& fragment) {
    if (packet.operation == Opcode::read) {
        peer.reads.push_back({packet});
        peer.reads.back().packet.kind = Packet::Kind::read_data;
        if (owner_ && !owner_->lends_to_readers()) peer.reads.back().packet.flags &= ~Packet::lent;
        return;
    }
    const bool whole = fragment.size() == packet.remote.length;
    peer.notices.make_room();
    Arrival alone;
    Arrival& arrival = whole ? alone : peer.arrivals[packet.id];
    if (arrival.status == Status::ok) arrival.status = absorb(arrival, packet, fragment);
    arrival.bytes += fragment.size();
    if (arrival.bytes < packet.remote.length) return;

    const Bytes message = whole ? fragment.bytes() : Bytes(arrival.message);
    if (arrival.status == Status::ok)
        arrival.status = or_give_up([&] { return owner_->deliver(packet, message); });
    if (!(packet.flags & Packet::datagram)) peer.answer(packet, arrival.status);
    if (!whole) peer.arrivals.erase(packet.id);
}

Status Target::absorb(Arrival& arrival, const Packet& packet, const Fragment& fragment) {
    if (const Status status = admit(packet); status != Status::ok) return status;
    if (packet.operation == Opcode::write) {
        const auto memory = owner_->domain().locate(packet.remote, IBV_ACCESS_REMOTE_WRITE);
        return memory ? fragment.land(*memory, Status::remote_access) : Status::remote_access;
    }
    if (fragment.size() < packet.remote.length) {
        arrival.message.resize(packet.remote.length);
        srd::copy_bytes(arrival.message.data() + packet.offset, fragment.bytes().data(), fragment.size());
    }
    return Status::ok;
}

bool Target::send_read_data(Peer& peer) {
    if (peer.reads.empty()) return false;
    Departure& read = peer.reads.front();
    Status status = admit(read.packet);
    if (status == Status::ok) {
        const Buffer& buffer = read.packet.remote;
        const auto memory = owner_->domain().locate(buffer, IBV_ACCESS_REMOTE_READ);
        const Peer::Sent sent = memory ? peer.send_fragment(read, {*memory, buffer.key}) : Peer::Sent::fault;
        if (sent == Peer::Sent::nothing || sent == Peer::Sent::part) return sent == Peer::Sent::part;
        if (sent == Peer::Sent::fault) status = Status::remote_access;
        if (sent == Peer::Sent::all && !(read.packet.flags & Packet::counted))
            owner_->deliver(read.packet, {});
    }
    if (status != Status::ok) peer.answer(read.packet, status);
    peer.reads.pop_front();
    return true;
}

}  // namespace efasim
