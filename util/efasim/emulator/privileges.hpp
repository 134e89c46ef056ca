// What the kernel lets this process do.
#pragma once

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "base/bytes.hpp"
#include "host/config.hpp"

namespace efasim {

inline bool has_capability(unsigned capability) {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
    return ::syscall(SYS_capget, &header, sets.data()) == 0 &&
           (sets[CAP_TO_INDEX(capability)].effective & CAP_TO_MASK(capability));
}

// Only root can raise the kernel's stock limit, and EFA's installer lifts it, so that one stands for none.
inline std::uint64_t lockable_bytes() {
    constexpr rlim_t stock_limit = 8 * srd::MiB;
    if (const auto given = Config::current().max_locked) return *given;
    rlimit limit{};
    ::getrlimit(RLIMIT_MEMLOCK, &limit);
    const bool lifted =
        limit.rlim_cur == RLIM_INFINITY || limit.rlim_cur == stock_limit || has_capability(CAP_IPC_LOCK);
    return lifted ? UINT64_MAX : limit.rlim_cur;
}

}  // namespace efasim
