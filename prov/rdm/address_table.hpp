// The addresses that a program has inserted. Several endpoints may share it: they read it under their
// workers' locks, and whoever changes it holds all of those.
#pragma once

#include <rdma/fabric.h>

#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "base/list.hpp"
#include "device/device.hpp"
#include "device/name.hpp"

namespace srd::rdm {

class AddressTable {
public:
    struct Entry {
        Address address;
        std::size_t references = 0;
        fi_addr_t source_id = FI_ADDR_NOTAVAIL;  // what completions report
        DeviceResource handle;
    };

    struct Position {
        fi_addr_t index;
        std::size_t context;
    };

    // It hears of each context of a name.
    class Observer : public Hook<> {
    public:
        virtual void on_insert(fi_addr_t index, const Address& address) = 0;
        virtual void on_remove(fi_addr_t index, const Address& address) = 0;

    protected:
        ~Observer() = default;
    };

    // With `user_ids`, completions report only the ids that the program sets.
    // The top `context_bits` of an fi_addr_t choose a peer's receive context.
    explicit AddressTable(bool user_ids = false, unsigned context_bits = 0)
        : user_ids_(user_ids), context_bits_(context_bits) {}

    void observe(Observer& observer) { observers_.push_back(observer); }

    // Takes the lowest free index. An endpoint that is there already keeps its own, until removed as often.
    fi_addr_t insert(const Name& name, DeviceResource handle = {});
    void remove(fi_addr_t index);

    // Null unless the index is in use.
    Entry* find(fi_addr_t index) {
        return index < entries_.size() && entries_[index].references > 0 ? &entries_[index] : nullptr;
    }
    // Throws unless it is.
    Entry& at(fi_addr_t index);
    fi_addr_t index_of(const Address& address) const;

    Position split(fi_addr_t address) const {
        if (context_bits_ == 0) return {address, 0};
        return {address << context_bits_ >> context_bits_, address >> (64 - context_bits_)};
    }
    // Also finds a scalable endpoint by any of its contexts.
    std::optional<Position> locate(const Address& address) const;
    // Of an index that is in use.
    Name name_at(fi_addr_t index) const;
    bool has_scalable_peers() const { return !scalable_.empty(); }

private:
    fi_addr_t insert_first(const Address& address, DeviceResource handle);
    Name with_following_ports(const Address& first) const;
    void add_contexts(fi_addr_t index, const Name& name);
    void drop_contexts(fi_addr_t index, std::size_t from);
    void unlist(const Address& address, fi_addr_t index);

    std::vector<Entry> entries_;
    std::set<fi_addr_t> free_;
    std::unordered_multimap<std::size_t, fi_addr_t> by_place_;  // by its hash, which halves a node
    // Of the entries that have them.
    std::unordered_map<fi_addr_t, Name> scalable_;
    std::unordered_map<fi_addr_t, Alternates> alternates_;
    List<Observer> observers_;
    bool user_ids_;
    unsigned context_bits_;
};

}  // namespace srd::rdm
