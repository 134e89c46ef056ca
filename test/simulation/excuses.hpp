// Which hosts have been kept from each other for so long that they may have given up.
#pragma once

#include "simulation/record.hpp"

namespace srd::test {

class Excuses {
public:
    // What either posts to the other up to that time may fail.
    void add(const Place& one, const Place& other, Time until) {
        for (Excuse* excuse : {&excuses_[{one, other}], &excuses_[{other, one}]})
            *excuse = {std::max(excuse->until, until), true};
    }

    // For an error that was reported by `now`. One side may have given up unheard. The other finds that out,
    // once, when it next uses the link.
    bool use_for(const Record& record, Time now) {
        Excuse& excuse = excuses_[places_of(record)];
        if (excuse.link_may_be_stale && now > excuse.until) excuse = {now, false};
        return record.posted_at <= excuse.until;
    }

    // For an error that nobody would have been told of.
    bool cover(const Record& record) const {
        const auto found = excuses_.find(places_of(record));
        return found != excuses_.end() &&
               (found->second.link_may_be_stale || record.posted_at <= found->second.until);
    }

private:
    struct Excuse {
        Time until{};
        bool link_may_be_stale = false;
    };

    static std::pair<Place, Place> places_of(const Record& record) {
        return {record.owner->address.place(), record.peer->address.place()};
    }

    std::map<std::pair<Place, Place>, Excuse> excuses_;
};

}  // namespace srd::test
