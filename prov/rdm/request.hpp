// What a program asks of an endpoint, already checked.
#pragma once

#include <rdma/fabric.h>

#include "base/inline_vector.hpp"
#include "memory/buffers.hpp"
#include "memory/regions.hpp"
#include "rdm/atomics.hpp"
#include "rdm/wire.hpp"

namespace srd::rdm {

class Counter;

// The completion levels at which a send waits for a reply.
inline constexpr std::uint64_t answered_levels = FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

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

    std::uint8_t wire_flags() const {
        return (kind & FI_TAGGED ? wire::tagged : 0) | (flags & FI_REMOTE_CQ_DATA ? wire::has_data : 0) |
               ((kind & FI_ATOMIC) && (kind & FI_READ) ? wire::fetching : 0);
    }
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

    bool uses(const MemoryOwner& region) const {
        return buffers.belongs_to(region) || compares.belongs_to(region) || results.belongs_to(region);
    }
};

}  // namespace srd::rdm
