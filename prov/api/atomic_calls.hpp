#pragma once

#include <rdma/fi_atomic.h>

#include "api/posting.hpp"

namespace srd::api {

// One of the program's arrays of elements.
struct Elements {
    const fi_ioc* parts = nullptr;
    void** descriptors = nullptr;
    std::size_t count = 0;
};

ssize_t post_atomic(const Call& call, rdm::AtomicForm form, const fi_msg_atomic& message,
                    Elements results = {}, Elements compares = {});

// The calls that ask whether an operation is valid, and no others.
extern fi_ops_atomic atomic_queries;

int query_atomic(fid_domain* domain, fi_datatype datatype, fi_op op, fi_atomic_attr* attributes,
                 std::uint64_t flags);

}  // namespace srd::api
