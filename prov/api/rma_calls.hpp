#pragma once

#include <rdma/fi_rma.h>

#include "api/posting.hpp"

namespace srd::api {

// `direction` is FI_READ or FI_WRITE.
ssize_t post_rma(const Call& call, std::uint64_t direction, const fi_msg_rma& message);

// Not by braces, with which GCC clears every unused part and range.
rdm::RemoteRequest remote_request(std::uint64_t kind, const auto& message) {
    rdm::RemoteRequest request;
    request.kind = kind;
    request.peer = message.addr;
    request.context = message.context;
    request.data = message.data;
    return request;
}

// Adds ranges for the first `length` bytes of the program's remote vector, whose lengths count `unit` bytes
// each.
template <class Part>
void add_ranges(rdm::RemoteRanges& ranges, const Part* parts, std::size_t count, std::size_t length,
                std::size_t unit) {
    for (const auto& [address, units, key] : parts_of(parts, count, limits::rma_iov_count)) {
        const std::size_t taken = std::min(std::min(units, length) * unit, length);
        ranges.push_back({address, taken, key});
        length -= taken;
    }
    if (length > 0)
        refuse(FI_EINVAL, "the remote ranges are ", length, " bytes shorter than the local buffers");
}

}  // namespace srd::api
