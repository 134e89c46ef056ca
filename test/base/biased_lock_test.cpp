#include "base/biased_lock.hpp"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <thread>

#include "support/catch.hpp"

namespace srd {
namespace {

// For the calling thread alone.
bool forbid_membarrier() {
    sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_membarrier, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const sock_fprog filter{std::size(rules), rules};
    return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

bool earns_bias(BiasedLock& lock) {
    for (int count = 0; count < 1000; ++count) {
        const std::lock_guard held(lock);
    }
    BiasedLock::Seat* const seat = lock.enter();
    if (seat) seat->leave();
    return seat;
}

TEST_CASE("a lock whose barrier has failed is biased no more", "[base]") {
    BiasedLock lock;
    if (!earns_bias(lock)) SKIP_BECAUSE("this kernel has no membarrier");
    const bool in_a_batch = GENERATE(false, true);
    bool forbidden = false;
    std::thread([&] {
        forbidden = forbid_membarrier();
        if (in_a_batch) BiasedLock::Unbias().add(lock);
        const std::lock_guard held(lock);
    }).join();
    if (!forbidden) SKIP_BECAUSE("this host has no seccomp filters");
    CHECK_FALSE(earns_bias(lock));
}

}  // namespace
}  // namespace srd
