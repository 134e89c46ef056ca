#pragma once

#include <sys/random.h>

#include <concepts>

#include "base/cancellation.hpp"
#include "base/error.hpp"

namespace srd {

// A number that a stranger cannot guess. Never 0, which stands for "none".
template <std::unsigned_integral T>
T unguessable() {
    T value = 0;
    while (value == 0) {
        if (uncancelled(::getrandom, &value, sizeof value, 0) < 0 && errno != EINTR) checked(-1, "getrandom");
    }
    return value;
}

}  // namespace srd
