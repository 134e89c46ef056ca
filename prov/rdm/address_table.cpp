#include "rdm/address_table.hpp"

#include "base/error.hpp"

namespace srd::rdm {

fi_addr_t AddressTable::insert(const Name& name, DeviceResource handle) {
    const fi_addr_t index = insert_first(name.first, std::move(handle));
    const bool guessed = name.first.qkey == Address::any_qkey && context_bits_ > 0;
    try {
        if (!name.alternates.empty()) alternates_.try_emplace(index, name.alternates);
        if (!scalable_.contains(index))
            add_contexts(index, guessed ? with_following_ports(name.first) : name);
    } catch (const std::bad_alloc&) {
        drop_contexts(index, 1);
        remove(index);
        throw;
    }
    return index;
}

fi_addr_t AddressTable::insert_first(const Address& address, DeviceResource handle) {
    if (const std::optional<Position> known = locate(address); known && known->context == 0) {
        ++entries_[known->index].references;
        return known->index;
    } else if (known && entries_[known->index].address.qkey == Address::any_qkey) {
        drop_contexts(known->index, known->context);  // the guess went too far
    }
    if (free_.empty()) free_.insert(entries_.size());
    const fi_addr_t index = *free_.begin();
    if (index == entries_.size()) entries_.emplace_back();
    by_place_.emplace(Place::Hash{}(address.place()), index);
    free_.erase(free_.begin());
    entries_[index] = {address, 1, user_ids_ ? FI_ADDR_NOTAVAIL : index, std::move(handle)};
    for (Observer& observer : observers_) observer.on_insert(index, address);
    return index;
}

void AddressTable::remove(fi_addr_t index) {
    Entry& entry = at(index);
    if (entry.references == 1) free_.insert(index);
    if (--entry.references > 0) return;
    drop_contexts(index, 1);
    alternates_.erase(index);
    entry.handle.reset();
    unlist(entry.address, index);
}

void AddressTable::unlist(const Address& address, fi_addr_t index) {
    auto position = by_place_.equal_range(Place::Hash{}(address.place())).first;
    while (position->second != index) ++position;
    by_place_.erase(position);
    for (Observer& observer : observers_) observer.on_remove(index, address);
}

// A host and a port do not say how many contexts there are. They may go up to the next port that is inserted.
Name AddressTable::with_following_ports(const Address& first) const {
    Name name(first);
    const std::size_t most = std::min(Name::max_contexts, std::size_t{1} << context_bits_);
    for (Address next = first; name.contexts < most && ++next.qpn != 0 && !locate(next);)
        name.add_context(next.qpn);
    name.receivers = name.contexts;
    return name;
}

void AddressTable::add_contexts(fi_addr_t index, const Name& name) {
    if (name.contexts == 1) return;
    Name& listed = scalable_.emplace(index, entries_[index].address).first->second;
    listed.receivers = name.receivers;
    for (std::size_t context = 1; context < name.contexts; ++context) {
        by_place_.emplace(Place::Hash{}(name.context(context).place()), index);
        listed.add_context(name.context(context).qpn);
        for (Observer& observer : observers_) observer.on_insert(index, listed.context(context));
    }
}

void AddressTable::drop_contexts(fi_addr_t index, std::size_t from) {
    const auto found = scalable_.find(index);
    if (found == scalable_.end()) return;
    Name& name = found->second;
    while (name.contexts > from) unlist(name.context(--name.contexts), index);
    name.receivers = std::min(name.receivers, name.contexts);
    if (name.contexts == 1) scalable_.erase(found);
}

Name AddressTable::name_at(fi_addr_t index) const {
    const auto found = scalable_.find(index);
    Name name = found == scalable_.end() ? entries_[index].address : found->second;
    if (const auto listed = alternates_.find(index); listed != alternates_.end())
        name.alternates = listed->second;
    return name;
}

AddressTable::Entry& AddressTable::at(fi_addr_t index) {
    Entry* entry = find(index);
    if (!entry)
        refuse(FI_EINVAL, "fi_addr_t ", index, " is not in the address vector; insert the peer first");
    return *entry;
}

fi_addr_t AddressTable::index_of(const Address& address) const {
    const std::optional<Position> position = locate(address);
    return position ? position->index : FI_ADDR_NOTAVAIL;
}

std::optional<AddressTable::Position> AddressTable::locate(const Address& address) const {
    std::optional<Position> found;
    for (auto [position, end] = by_place_.equal_range(Place::Hash{}(address.place())); position != end;
         ++position) {
        const fi_addr_t index = position->second;
        if (entries_[index].address.same_endpoint(address)) return Position{index, 0};
        const Name name = name_at(index);
        for (std::size_t context = 1; context < name.contexts; ++context) {
            if (name.context(context).same_endpoint(address)) found = {index, context};
        }
    }
    return found;
}

}  // namespace srd::rdm
