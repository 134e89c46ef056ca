// fi_poll(3): drives several queues and counters, and says which have news.
#pragma once

#include <list>

#include "api/completion_queue.hpp"
#include "api/counter.hpp"

namespace srd::api {

class PollSetHandle final : public DomainObject<PollSetHandle, fid_poll, FI_CLASS_POLL> {
public:
    PollSetHandle(Domain& domain, const fi_poll_attr& attributes);

    void add(::fid* object);
    void remove(::fid* object);
    int poll(std::span<void*> contexts);
    void close();

private:
    struct Member {
        bool has_news();

        ::fid* object;
        Use<QueueHandle> queue;
        Use<CounterHandle> counter;
        std::pair<std::uint64_t, std::uint64_t> counts;  // as they were last reported
    };

    std::mutex mutex_;
    std::list<Member> members_;
};

}  // namespace srd::api
