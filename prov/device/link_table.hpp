// A network queue pair's links, by their random id and by their peer's place.
#pragma once

#include <unordered_map>

#include "base/random.hpp"
#include "device/address.hpp"

namespace srd {

// `Link` has id() and peer(), and is built from its id followed by whatever add() is given.
template <class Link, class Id>
class LinkTable {
public:
    template <class... Arguments>
    Link& add(Arguments&&... arguments) {
        Id id{};
        do id = Id{unguessable<std::underlying_type_t<Id>>()};
        while (links_.contains(id));
        Link& link = links_.try_emplace(id, id, std::forward<Arguments>(arguments)...).first->second;
        by_place_.emplace(link.peer().place(), &link);
        return link;
    }

    void remove(Link& link) {
        auto entry = by_place_.equal_range(link.peer().place()).first;
        while (entry->second != &link) ++entry;
        by_place_.erase(entry);
        last_found_ = nullptr;
        links_.erase(link.id());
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
        for (auto [entry, end] = by_place_.equal_range(place); entry != end; ++entry) {
            if (wanted(*entry->second)) return entry->second;
        }
        return nullptr;
    }

    // Over pairs of an id and its link.
    auto begin() { return links_.begin(); }
    auto end() { return links_.end(); }
    auto begin() const { return links_.begin(); }
    auto end() const { return links_.end(); }

private:
    std::unordered_map<Id, Link> links_;
    std::unordered_multimap<Place, Link*, Place::Hash> by_place_;
    Link* last_found_ = nullptr;
};

}  // namespace srd
