#include "rdm/address_table.hpp"

#include "base/error.hpp"

namespace srd::rdm {

fi_addr_t AddressTable::insert(const Address& address, DeviceResource handle) {
    if (const fi_addr_t known = index_of(address); known != FI_ADDR_NOTAVAIL) {
        ++entries_[known].references;
        return known;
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
    auto position = by_place_.equal_range(Place::Hash{}(entry.address.place())).first;
    while (position->second != index) ++position;
    by_place_.erase(position);
    entry.handle.reset();
    for (Observer& observer : observers_) observer.on_remove(index, entry.address);
}

AddressTable::Entry& AddressTable::at(fi_addr_t index) {
    Entry* entry = find(index);
    if (!entry)
        refuse(FI_EINVAL, "fi_addr_t ", index, " is not in the address vector; insert the peer first");
    return *entry;
}

fi_addr_t AddressTable::index_of(const Address& address) const {
    for (auto [position, end] = by_place_.equal_range(Place::Hash{}(address.place())); position != end;
         ++position) {
        if (entries_[position->second].address.same_endpoint(address)) return position->second;
    }
    return FI_ADDR_NOTAVAIL;
}

}  // namespace srd::rdm
