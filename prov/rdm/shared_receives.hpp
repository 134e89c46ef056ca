// A shared receive context: receives that any of several endpoints' messages may take. Messages that come
// first stay with their endpoints. All of them have one worker, whose lock callers hold.
#pragma once

#include "rdm/posted_receives.hpp"

namespace srd::rdm {

class Receiver;
class SharedReceives;
struct Holding;

// A receiver's part in one. Its own bindings say how the receives that it takes are reported.
struct Sharer : Hook<>, Hook<Holding> {
    Sharer(SharedReceives& shared, Receiver& receiver, std::uint64_t forced_flags, Tally* counter)
        : shared(shared), receiver(receiver), forced_flags(forced_flags), counter(counter) {}

    SharedReceives& shared;
    Receiver& receiver;
    std::uint64_t forced_flags;
    Tally* counter;
};

class SharedReceives {
public:
    ReceiveQueues& queues() { return queues_; }
    void add(Sharer& sharer) { sharers_.push_back(sharer); }
    void note_held_message(Sharer& sharer) {
        if (!sharer.Hook<Holding>::linked()) holding_.push_back(sharer);
    }

    void post(const Request& request);
    void cancel(const void* context);
    void revoke(const MemoryOwner& region);
    // Through any endpoint that is left, since the context has no queue of its own.
    void report_cancelled(const Report& report);

private:
    void probe(const Request& request);
    void withdraw(Receive& receive);

    ReceiveQueues queues_;
    List<Sharer> sharers_;
    List<Sharer, Holding> holding_;  // at least those that hold messages
};

}  // namespace srd::rdm
