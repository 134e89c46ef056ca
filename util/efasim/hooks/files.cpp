// libc's functions that take a path or a device's descriptor. Whatever is not emulated passes through.
#include <fcntl.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#include <cstdarg>

#include "emulator/nic.hpp"
#include "hook.hpp"
#include "host/attributes.hpp"
#include "host/names.hpp"
#include "overlay.hpp"

namespace efasim {
namespace {

constexpr Place::Links keep_last = Place::Links::keep_last;

Place::Links follow_unless(bool kept) { return kept ? keep_last : Place::Links::follow; }

int open_text(const std::string& text, int flags) {
    if ((flags & O_ACCMODE) != O_RDONLY) return fail_with(EACCES);
    const int file =
        srd::checked(::memfd_create("text", flags & O_CLOEXEC ? MFD_CLOEXEC : 0), "memfd_create");
    if (::pwrite(file, text.data(), text.size(), 0) == std::ssize(text)) return file;
    ::close(file);
    return fail_with(ENOMEM);
}

// UCX tells hosts apart by it.
bool is_own_boot_id(const char* path) {
    return !is_null(path) && std::strcmp(path, "/proc/sys/kernel/random/boot_id") == 0 &&
           number_in(host_variable) > 0;
}

// The machine's, with the host's number mixed into the last byte.
std::string own_boot_id(const char* path) {
    const srd::Descriptor file(srd::checked(NEXT(open)(path, O_RDONLY | O_CLOEXEC), path));
    char text[38]{};
    srd::checked(::read(file.get(), text, sizeof text - 1), path);
    char* const last = std::end(text) - 4;
    std::snprintf(last, 4, "%02lx\n", (std::strtoul(last, nullptr, 16) ^ number_in(host_variable)) & 0xff);
    return text;
}

bool has_no_file(const Place& place) {
    return place.device() || place.is_live_attribute() || is_own_boot_id(place.c_str());
}

int open_without_file(const Place& place, int flags) {
    return at_boundary([&] {
        if (const auto device = place.device())
            return EmulatedNic::instance().open(*device, flags & O_CLOEXEC);
        return open_text(
            place.is_emulated() ? read_live_attribute(place.shown()) : own_boot_id(place.c_str()), flags);
    });
}

int open_place(int directory, const char* path, int flags, auto open_next) {
    const Place place(directory, path, follow_unless(flags & O_NOFOLLOW));
    if (has_no_file(place) && !(flags & (O_PATH | O_DIRECTORY))) return open_without_file(place, flags);
    return open_next(place.c_str());
}

bool takes_mode(int flags) { return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE; }

void describe_as(unsigned device, struct stat& status) {
    status.st_mode = S_IFCHR | 0666;
    status.st_nlink = 1;
    status.st_size = status.st_blocks = 0;
    status.st_rdev = makedev(uverbs_major, first_uverbs_minor + device);
}

void describe_as(unsigned device, struct statx& status) {
    status.stx_mode = S_IFCHR | 0666;
    status.stx_nlink = 1;
    status.stx_size = status.stx_blocks = 0;
    status.stx_rdev_major = uverbs_major;
    status.stx_rdev_minor = first_uverbs_minor + device;
}

int stat_place(int directory, const char* path, int flags, auto* status, auto stat_next) {
    const Place place(directory, path, follow_unless(flags & AT_SYMLINK_NOFOLLOW));
    const int result = stat_next(place.c_str());
    const auto device = is_null(path) || !*path ? EmulatedNic::device_behind(directory) : place.device();
    if (result == 0 && device) describe_as(*device, *status);
    return result;
}

// These go to the kernel, since before glibc 2.33 there is no stat() to pass the call to.
int stat_at(int directory, const char* path, struct stat* status, int flags) {
    return stat_place(directory, path, flags, status, [&](auto to) {
        return static_cast<int>(::syscall(SYS_newfstatat, directory, to, status, flags));
    });
}
int stat_path(const char* path, struct stat* status) { return stat_at(AT_FDCWD, path, status, 0); }
int stat_link(const char* path, struct stat* status) {
    return stat_at(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
int stat_file(int file, struct stat* status) {
    return stat_place(file, "", 0, status,
                      [&](auto) { return static_cast<int>(::syscall(SYS_fstat, file, status)); });
}

// With no buffer, it allocates one.
char* resolve_path(const char* path, char* buffer) {
    const Place place(AT_FDCWD, path);
    char* const result =
        buffer ? NEXT(realpath)(place.c_str(), buffer) : NEXT(canonicalize_file_name)(place.c_str());
    if (result && place.is_emulated()) {
        const auto root_size = static_cast<std::size_t>(place.shown() - place.in_tree());
        const std::string_view found = result;
        if (found.starts_with({place.in_tree(), root_size}))
            std::memmove(result, result + root_size, found.size() - root_size + 1);
    }
    return result;
}

}  // namespace
}  // namespace efasim

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): glibc's names

#define READ_MODE(last)                                                       \
    va_list rest;                                                             \
    va_start(rest, last);                                                     \
    const mode_t mode = efasim::takes_mode(flags) ? va_arg(rest, mode_t) : 0; \
    va_end(rest)

HOOK int open(const char* path, int flags, ...) {
    READ_MODE(flags);
    return efasim::open_place(AT_FDCWD, path, flags, [&](auto to) { return NEXT(open)(to, flags, mode); });
}
HOOK int openat(int directory, const char* path, int flags, ...) {
    READ_MODE(flags);
    return efasim::open_place(directory, path, flags,
                              [&](auto to) { return NEXT(openat)(directory, to, flags, mode); });
}
HOOK int __open_2(const char* path, int flags) {
    return efasim::open_place(AT_FDCWD, path, flags, [&](auto to) { return NEXT(__open_2)(to, flags); });
}
HOOK int __openat_2(int directory, const char* path, int flags) {
    return efasim::open_place(directory, path, flags,
                              [&](auto to) { return NEXT(__openat_2)(directory, to, flags); });
}
HOOK FILE* fopen(const char* path, const char* mode) {
    const efasim::Place place(AT_FDCWD, path);
    if (!efasim::has_no_file(place)) return NEXT(fopen)(place.c_str(), mode);
    const int access = std::strpbrk(mode, "wa+") ? O_RDWR : O_RDONLY;
    const int file = efasim::open_without_file(place, access | (std::strchr(mode, 'e') ? O_CLOEXEC : 0));
    return file < 0 ? nullptr : ::fdopen(file, mode);
}

HOOK int close(int file) {
    if (efasim::EmulatedNic::device_behind(file)) {
        efasim::at_boundary([&] {
            efasim::EmulatedNic::instance().close(file);
            return 0;
        });
    }
    return NEXT(close)(file);
}

HOOK int ioctl(int file, unsigned long request, ...) noexcept {
    va_list rest;
    va_start(rest, request);
    const auto argument = va_arg(rest, std::uintptr_t);
    va_end(rest);
    if (request != RDMA_VERBS_IOCTL || !efasim::EmulatedNic::is_device(file))
        return NEXT(ioctl)(file, request, argument);
    return efasim::at_boundary([&] {
        efasim::EmulatedNic::instance().execute(file, argument);
        return 0;
    });
}

HOOK int stat(const char* path, struct stat* status) noexcept { return efasim::stat_path(path, status); }
HOOK int lstat(const char* path, struct stat* status) noexcept { return efasim::stat_link(path, status); }
HOOK int fstat(int file, struct stat* status) noexcept { return efasim::stat_file(file, status); }
HOOK int fstatat(int directory, const char* path, struct stat* status, int flags) noexcept {
    return efasim::stat_at(directory, path, status, flags);
}
HOOK int statx(int directory, const char* path, int flags, unsigned mask, struct statx* status) noexcept {
    return efasim::stat_place(directory, path, flags, status,
                              [&](auto to) { return NEXT(statx)(directory, to, flags, mask, status); });
}

// What a library calls if it was built for glibc 2.32 or older. So does ThreadSanitizer's own stat(), which
// these must therefore not reach again.
HOOK int __xstat(int, const char* path, struct stat* status) { return efasim::stat_path(path, status); }
HOOK int __lxstat(int, const char* path, struct stat* status) { return efasim::stat_link(path, status); }
HOOK int __fxstat(int, int file, struct stat* status) { return efasim::stat_file(file, status); }
HOOK int __fxstatat(int, int directory, const char* path, struct stat* status, int flags) {
    return efasim::stat_at(directory, path, status, flags);
}

HOOK char* realpath(const char* path, char* buffer) noexcept { return efasim::resolve_path(path, buffer); }
HOOK char* canonicalize_file_name(const char* path) noexcept { return efasim::resolve_path(path, nullptr); }
HOOK char* __realpath_chk(const char* path, char* buffer, size_t size) noexcept {
    return size < PATH_MAX ? NEXT(__realpath_chk)(path, buffer, size) : efasim::resolve_path(path, buffer);
}

// The rest only need another path.
#define REDIRECT(result, function, parameters, ...) \
    HOOK result function parameters noexcept { return NEXT(function)(__VA_ARGS__); }
#define TARGET efasim::Place(AT_FDCWD, path).c_str()
#define LINK_AT(directory) efasim::Place(directory, path, efasim::keep_last).c_str()

// clang-format off
REDIRECT(int, access, (const char* path, int mode), TARGET, mode)
REDIRECT(int, eaccess, (const char* path, int mode), TARGET, mode)
REDIRECT(int, euidaccess, (const char* path, int mode), TARGET, mode)
REDIRECT(int, faccessat, (int at, const char* path, int mode, int flags), at, efasim::Place(at, path).c_str(), mode, flags)
REDIRECT(int, chdir, (const char* path), TARGET)
REDIRECT(ssize_t, readlink, (const char* path, char* to, size_t size), LINK_AT(AT_FDCWD), to, size)
REDIRECT(ssize_t, readlinkat, (int at, const char* path, char* to, size_t size), at, LINK_AT(at), to, size)
REDIRECT(ssize_t, __readlink_chk, (const char* path, char* to, size_t size, size_t room), LINK_AT(AT_FDCWD), to, size, room)
REDIRECT(ssize_t, __readlinkat_chk, (int at, const char* path, char* to, size_t size, size_t room), at, LINK_AT(at), to, size, room)
REDIRECT(ssize_t, getxattr, (const char* path, const char* name, void* to, size_t size), TARGET, name, to, size)
REDIRECT(ssize_t, lgetxattr, (const char* path, const char* name, void* to, size_t size), LINK_AT(AT_FDCWD), name, to, size)
REDIRECT(ssize_t, listxattr, (const char* path, char* to, size_t size), TARGET, to, size)
REDIRECT(ssize_t, llistxattr, (const char* path, char* to, size_t size), LINK_AT(AT_FDCWD), to, size)
// clang-format on

static_assert(sizeof(struct stat) == sizeof(struct stat64));
ALSO_NAMED(open, open64);
ALSO_NAMED(openat, openat64);
ALSO_NAMED(__open_2, __open64_2);
ALSO_NAMED(__openat_2, __openat64_2);
ALSO_NAMED(fopen, fopen64);
ALSO_NAMED(stat, stat64);
ALSO_NAMED(lstat, lstat64);
ALSO_NAMED(fstat, fstat64);
ALSO_NAMED(fstatat, fstatat64);
ALSO_NAMED(__xstat, __xstat64);
ALSO_NAMED(__lxstat, __lxstat64);
ALSO_NAMED(__fxstat, __fxstat64);
ALSO_NAMED(__fxstatat, __fxstatat64);

// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)
