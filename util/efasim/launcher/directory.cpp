#include "directory.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>

#include "base/newer_linux.hpp"
#include "base/random.hpp"
#include "host/config.hpp"
#include "process.hpp"

namespace efasim {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view directory_prefix = "efasim-";
// It is given once the lock is held, so that a directory in the making is not taken for an abandoned one.
constexpr mode_t mode_in_use = 0711;

// No descriptor if another process has the lock.
srd::Descriptor lock_directory(const fs::path& directory, int flags) {
    srd::Descriptor file(::open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    return ::flock(file.get(), LOCK_EX | flags) == 0 ? std::move(file) : srd::Descriptor();
}

void remove_directory(const fs::path& directory) {
    std::error_code ignored;
    fs::remove_all(directory, ignored);
}

// A lock says nothing about other machines, which may share TMPDIR.
std::string own_prefix() { return srd::concat(directory_prefix, std::hex, boot_hash() & 0xffff'ffff, '-'); }

void remove_abandoned(const fs::path& parent) {
    const std::string prefix = own_prefix();
    std::error_code error;
    for (fs::directory_iterator entry(parent, error); !error && entry != end(entry); entry.increment(error)) {
        const fs::path& path = entry->path();
        struct stat status {};
        if (path.filename().string().starts_with(prefix) && ::lstat(path.c_str(), &status) == 0 &&
            status.st_uid == ::geteuid() && (status.st_mode & 0777) == mode_in_use &&
            lock_directory(path, LOCK_NB))
            remove_directory(path);
    }
}

}  // namespace

LaunchDirectory::LaunchDirectory() {
    const char* const variable = std::getenv("TMPDIR");
    const fs::path parent = fs::weakly_canonical(fs::absolute(variable && *variable ? variable : "/tmp"));
    const std::string secret = srd::concat(std::hex, srd::unguessable<std::uint64_t>());
    std::string name = parent / (own_prefix() + "XXXXXX");
    if (name.size() + 1 + secret.size() > Config::max_root_size)
        srd::refuse(ENAMETOOLONG, "TMPDIR is too long: ", parent);
    auto [ours, guardians] = socket_pair();
    remove_abandoned(parent);

    srd::checked(::mkdtemp(name.data()) ? 0 : -1,
                 srd::concat("making ", name, " (TMPDIR says where)").c_str());
    outer_ = name;
    root_ = outer_ / secret;
    lock_ = lock_directory(outer_, 0);
    ::chmod(outer_.c_str(), mode_in_use);
    ::mkdir(root_.c_str(), 0);
    ::chmod(root_.c_str(), 0755);

    lifeline_ = std::move(ours);
    guardian_ = ::fork();
    if (guardian_ == 0) guard(guardians);
}

LaunchDirectory::~LaunchDirectory() {
    remove_directory(outer_);
    if (guardian_ < 0) return;
    ::kill(guardian_, SIGKILL);
    ::waitpid(guardian_, nullptr, 0);
}

void LaunchDirectory::guard_this_process() const {
    const pid_t process = ::getpid();
    ::send(lifeline_.get(), &process, sizeof process, MSG_NOSIGNAL);
}

void LaunchDirectory::guard(const srd::Descriptor& launcher) {
    ::setsid();  // out of reach of a signal to the whole group
    become_helper("guardian");
    lifeline_ = {};
    // The kernel would end the command with its parent, but forgets that when the command changes user.
    srd::Descriptor command;
    for (pid_t process = 0; ::recv(launcher.get(), &process, sizeof process, 0) > 0;)
        command = srd::Descriptor(static_cast<int>(::syscall(SYS_pidfd_open, process, 0)));
    ::syscall(SYS_pidfd_send_signal, command.get(), SIGKILL, nullptr, 0);
    remove_directory(outer_);
    ::_exit(0);
}

}  // namespace efasim
