// RDMA as one copy between processes. The source checks a range and lends it, and the sink copies it.
//
// The sink also reads a word of the source's, before and after the bytes. The source changes that word to
// take its loans back, and so never waits for a sink.
#pragma once

#include <sys/types.h>

#include "emulator/memory.hpp"
#include "packet.hpp"

namespace efasim {

struct Loan {
    // Below this, two more system calls cost more than the second copy.
    static constexpr std::size_t least_size = 32 * srd::KiB;
    static constexpr std::size_t largest_size = 2 * srd::MiB;

    std::uint64_t address;
    std::uint64_t length;
    std::uint64_t seal_address;
    std::uint64_t seal;

    static Loan of(Bytes memory, std::uint32_t key);
    // These may spoil other loans too.
    static void recall(std::uint32_t key);
    static void recall_all();

    // Gives ok, loan_spoilt or loans_refused.
    Status copy(pid_t lender, MutableBytes to) const;
};

}  // namespace efasim
