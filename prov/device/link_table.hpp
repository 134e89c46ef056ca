// A network queue pair's links, by their random id and by their peer's place.
#pragma once

#include <unordered_map>

#include "base/random.hpp"
#include "device/address.hpp"

namespace srd {

// `Link` has id() and peer(), and is built from its id followed by whatever add() is given. An id
// has `bits` bits, and is never 0.
template <class Link, class Id, unsigned bits = 8 * sizeof(Id)>
class LinkTable {
public:
    template <class... Arguments>
    Link& add(Arguments&&... arguments) {
        Id id{};
        do id = Id{unguessable<std::underlying_type_t<Id>>() >> (8 * sizeof(Id) - bits)};
        while (id == Id{} || links_.contains(id));
        Link& link = links_.try_emplace(id, id, std::forward<Arguments>(arguments)...).first->second;
        try {
            by_place_.emplace(hash(link.peer().place()), &link);
        } catch (...) {
            links_.erase(id);
            throw;
        }
        return link;
    }

    void remove(Link& link) {
        auto entry = by_place_.equal_range(hash(link.peer().place())).first;
        while (entry->second != &link) ++entry;
        by_place_.erase(entry);
        last_found_ = nullptr;
        links_.erase(link.id());
        shrink(links_);
        shrink(by_place_);
    }

    Link* find(Id id) {
        if (!last_found_ || last_found_->id() != id) {
            const auto found = links_.find(id);
            last_found_ = found == links_.end() ? nullptr : &found->second;
        }
        return last_found_;
    }

    template <class Predicate>
    Link* find(const Place& place, Predicate wanted) {
        for (auto [entry, end] = by_place_.equal_range(hash(place)); entry != end; ++entry) {
            if (entry->second->peer().place() == place && wanted(*entry->second)) return entry->second;
        }
        return nullptr;
    }

    std::size_t size() const { return links_.size(); }

    // In an order that does not depend on the random ids, so that a simulation can be replayed.
    template <class Visit>
    void for_each(Visit visit) {
        for (const auto& entry : by_place_) visit(*entry.second);
    }

private:
    static constexpr Place::Hash hash{};

    static void shrink(auto& map) try {
        if (map.bucket_count() > 8 * map.size() + 16) map.rehash(2 * map.size());
    } catch (const std::bad_alloc&) {
        return;  // the larger table will do
    }

    std::unordered_map<Id, Link> links_;
    std::unordered_multimap<std::size_t, Link*> by_place_;  // by its hash, which halves a node
    Link* last_found_ = nullptr;
};

}  // namespace srd
