// The CPU's atomics on aligned words of up to 16 bytes. std::atomic would take a lock for the widest, which
// no other process knows.
#pragma once

#include <sys/auxv.h>
#include <sys/mman.h>

#include <atomic>
#include <tuple>

#include "base/descriptor.hpp"

namespace srd {

__extension__ using Int128 = __int128;
__extension__ using Uint128 = unsigned __int128;

template <std::size_t size>
using WordOf =
    std::tuple_element_t<std::countr_zero(size),
                         std::tuple<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t, Uint128>>;

// Whether a store to ordinary memory at this address would succeed. Nothing before Linux 5.14.
inline std::optional<bool> cpu_may_store(std::byte* address) {
    constexpr int populate_write = 23;  // MADV_POPULATE_WRITE, which older headers lack
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(address) % page_size();
    if (::madvise(address - offset, page_size(), populate_write) == 0) return true;
    return ::madvise(nullptr, 0, populate_write) == 0 ? std::optional(false) : std::nullopt;
}

// On failure `expected` becomes what is there.
template <class Word>
bool swap_word(Word& word, Word& expected, Word desired) {
    return std::atomic_ref(word).compare_exchange_strong(expected, desired);
}

inline bool swap_word(Uint128& word, Uint128& expected, Uint128 desired) {
#ifdef __x86_64__
    auto low = static_cast<std::uint64_t>(expected), high = static_cast<std::uint64_t>(expected >> 64);
    asm volatile("lock cmpxchg16b %0"
                 : "+m"(word), "+a"(low), "+d"(high)
                 : "b"(static_cast<std::uint64_t>(desired)), "c"(static_cast<std::uint64_t>(desired >> 64))
                 : "memory", "cc");
    const Uint128 found = Uint128{high} << 64 | low;
#else
    const Uint128 found = __sync_val_compare_and_swap(&word, expected, desired);
#endif
    return std::exchange(expected, found) == found;
}

template <class Word>
Word load_word(Word& word, bool /*known_writable*/) {
    return std::atomic_ref(word).load();
}

// A swap stores even when it fails, so it is not for memory that may be read-only.
inline Uint128 load_word(Uint128& word, bool known_writable) {
    Uint128 value = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx")) {  // with which Intel and AMD both promise this to be atomic
        asm volatile("movdqa %1, %%xmm0; movdqa %%xmm0, %0" : "=m"(value) : "m"(word) : "xmm0", "memory");
        return value;
    }
#elif defined(__aarch64__)
    if (::getauxval(AT_HWCAP) & HWCAP_USCAT) {  // LSE2, likewise
        std::uint64_t low, high;
        asm volatile("ldp %0, %1, %2; dmb ish" : "=r"(low), "=r"(high) : "Q"(word) : "memory");
        return Uint128{high} << 64 | low;
    }
#endif
    if (known_writable || cpu_may_store(reinterpret_cast<std::byte*>(&word)).value_or(false)) {
        swap_word(word, value, value);
        return value;
    }
    auto* const halves = reinterpret_cast<std::uint64_t*>(&word);
    for (;;) {
        const std::uint64_t high = load_word(halves[1], false), low = load_word(halves[0], false);
        if (load_word(halves[1], false) == high) return Uint128{high} << 64 | low;
    }
}

}  // namespace srd
