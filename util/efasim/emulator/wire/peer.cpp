#include "peer.hpp"

namespace efasim {
namespace {

// The last boundary of a block at or before this offset of the target's memory, or 0.
std::uint32_t block_boundary(const Packet& packet, std::size_t offset) {
    const std::size_t past = (packet.remote.address + offset) % limits::ordered_block;
    return static_cast<std::uint32_t>(offset - std::min(offset, past));
}

// Where the bytes start to leave. They go on to the end, and then from the front.
std::uint32_t first_offset(const Packet& packet) {
    if (!(packet.flags & Packet::tail_first)) return 0;
    const std::uint32_t length = packet.remote.length;
    return Config::current().has(Feature::ordered_blocks) ? block_boundary(packet, length - 1) : length / 2;
}

}  // namespace

std::optional<Fragment> Fragment::parse(const Packet& packet, Bytes body, pid_t sender) {
    Fragment fragment;
    fragment.offset_ = packet.offset;
    fragment.lender_ = sender;
    if ((packet.flags & Packet::lent) && packet.operation != Opcode::send)
        fragment.loan_ = srd::take<Loan>(body);
    fragment.bytes_ = body;
    const std::uint64_t size = fragment.loan_ ? fragment.loan_->length : body.size();
    return srd::fits_within(packet.offset, size, packet.remote.length) ? std::optional(fragment)
                                                                       : std::nullopt;
}

Status Fragment::land(MutableBytes memory, Status fault) const {
    if (loan_) return loan_->copy(lender_, memory.subspan(offset_));
    return dma_in_order(memory.subspan(offset_), bytes_) ? Status::ok : fault;
}

bool Peer::send_notice() {
    MutableBytes room = notices.empty() ? MutableBytes{} : link.reserve(sizeof(Packet), sizeof(Packet));
    if (room.empty()) return false;
    srd::put(room, notices.front());
    link.commit(sizeof(Packet));
    notices.pop_front();
    return true;
}

Peer::Sent Peer::send_fragment(Departure& departure, const Source& source) {
    Packet& packet = departure.packet;
    const std::uint32_t length = departure.length(), first = length > 0 ? first_offset(packet) : 0;
    packet.offset = length > 0 ? (first + departure.bytes) % length : 0;
    const std::size_t left = (packet.offset < first ? first : length) - packet.offset;
    const bool lent = (packet.flags & Packet::lent) && source.key;

    const std::size_t wanted = sizeof packet + (lent ? sizeof(Loan) : left);
    MutableBytes room = link.reserve(std::min(wanted, srd::guaranteed_packet_size), wanted);
    if (room.empty()) return Sent::nothing;
    srd::put(room, packet);
    const std::size_t most = lent ? Loan::largest_size : room.size();
    const std::size_t size =
        left <= most ? left : block_boundary(packet, packet.offset + most) - packet.offset;

    const Bytes bytes = source.bytes.subspan(packet.offset, size);
    if (lent) {
        srd::put(room, Loan::of(bytes, source.key.value_or(0)));
    } else if (!source.key) {
        srd::put_bytes(room, bytes);
    } else if (!dma(room, bytes)) {
        return Sent::fault;
    }
    link.commit(lent ? wanted : sizeof packet + size);
    departure.bytes += static_cast<std::uint32_t>(size);
    return departure.bytes == length ? Sent::all : Sent::part;
}

void Peer::answer(Packet packet, Status status) {
    packet.kind = Packet::Kind::verdict;
    packet.status = status;
    notices.push_back(packet);
}

}  // namespace efasim
