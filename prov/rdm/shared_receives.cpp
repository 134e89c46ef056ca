#include "rdm/shared_receives.hpp"

#include "base/error.hpp"
#include "rdm/receiver.hpp"

namespace srd::rdm {

void SharedReceives::post(const Request& request) {
    if (request.flags & (FI_PEEK | FI_CLAIM)) return probe(request);
    Receive& receive = queues_.add(request);
    for (Sharer& sharer : holding_) {
        if (sharer.receiver.unexpected_messages() == 0) {
            holding_.remove(sharer);
        } else if (!sharer.receiver.offer(receive)) {
            return holding_.push_back(sharer);  // so that the others have their turn
        }
    }
}

// With no such message, any of them can say so.
void SharedReceives::probe(const Request& request) {
    Sharer* sharer = holding_.find([&](Sharer& other) { return other.receiver.find_probed(request); });
    if (!sharer) sharer = sharers_.front();
    if (!sharer) refuse(FI_EOPBADSTATE, "no endpoint of the shared receive context is enabled");
    sharer->receiver.post(request);
}

void SharedReceives::cancel(const void* context) {
    if (Receive* receive = queues_.find_with_context(context)) withdraw(*receive);
}

void SharedReceives::revoke(const MemoryOwner& region) {
    queues_.for_users_of(region, [this](Receive& user) { withdraw(user); });
}

void SharedReceives::report_cancelled(const Report& report) {
    if (Sharer* sharer = sharers_.front()) sharer->receiver.report_cancelled(report);
}

void SharedReceives::withdraw(Receive& receive) {
    sharers_.empty() ? queues_.discard(receive) : sharers_.front()->receiver.withdraw(receive);
}

}  // namespace srd::rdm
