// RMA and atomics on a peer's mapped heap, by this process's own loads and stores.
//
// The peer grants a region only after it has served us there, and so has applied the AH rule. Whatever would
// fail is left to it as well, so that errors are the same as on any region.
#pragma once

#include "rdm/request.hpp"

namespace srd::rdm {

// Longer copies would hold the worker for too long.
inline constexpr std::size_t max_mapped_access = 16 * MiB;

// For a request whose local buffers are plain. If it gives nothing it has done nothing.
[[gnu::always_inline]] inline std::optional<Status> try_mapped_access(const Lane& lane,
                                                                      const RemoteRequest& request) {
    if (lane.regions.empty() || request.ranges.size() != 1 || (request.flags & FI_REMOTE_CQ_DATA))
        return std::nullopt;
    const RemoteRange range{request.ranges[0].address, request.ranges[0].length, request.ranges[0].key};
    const MappedRegion* const mapped = lane.find(range.key);
    const bool is_atomic = request.kind & FI_ATOMIC;
    const bool writes = is_atomic ? request.atomic.modifies() : !request.is_read();
    const std::uint64_t rights =
        (request.kind & FI_READ ? FI_REMOTE_READ : 0) | (writes ? FI_REMOTE_WRITE : 0);
    const std::optional<Slice> target = mapped ? mapped->region.resolve(range, rights) : std::nullopt;
    if (!target || target->size > max_mapped_access) return std::nullopt;
    if (is_atomic && (!request.atomic.is_in_words(target->bytes()) || !request.results.is_plain()))
        return std::nullopt;

    // As a packet would, it follows all that the caller has done.
    std::atomic_thread_fence(std::memory_order_release);
    if (!writes) std::atomic_thread_fence(std::memory_order_seq_cst);
    if (is_atomic) {
        request.atomic.apply_in_words(target->bytes(), request.buffers.plain(), request.compares.plain(),
                                      request.results.plain());
    } else if (!writes) {
        copy_bytes(request.buffers.start(), target->start, target->size);
    } else {
        if (target->size <= wire::max_ordered_write_size)
            copy_ascending(target->start, request.buffers.plain());
        else
            copy_bytes(target->start, request.buffers.start(), target->size);
        // A completion says that the bytes have landed, and not that they are on their way out of this core.
        if (request.report().observed()) std::atomic_thread_fence(std::memory_order_seq_cst);
    }
    return !(request.kind & FI_READ) || mapped->was_there() ? Status::ok : Status::remote_access;
}

}  // namespace srd::rdm
