// The provider's control operations are all synchronous, so an event queue holds only what the program
// writes.
#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "api/fabric.hpp"
#include "api/wait_object.hpp"
#include "base/bytes.hpp"

namespace srd::api {

class EventQueue final : public Object<EventQueue, fid_eq, FI_CLASS_EQ> {
public:
    EventQueue(Fabric& fabric, const fi_eq_attr& attributes, void* context);

    ssize_t write(std::uint32_t kind, Bytes entry);
    ssize_t read(std::uint32_t& kind, MutableBytes entry, std::uint64_t flags, Time deadline);
    bool try_wait();
    const WaitObject& wait_object() const { return wait_object_; }
    void control(int command, void* argument) { wait_object_.control(command, argument, waiter_); }

private:
    struct Event {
        std::uint32_t kind;
        std::vector<std::byte> entry;
    };

    Use<Fabric> fabric_;
    WaitObject wait_object_;
    std::mutex mutex_;
    rdm::Waiter waiter_;
    std::deque<Event> events_;
};

}  // namespace srd::api
