// When an endpoint gives back the memory that a burst took, and when it checks on peers that nothing waits
// for.
#pragma once

#include <malloc.h>

#include <cstdint>
#include <utility>

#include "base/bytes.hpp"
#include "base/clock.hpp"
#include "base/deferred.hpp"

namespace srd::rdm {

class Housekeeping {
public:
    static constexpr Duration interval = 1s;

    // A busy endpoint would soon need its memory again, so it gives it back only now and then.
    bool is_time_to_trim(std::uint64_t operations_so_far) {
        const bool busy = operations_so_far - std::exchange(operations_, operations_so_far) > 10'000;
        sweeps_put_off_ = busy ? (sweeps_put_off_ + 1) % 10 : 0;
        return sweeps_put_off_ == 0;
    }

    // The allocator keeps the small blocks that were freed, unless it is asked.
    static void return_to_kernel(std::size_t freed, Deferred& deferred) try {
        if (freed >= 2 * MiB) deferred.add([] { ::malloc_trim(0); });
    } catch (const std::bad_alloc&) {
        return;  // then it has none
    }

    // Strangers are checked once in each `period`, for as long as `check` says that there are any.
    void check_strangers(Time now, Duration period, auto check) {
        if (check_at_ == never)
            check_at_ = now + period;
        else if (check_at_ <= now)
            check_at_ = check() ? now + period : never;
    }
    void forget_strangers() { check_at_ = never; }
    Time next_check() const { return check_at_; }

private:
    std::uint64_t operations_ = 0;
    unsigned sweeps_put_off_ = 0;
    Time check_at_ = never;
};

}  // namespace srd::rdm
