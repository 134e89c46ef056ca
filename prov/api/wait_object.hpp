// What fi_wait_obj means here. Blocking calls work with every kind; FI_WAIT_FD and FI_WAIT_SET add a
// descriptor.
#pragma once

#include <rdma/fi_eq.h>

#include "api/wait_set.hpp"
#include "completion/waiter.hpp"

namespace srd::api {

class WaitObject {
public:
    explicit WaitObject(fi_wait_obj kind) : kind_(kind == FI_WAIT_UNSPEC ? FI_WAIT_FD : kind) {
        if (kind_ != FI_WAIT_NONE && kind_ != FI_WAIT_YIELD && !has_descriptor())
            refuse(FI_ENOSYS, "the wait object must be FI_WAIT_NONE, UNSPEC, FD, SET or YIELD");
    }

    bool has_descriptor() const { return kind_ == FI_WAIT_FD || kind_ == FI_WAIT_SET; }

    void require_blocking() const {
        if (kind_ == FI_WAIT_NONE) refuse(FI_EINVAL, "the object was opened with FI_WAIT_NONE");
    }
    void require_descriptor() const {
        if (!has_descriptor()) refuse(FI_EINVAL, "the object was not opened with FI_WAIT_FD");
    }

    void control(int command, void* argument, const rdm::Waiter& waiter) const {
        if (command == FI_GETWAITOBJ) {
            required(static_cast<fi_wait_obj*>(argument), "arg") = kind_;
        } else if (command == FI_GETWAIT) {
            if (!waiter.descriptor())
                refuse(FI_ENODATA, "the object has no descriptor; open it with FI_WAIT_FD");
            required(static_cast<int*>(argument), "arg") = *waiter.descriptor();
        } else {
            refuse(FI_ENOSYS, "this object has no control command ", command);
        }
    }

private:
    fi_wait_obj kind_;
};

}  // namespace srd::api
