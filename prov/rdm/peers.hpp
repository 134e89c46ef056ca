// The endpoints that one endpoint deals with. A peer that reached us without being inserted is implicit: it
// has no index, until fi_av_insert adopts it. Each context of a scalable endpoint is a peer, and they have
// one index.
#pragma once

#include <unordered_map>
#include <vector>

#include "rdm/address_table.hpp"

namespace srd::rdm {

class Session;

struct Peer {
    Address address;
    fi_addr_t index = FI_ADDR_NOTAVAIL;
    // Our requests take this one, which keeps them in order. Peers that connect to each other at once have
    // two.
    Session* session = nullptr;
    // What keeps an implicit peer from being forgotten.
    std::uint32_t links = 0;       // counted by the Endpoint, or by Datagrams
    std::uint32_t unexpected = 0;  // its messages that the Receiver holds

    bool inserted() const { return index != FI_ADDR_NOTAVAIL; }
};

class PeerTable final : private AddressTable::Observer {
public:
    static constexpr std::size_t max_implicit_peers = 1 << 16;

    void attach(AddressTable& addresses);

    // Null until at() has given it.
    Peer* known(fi_addr_t index) const { return index < indices_ ? by_index_[index] : nullptr; }
    // Throws if the index, or the receive context that it names, is not in the address vector.
    Peer& at(fi_addr_t index) {
        Peer* const peer = known(index);
        return peer ? *peer : first_use(index);
    }

    // Null where at() throws.
    Peer* find(fi_addr_t index) { return addresses_->find(index) ? &at(index) : nullptr; }
    void for_each_at(const Place& place, auto visit) {
        for (auto [at, end] = peers_.equal_range(Place::Hash{}(place)); at != end; ++at) {
            if (at->second.address.place() == place) visit(at->second);
        }
    }
    // The other contexts of an inserted peer, as far as we have dealt with them.
    void for_each_sibling(const Peer& peer, auto visit) {
        if (!peer.inserted() || !addresses_->has_scalable_peers()) return;
        const Name name = addresses_->name_at(peer.index);
        for (std::size_t context = 0; context < name.contexts; ++context) {
            Peer* const sibling = find(name.context(context), peer.index);
            if (sibling && sibling != &peer) visit(*sibling);
        }
    }
    fi_addr_t without_context(fi_addr_t address) const {
        return address == FI_ADDR_UNSPEC ? address : addresses_->split(address).index;
    }
    bool has_implicit() const { return implicit_ > 0; }

    // The peer that has just contacted us, or null if there are too many implicit ones. A program that knows
    // it by host and port may have any of its addresses, and `proved` are those at which it has been seen to
    // be.
    Peer* meet(const Name& name, std::span<const Gid> proved = {});
    Name name_of(const Peer& peer) const;

    void forget_if_unused(Peer& peer) {
        if (!peer.inserted() && peer.links == 0 && peer.unexpected == 0) forget(peer);
    }

private:
    void on_insert(fi_addr_t index, const Address& address) override;
    void on_remove(fi_addr_t index, const Address& address) override;
    Peer& first_use(fi_addr_t index);
    Peer& at_context(AddressTable::Position position);
    Peer& find_or_add(const Address& address, fi_addr_t index);
    Peer* find(const Address& address, fi_addr_t index);
    Peer* find_by_alias(const Address& address);
    void drop_aliases(const Peer& peer);
    void forget(Peer& peer);

    using Peers = std::unordered_multimap<std::size_t, Peer>;  // by the hash of its place, which is smaller
    Peers::iterator position_of(const Peer& peer);

    std::vector<Peer*> by_index_;
    std::size_t indices_ = 0;  // its size, which would take three instructions to work out
    Peers peers_;
    // Of implicit peers: the rest of their names, and those places of that which are proved.
    std::unordered_map<const Peer*, Alternates> alternates_;
    std::unordered_multimap<Place, Peer*, Place::Hash> by_alias_;
    AddressTable* addresses_ = nullptr;
    std::size_t implicit_ = 0;
};

}  // namespace srd::rdm
