// What a program asks of an endpoint, already checked.
#pragma once

#include <rdma/fabric.h>

#include "memory/buffers.hpp"
#include "memory/regions.hpp"
#include "rdm/atomics.hpp"
#include "rdm/wire.hpp"

namespace srd::rdm {

class Counter;

struct Request {
    // As in its completion: FI_MSG, FI_TAGGED, FI_RMA or FI_ATOMIC, with FI_SEND, FI_RECV, FI_READ or
    // FI_WRITE.
    std::uint64_t kind = 0;
    // libfabric's operation flags. Without FI_COMPLETION, only an error makes an entry.
    std::uint64_t flags = 0;
    fi_addr_t peer = FI_ADDR_UNSPEC;
    void* context = nullptr;
    std::uint64_t tag = 0;
    std::uint64_t ignore = 0;
    std::uint64_t data = 0;
    Counter* counter = nullptr;
    Buffers buffers;

    // Field by field: they have only just been stored, and a wider load would wait for the store queue.
    Request copy() const { return {kind, flags, peer, context, tag, ignore, data, counter, buffers}; }
};

using RemoteRanges = InlineVector<RemoteRange, wire::max_ranges>;

// RMA or an atomic. The ranges are in bytes, and add up to the size of the transfer.
struct RemoteRequest : Request {
    RemoteRanges ranges;
    Atomic atomic;
    Buffers compares;
    Buffers results;

    RemoteRequest copy() const { return {Request::copy(), ranges, atomic, compares, results}; }
    bool uses(const MemoryOwner& region) const {
        return buffers.belongs_to(region) || compares.belongs_to(region) || results.belongs_to(region);
    }
};

}  // namespace srd::rdm
