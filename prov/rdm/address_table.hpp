// The addresses that a program has inserted. Several endpoints may share it: they read it under their
// workers' locks, and whoever changes it holds all of those.
#pragma once

#include <rdma/fabric.h>

#include <set>
#include <unordered_map>
#include <vector>

#include "base/list.hpp"
#include "device/device.hpp"

namespace srd::rdm {

class AddressTable {
public:
    struct Entry {
        Address address;
        std::size_t references = 0;
        fi_addr_t source_id = FI_ADDR_NOTAVAIL;  // what completions report
        DeviceResource handle;
    };

    class Observer : public Hook<> {
    public:
        virtual void on_insert(fi_addr_t index, const Address& address) = 0;
        virtual void on_remove(fi_addr_t index, const Address& address) = 0;

    protected:
        ~Observer() = default;
    };

    // With `user_ids`, completions report only the ids that the program sets.
    explicit AddressTable(bool user_ids = false) : user_ids_(user_ids) {}

    void observe(Observer& observer) { observers_.push_back(observer); }

    // Takes the lowest free index. An endpoint that is there already keeps its own, until removed as often.
    fi_addr_t insert(const Address& address, DeviceResource handle = {});
    void remove(fi_addr_t index);

    // Null unless the index is in use.
    Entry* find(fi_addr_t index) {
        return index < entries_.size() && entries_[index].references > 0 ? &entries_[index] : nullptr;
    }
    // Throws unless it is.
    Entry& at(fi_addr_t index);
    fi_addr_t index_of(const Address& address) const;

private:
    std::vector<Entry> entries_;
    std::set<fi_addr_t> free_;
    std::unordered_multimap<std::size_t, fi_addr_t> by_place_;  // by its hash, which halves a node
    List<Observer> observers_;
    bool user_ids_;
};

}  // namespace srd::rdm
