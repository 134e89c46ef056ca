// The events of connections, and what the program writes. All other control operations are synchronous.
#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "api/hints.hpp"
#include "api/wait_object.hpp"
#include "device/status.hpp"

namespace srd::api {

class EventQueue final : public Object<EventQueue, fid_eq, FI_CLASS_EQ> {
public:
    struct Event {
        std::uint32_t kind = 0;
        ::fid* subject = nullptr;  // null if the program wrote it
        InfoPointer info{nullptr, fi_freeinfo};
        std::vector<std::byte> data;
        int error = 0;
        Status status = Status::ok;
    };
    // They can be made beforehand, so that adding them cannot fail.
    using Events = std::list<Event>;

    EventQueue(Fabric& fabric, const fi_eq_attr& attributes, void* context);

    // These two take no other lock.
    void add(Events events) noexcept;
    Events forget(const ::fid& subject);

    ssize_t read(std::uint32_t& kind, MutableBytes entry, std::uint64_t flags, Time deadline);
    ssize_t read_error(fi_eq_err_entry& entry, std::uint64_t flags);
    bool try_wait();
    bool ours_to_close() const { return ::getpid() == process_; }
    const WaitObject& wait_object() const { return wait_object_; }
    void control(int command, void* argument) { wait_object_.control(command, argument, waiter_); }

private:
    Use<Fabric> fabric_;
    pid_t process_ = ::getpid();
    WaitObject wait_object_;
    std::mutex mutex_;
    rdm::Waiter waiter_;
    Events events_;
    Events errors_;
    std::vector<std::byte> error_data_;  // of the last one that was read
    WaitSet::Membership membership_;
};

}  // namespace srd::api
