// What a program asks of an endpoint, already checked.
#pragma once

#include <rdma/fabric.h>

#include "completion/counter.hpp"
#include "memory/buffers.hpp"
#include "rdm/wire.hpp"

namespace srd::rdm {

// The completion levels at which a send waits for a receipt.
inline constexpr std::uint64_t receipt_levels = FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

// A request is first tried the quick way, which calls out only after it has succeeded, and so keeps all in
// registers. Wherever the full way would have more to do, it gives up and has changed nothing.
enum class Way { quick, full };

// Report::flags, beyond libfabric's: the program has closed the context that it was posted to.
inline constexpr std::uint64_t disowned = 1ULL << 61;

// All that it takes to tell the program how an operation ended.
struct Report {
    std::uint64_t kind = 0;
    std::uint64_t flags = 0;
    void* context = nullptr;
    Tally* counter = nullptr;
    std::size_t length = 0;
    std::uint64_t tag = 0;
    std::uint64_t data = 0;
    void* buffer = nullptr;

    // Whether anybody can see it succeed.
    bool observed() const { return (flags & FI_COMPLETION) || counter; }
    void disown() {
        flags = (flags & ~FI_COMPLETION) | disowned;
        counter = nullptr;
    }
};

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
    Tally* counter = nullptr;
    Buffers buffers;

    // Field by field: they have only just been stored, and a wider load would wait for the store queue.
    Request copy() const { return {kind, flags, peer, context, tag, ignore, data, counter, buffers}; }

    Report report() const {
        return {kind,           flags, context, counter,
                buffers.size(), tag,   0,       kind & FI_RECV ? buffers.start() : nullptr};
    }
    wire::Message head(std::uint32_t number = 0) const {
        const int bits =
            (kind & FI_TAGGED ? wire::tagged : 0) | (flags & FI_REMOTE_CQ_DATA ? wire::has_data : 0);
        return {static_cast<std::uint8_t>(bits), number, tag, flags & FI_REMOTE_CQ_DATA ? data : 0,
                buffers.size()};
    }
};

using RemoteRanges = wire::Ranges;

// RMA or an atomic. The ranges are in bytes, and add up to the size of the transfer.
struct RemoteRequest : Request {
    RemoteRanges ranges;
    Atomic atomic;
    Buffers compares;
    Buffers results;

    bool is_read() const { return kind == (FI_RMA | FI_READ); }
    // Where the bytes go that it fetches. A choice between references would keep the request in memory.
    Buffers destination() const {
        if (is_read()) return buffers;
        return results;
    }
    bool uses(const MemoryOwner& region) const {
        return buffers.belongs_to(region) || compares.belongs_to(region) || results.belongs_to(region);
    }

    Report report() const {
        return {kind, flags, context, counter, std::max(buffers.size(), results.size())};
    }
    [[gnu::always_inline]] wire::Access head(std::uint32_t number = 0) const {
        using wire::Kind;
        const int bits = (flags & FI_REMOTE_CQ_DATA ? wire::has_data : 0) |
                         (kind == (FI_ATOMIC | FI_READ) ? wire::fetching : 0);
        wire::Access access(kind & FI_ATOMIC ? Kind::atomic
                            : is_read()      ? Kind::read
                                             : Kind::write,
                            static_cast<std::uint8_t>(bits), number);
        // Field by field, as in copy().
        access.atomic.datatype = atomic.datatype;
        access.atomic.op = atomic.op;
        access.data = data;
        for (std::size_t index = 0; index < ranges.size(); ++index)
            access.ranges.push_back({ranges[index].address, ranges[index].length, ranges[index].key});
        return access;
    }
};

}  // namespace srd::rdm
