#include "program.hpp"

#include <elf.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#include "base/descriptor.hpp"

extern "C" const Elf64_Ehdr
    __ehdr_start;  // NOLINT(bugprone-reserved-identifier): the linker's, for this file

namespace efasim {
namespace {

bool can_run(const char* file, struct stat& status) {
    return ::stat(file, &status) == 0 && S_ISREG(status.st_mode) && ::access(file, X_OK) == 0;
}

// The loader then ignores LD_PRELOAD.
bool gains_privilege(const char* file, const struct stat& status) {
    const bool changes_user = (status.st_mode & S_ISUID) && status.st_uid != ::getuid();
    const bool changes_group =
        (status.st_mode & S_ISGID) && (status.st_mode & S_IXGRP) && status.st_gid != ::getgid();
    const bool has_capabilities = ::getuid() != 0 && ::getxattr(file, "security.capability", nullptr, 0) > 0;
    if (!changes_user && !changes_group && !has_capabilities) return false;
    struct statvfs mount {};
    ::statvfs(file, &mount);
    return !(mount.f_flag & ST_NOSUID) && (has_capabilities || ::prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) != 1);
}

template <class Record>
bool read_record(const srd::Descriptor& file, std::uint64_t offset, Record& record) {
    return ::pread(file.get(), &record, sizeof record, static_cast<off_t>(offset)) == sizeof record;
}

// The loader itself, which may be run as a program, names no loader but has a library's name.
bool is_dynamic(const srd::Descriptor& file, const Elf64_Ehdr& header) {
    Elf64_Phdr segment{};
    for (unsigned index = 0; index < header.e_phnum; ++index) {
        if (!read_record(file, header.e_phoff + index * sizeof segment, segment)) break;
        if (segment.p_type == PT_INTERP) return true;
        if (segment.p_type != PT_DYNAMIC) continue;
        Elf64_Dyn entry{};
        for (auto at = segment.p_offset; read_record(file, at, entry) && entry.d_tag != DT_NULL;
             at += sizeof entry) {
            if (entry.d_tag == DT_SONAME) return true;
        }
    }
    return false;
}

}  // namespace

Program::Program(const char* name, bool search_path) {
    if (search_path && !std::strchr(name, '/'))
        find(name);
    else
        file_ += name;
    constexpr int most_interpreters = 5;
    for (int depth = 0; depth < most_interpreters && !inspect();) ++depth;
}

void Program::find(std::string_view name) {
    const char* const variable = std::getenv("PATH");
    const std::string_view folders = variable ? variable : "/bin:/usr/bin";
    for (std::size_t start = 0, end = 0; start <= folders.size(); start = end + 1) {
        end = std::min(folders.find(':', start), folders.size());
        file_ = {};
        ((file_ += end > start ? folders.substr(start, end - start) : ".") += "/") += name;
        if (struct stat status{}; can_run(file(), status)) return;
    }
}

bool Program::inspect() {
    struct stat status {};
    if (!can_run(file(), status)) return true;
    const srd::Descriptor contents(::open(file(), O_RDONLY | O_CLOEXEC));
    char start[256]{};
    const bool readable = ::pread(contents.get(), start, sizeof start - 1, 0) > 0;
    if (std::string_view(start).starts_with("#!")) {
        const char* const interpreter = start + 2 + std::strspn(start + 2, " \t");
        file_ = {};
        file_ += {interpreter, std::strcspn(interpreter, " \t\n")};
        return false;
    }

    Elf64_Ehdr header{};
    std::memcpy(&header, start, sizeof header);
    const bool is_elf = std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0;
    if ((is_elf || !readable) && gains_privilege(file(), status))
        obstacle_ = Obstacle::privilege;
    else if (is_elf && (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != __ehdr_start.e_machine))
        obstacle_ = Obstacle::other_machine;
    else if (is_elf && !is_dynamic(contents, header))
        obstacle_ = Obstacle::static_linking;
    return true;
}

const char* Program::explanation() const {
    switch (obstacle_) {
    case Obstacle::static_linking: return " is statically linked, so the device cannot be loaded into it";
    case Obstacle::other_machine:
        return " is for another kind of machine, so the device cannot be loaded into it";
    case Obstacle::privilege:
        return " is set-uid or set-gid, or has capabilities, so the device cannot be loaded into it";
    default: return "";
    }
}

bool Program::mentions_verbs() const {
    const srd::Descriptor contents(::open(file(), O_RDONLY | O_CLOEXEC));
    const auto size = static_cast<std::size_t>(::lseek(contents.get(), 0, SEEK_END));
    void* const start =
        contents ? ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, contents.get(), 0) : MAP_FAILED;
    if (start == MAP_FAILED) return false;
    const srd::Mapping mapping(srd::MutableBytes(static_cast<std::byte*>(start), size));
    const std::array<std::string_view, 4> signs{"libibverbs", "libfabric", "infiniband_verbs",
                                                "/dev/infiniband"};
    return std::ranges::any_of(signs,
                               [&](auto sign) { return ::memmem(start, size, sign.data(), sign.size()); });
}

}  // namespace efasim
