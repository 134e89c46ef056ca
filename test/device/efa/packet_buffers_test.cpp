#include "device/efa/packet_buffers.hpp"

#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "support/catch.hpp"

namespace srd::efa {
namespace {

TEST_CASE("EFA: the root of a user namespace is held to its limit on locked memory", "[efa]") {
    constexpr int no_namespace = 77;
    const pid_t child = ::fork();
    if (child == 0) {
        const rlimit limit{4 * KiB, 4 * KiB};
        if (::setrlimit(RLIMIT_MEMLOCK, &limit) != 0 || ::unshare(CLONE_NEWUSER) != 0) ::_exit(no_namespace);
        ::_exit(lockable_bytes() == limit.rlim_cur ? 0 : 1);
    }
    int status = 0;
    REQUIRE(::waitpid(child, &status, 0) == child);
    if (WEXITSTATUS(status) == no_namespace) SKIP_BECAUSE("this process may not make a user namespace");
    CHECK(status == 0);
}

}  // namespace
}  // namespace srd::efa
