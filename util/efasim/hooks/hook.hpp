// What the functions that stand in for libc's have in common. exports.map lists them all.
#pragma once

#include <dlfcn.h>

#include <atomic>

#include "base/error.hpp"
#include "base/log.hpp"

#define HOOK extern "C" [[gnu::visibility("default")]]

// The definition that ours hides. It is found on first use, which may precede this library's constructors.
#define NEXT(function)                                                                         \
    ([] {                                                                                      \
        static constinit std::atomic<void*> found = nullptr;                                   \
        if (!found.load(std::memory_order_relaxed)) found = ::dlsym(RTLD_NEXT, #function);     \
        return reinterpret_cast<decltype(&(function))>(found.load(std::memory_order_relaxed)); \
    }())

// On 64-bit Linux the large-file names are the same functions.
#define ALSO_NAMED(function, name) asm(".globl " #name "\n.set " #name ", " #function)

namespace efasim {

inline int fail_with(int error) {
    errno = error;
    return -1;
}

// Programs do pass null where libc's headers forbid it, and the compiler would drop the check.
inline bool is_null(const void* declared_non_null) {
    const void* volatile const pointer = declared_non_null;
    return !pointer;
}

int at_boundary(auto action) noexcept {
    try {
        return action();
    } catch (const srd::Error& error) {
        // libibverbs provokes these two to learn what the kernel has.
        if (error.code() != EPROTONOSUPPORT && error.code() != ENOSPC) srd::log::info(error.what());
        return fail_with(error.code());
    } catch (const std::exception&) {
        return fail_with(ENOMEM);
    }
}

}  // namespace efasim
