#pragma once

namespace srd {

// Stronger than [[unlikely]], which means one time in ten. The compiler then saves registers around a call on
// that branch, and not throughout the function.
[[gnu::always_inline]] inline bool rarely(bool condition) {
    return __builtin_expect_with_probability(condition, true, 0.0001);
}

// Tells the compiler what it cannot work out. A build with UBSan checks it.
[[gnu::always_inline]] inline void assume(bool condition) {
    if (!condition) __builtin_unreachable();
}

}  // namespace srd
