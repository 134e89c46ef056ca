#include "rdm/peers.hpp"

#include "base/error.hpp"

namespace srd::rdm {

void PeerTable::attach(AddressTable& addresses) {
    addresses_ = &addresses;
    addresses.observe(*this);
}

Peer* PeerTable::meet(const Name& name, std::span<const Gid> proved) {
    const Address& address = name.first;
    std::optional<AddressTable::Position> position;
    for (Address alias = address; const Gid& gid : proved) {
        alias.gid = gid;
        if (!position) position = addresses_->locate(alias);
    }
    if (!position) position = addresses_->locate(address);
    if (position) return position->context == 0 ? &at(position->index) : &at_context(*position);
    if (Peer* known = find(address, FI_ADDR_NOTAVAIL)) return known;
    if (implicit_ >= max_implicit_peers) return nullptr;
    Peer& peer = peers_.emplace(Place::Hash{}(address.place()), Peer{address})->second;
    ++implicit_;
    try {
        if (!name.alternates.empty()) alternates_.emplace(&peer, name.alternates);
        for (const Gid& gid : proved) {
            if (gid != address.gid) by_alias_.emplace(Place{gid, address.qpn}, &peer);
        }
    } catch (const std::bad_alloc&) {
        forget(peer);
        throw;
    }
    return &peer;
}

Name PeerTable::name_of(const Peer& peer) const {
    if (peer.inserted()) return {peer.address, addresses_->name_at(peer.index).alternates};
    const auto found = alternates_.find(&peer);
    return {peer.address, found == alternates_.end() ? Alternates() : found->second};
}

void PeerTable::on_insert(fi_addr_t index, const Address& address) {
    Peer* adopted = find(address, FI_ADDR_NOTAVAIL);
    if (!adopted) adopted = find_by_alias(address);
    if (!adopted) return;
    drop_aliases(*adopted);
    auto node = peers_.extract(position_of(*adopted));
    node.key() = Place::Hash{}(address.place());
    peers_.insert(std::move(node));
    adopted->address = address;
    adopted->index = index;
    --implicit_;
}

Peer* PeerTable::find_by_alias(const Address& address) {
    if (address.qkey != Address::any_qkey) return nullptr;
    const auto found = by_alias_.find(address.place());
    return found == by_alias_.end() ? nullptr : found->second;
}

void PeerTable::drop_aliases(const Peer& peer) {
    const auto listed = alternates_.extract(&peer);
    if (!listed) return;
    for (const Gid& gid : listed.mapped().list()) {
        for (auto [alias, end] = by_alias_.equal_range({gid, peer.address.qpn}); alias != end;)
            alias = alias->second == &peer ? by_alias_.erase(alias) : std::next(alias);
    }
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

PeerTable::Peers::iterator PeerTable::position_of(const Peer& peer) {
    auto position = peers_.equal_range(Place::Hash{}(peer.address.place())).first;
    while (&position->second != &peer) ++position;
    return position;
}

void PeerTable::forget(Peer& peer) {
    drop_aliases(peer);
    peers_.erase(position_of(peer));
    --implicit_;
}

}  // namespace srd::rdm
