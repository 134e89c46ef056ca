#include "loan.hpp"

#include <sys/syscall.h>
#include <sys/uio.h>

#include "base/random.hpp"

namespace efasim {
namespace {

// A seal is drawn when it is first needed, so that a process with a dead lender's number has no such word.
std::array<std::atomic<std::uint64_t>, 256> seals;

std::atomic<std::uint64_t>& seal_for(std::uint32_t key) { return seals[key % seals.size()]; }

}  // namespace

Loan Loan::of(Bytes memory, std::uint32_t key) {
    std::atomic<std::uint64_t>& seal = seal_for(key);
    if (seal == 0) seal = srd::unguessable<std::uint64_t>();
    return {address_of(memory.data()), memory.size(), address_of(&seal), seal};
}

void Loan::recall(std::uint32_t key) { seal_for(key) = 0; }

void Loan::recall_all() {
    for (std::atomic<std::uint64_t>& seal : seals) seal = 0;
}

Status Loan::copy(pid_t lender, MutableBytes to) const {
    std::uint64_t found = 0;
    const iovec ours[] = {{to.data(), length}, {&found, sizeof found}};
    const iovec theirs[] = {{memory_at(address, length).data(), length},
                            {memory_at(seal_address, sizeof seal).data(), sizeof seal}};
    // The seal alone, and then the bytes and the seal.
    for (const unsigned long first : {1UL, 0UL}) {
        found = 0;
        if (::syscall(SYS_process_vm_readv, lender, ours + first, 2 - first, theirs + first, 2 - first, 0UL) <
            0)
            return errno == EFAULT ? loan_spoilt : loans_refused;
        if (found != seal) return loan_spoilt;
    }
    return Status::ok;
}

}  // namespace efasim
