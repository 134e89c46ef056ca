// The functions of libc through which libibverbs reaches the kernel. Whatever is not about an emulated device
// passes through.

// These would rename or wrap the functions that are defined here.
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <cstdarg>

#include "base/log.hpp"
#include "base/parse.hpp"
#include "emulator/nic.hpp"

namespace {

using efasim::EmulatedNic;

// The definition that ours hides. It is found on first use, which may precede this library's constructors.
#define NEXT(function)                                                                         \
    ([] {                                                                                      \
        static constinit std::atomic<void*> found = nullptr;                                   \
        if (!found.load(std::memory_order_relaxed)) found = ::dlsym(RTLD_NEXT, #function);     \
        return reinterpret_cast<decltype(&(function))>(found.load(std::memory_order_relaxed)); \
    }())

int fail(int error) {
    errno = error;
    return -1;
}

int at_boundary(auto action) noexcept {
    try {
        return action();
    } catch (const srd::Error& error) {
        // libibverbs provokes these two to learn what the kernel has.
        if (error.code() != EPROTONOSUPPORT && error.code() != ENOSPC) srd::log::info(error.what());
        return fail(error.code());
    } catch (const std::exception&) {
        return fail(ENOMEM);
    }
}

std::optional<unsigned> device_at(const char* declared_non_null) {
    constexpr std::string_view prefix = "/dev/infiniband/uverbs";
    // Programs do pass null, and the compiler would drop the check.
    const char* volatile const path = declared_non_null;
    if (!path || std::strncmp(path, prefix.data(), prefix.size()) != 0) return std::nullopt;
    const auto number = srd::parse::integer(path + prefix.size());
    if (!number || *number >= efasim::Config::current().devices) return std::nullopt;
    return static_cast<unsigned>(*number);
}

template <class Stat>
int describe(unsigned device, Stat* status) {
    *status = {};
    status->st_mode = S_IFCHR | 0666;
    status->st_nlink = 1;
    status->st_rdev = makedev(efasim::uverbs_major, efasim::first_uverbs_minor + device);
    return 0;
}

int stat_path(const char* path, struct stat* status) {
    const auto device = device_at(path);
    return device ? describe(*device, status) : NEXT(stat)(path, status);
}

int stat_file(int descriptor, struct stat* status) {
    const auto device = EmulatedNic::device_behind(descriptor);
    return device ? describe(*device, status) : NEXT(fstat)(descriptor, status);
}

int open_path(auto next, const char* path, int flags, auto... mode) {
    const auto device = device_at(path);
    if (!device) return next(path, flags, mode...);
    return at_boundary([&] { return EmulatedNic::instance().open(*device, flags & O_CLOEXEC); });
}

bool takes_mode(int flags) { return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE; }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's names
#pragma GCC visibility push(default)
extern "C" {

int open(const char* path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = takes_mode(flags) ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return open_path(NEXT(open), path, flags, mode);
}

int __open_2(const char* path, int flags) { return open_path(NEXT(__open_2), path, flags); }

int close(int descriptor) {
    if (EmulatedNic::device_behind(descriptor)) {
        at_boundary([&] {
            EmulatedNic::instance().close(descriptor);
            return 0;
        });
    }
    return NEXT(close)(descriptor);
}

// What a library calls if it was built for glibc 2.32 or older. So does ThreadSanitizer's own stat(), which
// these must therefore not reach again.
int __xstat(int /*version*/, const char* path, struct stat* status) { return stat_path(path, status); }
int __fxstat(int /*version*/, int descriptor, struct stat* status) { return stat_file(descriptor, status); }

int stat(const char* path, struct stat* status) noexcept { return stat_path(path, status); }
int fstat(int descriptor, struct stat* status) noexcept { return stat_file(descriptor, status); }

// On 64-bit Linux the large-file names are the same functions.
static_assert(sizeof(struct stat) == sizeof(struct stat64));
[[gnu::alias("open")]] int open64(const char*, int, ...);
[[gnu::alias("__open_2")]] int __open64_2(const char*, int);
int stat64(const char* path, struct stat64* status) noexcept {
    return stat(path, reinterpret_cast<struct stat*>(status));
}
int fstat64(int descriptor, struct stat64* status) noexcept {
    return fstat(descriptor, reinterpret_cast<struct stat*>(status));
}

int ioctl(int descriptor, unsigned long request, ...) noexcept {
    va_list rest;
    va_start(rest, request);
    const auto argument = va_arg(rest, std::uintptr_t);
    va_end(rest);
    if (request != RDMA_VERBS_IOCTL || !EmulatedNic::device_behind(descriptor))
        return NEXT(ioctl)(descriptor, request, argument);
    return at_boundary([&] {
        EmulatedNic::instance().execute(descriptor, argument);
        return 0;
    });
}

// libibverbs looks at sysfs only if RDMA netlink fails.
int socket(int domain, int type, int protocol) noexcept {
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA) return fail(EPROTONOSUPPORT);
    return NEXT(socket)(domain, type, protocol);
}

// libibverbs would ask netlink, and without an answer says what it does on an old kernel.
ibv_fork_status ibv_is_fork_initialized() {
    if (efasim::Config::current().has(efasim::Feature::copy_on_fork)) return IBV_FORK_UNNEEDED;
    void* const library = ::dlopen("libibverbs.so.1", RTLD_LAZY);
    void* const its_own = library ? ::dlsym(library, "ibv_is_fork_initialized") : nullptr;
    return its_own ? reinterpret_cast<ibv_fork_status (*)()>(its_own)() : IBV_FORK_DISABLED;
}
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier)
