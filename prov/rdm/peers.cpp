#include "rdm/peers.hpp"

#include "base/error.hpp"

namespace srd::rdm {

void PeerTable::attach(AddressTable& addresses) {
    addresses_ = &addresses;
    addresses.observe(*this);
}

Peer* PeerTable::meet(const Address& address) {
    if (const auto position = addresses_->locate(address))
        return position->context == 0 ? &at(position->index) : &at_context(*position);
    if (Peer* known = find(address, FI_ADDR_NOTAVAIL)) return known;
    if (implicit_ >= max_implicit_peers) return nullptr;
    Peer& peer = peers_.emplace(Place::Hash{}(address.place()), Peer{address})->second;
    ++implicit_;
    return &peer;
}

void PeerTable::on_insert(fi_addr_t index, const Address& address) {
    Peer* adopted = find(address, FI_ADDR_NOTAVAIL);
    if (!adopted) return;
    adopted->address = address;
    adopted->index = index;
    --implicit_;
}

// The peer's sessions stay, so that traffic in flight ends well and a later insert finds the order intact.
void PeerTable::on_remove(fi_addr_t index, const Address& address) {
    Peer* peer = find(address, index);
    if (!peer) return;
    if (known(index) == peer) by_index_[index] = nullptr;
    peer->index = FI_ADDR_NOTAVAIL;
    ++implicit_;
    forget_if_unused(*peer);
}

Peer& PeerTable::first_use(fi_addr_t index) {
    const AddressTable::Position position = addresses_->split(index);
    const Address& address = addresses_->at(position.index).address;
    if (const unsigned receivers = addresses_->name_at(position.index).receivers;
        position.context > 0 && position.context >= receivers)
        refuse(FI_EINVAL, "the peer has no receive context ", position.context, ", only ", receivers);
    if (position.context > 0) return at_context(position);
    if (index >= by_index_.size()) by_index_.resize(index + 1);
    indices_ = by_index_.size();
    return *(by_index_[index] = &find_or_add(address, index));
}

Peer& PeerTable::at_context(AddressTable::Position position) {
    return find_or_add(addresses_->name_at(position.index).context(position.context), position.index);
}

Peer& PeerTable::find_or_add(const Address& address, fi_addr_t index) {
    Peer* const peer = find(address, index);
    return peer ? *peer : peers_.emplace(Place::Hash{}(address.place()), Peer{address, index})->second;
}

// Of several that a named service has had in turn, it prefers the one that is still connected.
Peer* PeerTable::find(const Address& address, fi_addr_t index) {
    Peer* found = nullptr;
    for (auto [position, end] = peers_.equal_range(Place::Hash{}(address.place())); position != end;
         ++position) {
        Peer& peer = position->second;
        if (peer.index == index && peer.address.same_endpoint(address) && (!found || peer.session))
            found = &peer;
    }
    return found;
}

void PeerTable::forget(Peer& peer) {
    auto position = peers_.equal_range(Place::Hash{}(peer.address.place())).first;
    while (&position->second != &peer) ++position;
    peers_.erase(position);
    --implicit_;
}

}  // namespace srd::rdm
