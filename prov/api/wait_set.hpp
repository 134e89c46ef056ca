// fi_poll(3): one descriptor for several queues and counters, each of which has one of its own.
#pragma once

#include <rdma/fi_eq.h>

#include <mutex>
#include <vector>

#include "api/fabric.hpp"
#include "base/descriptor.hpp"

namespace srd::api {

// Whether the program may block on the descriptor of a queue, a counter or a wait set.
bool may_block_on(fid* object);

class WaitSet final : public Object<WaitSet, fid_wait, FI_CLASS_WAIT> {
public:
    // Of an object that was opened with FI_WAIT_SET. It is the object's last member, so that it leaves first.
    class Membership {
    public:
        Membership(fi_wait_obj kind, fid_wait* set, ::fid& member, std::optional<int> descriptor);
        Membership(const Membership&) = delete;
        ~Membership();

    private:
        Use<WaitSet> set_;
        ::fid& member_;
        int descriptor_;
    };

    WaitSet(Fabric& fabric, const fi_wait_attr& attributes);

    int wait(int timeout_ms);
    bool try_wait();
    void control(int command, void* argument);

private:
    Use<Fabric> fabric_;
    fi_wait_obj kind_;
    Descriptor epoll_;
    std::mutex mutex_;
    std::vector<::fid*> members_;
};

}  // namespace srd::api
