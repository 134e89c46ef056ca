// What the machine allows: plain loops, paced and checked like the tests over libfabric.
#pragma once

#include <netinet/in.h>

#include <array>
#include <atomic>
#include <memory>

#include "workload.hpp"

namespace bench {

// The memory that the two sides of a limit share.
struct SharedBuffers {
    // Two lines apart, since a processor fetches lines in pairs.
    struct alignas(128) Line {
        std::atomic<std::uint64_t> count;
        std::array<std::byte, 56> data;
    };
    struct alignas(64) Message {
        std::atomic<std::uint64_t> count;
        std::uint64_t word;
    };
    using Slot = std::array<std::byte, 32 * KiB>;

    Line from_leader;
    Line from_follower;
    std::array<Slot, 16> ring;
    std::array<Message, 512> lines;
};

// `address` is this side's own, for the limits that use the network.
std::unique_ptr<Workload> make_limit(const Role& role, SharedBuffers& shared, in_addr address);

}  // namespace bench
