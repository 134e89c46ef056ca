#include "process.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "common/failure.hpp"
#include "host/program.hpp"

namespace efasim {

void become(std::vector<std::string> command) {
    const Program program(command[0].c_str(), true);
    if (program.obstacle() != Program::Obstacle::none) {
        const bool can_pass_on =
            program.obstacle() == Program::Obstacle::static_linking && !program.mentions_verbs();
        tool::complain(
            "efasim",
            srd::concat(program.file(), program.explanation(),
                        can_pass_on ? "; if it only starts other programs, put env before it" : ""));
        ::_exit(command_not_runnable);
    }
    std::vector<char*> arguments;
    arguments.reserve(command.size() + 1);
    for (std::string& word : command) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    ::execvp(arguments[0], arguments.data());
    const int error = errno;
    tool::complain("efasim", srd::concat("cannot run ", command[0], ": ", std::strerror(error)));
    ::_exit(error == ENOENT ? command_not_found : command_not_runnable);
}

void become_helper(const char* name) {
    release_inherited_files(false);
    ::prctl(PR_SET_NAME, name);
    std::ifstream file("/proc/self/cmdline");
    const auto size = static_cast<std::size_t>(std::distance(std::istreambuf_iterator<char>(file), {}));
    if (size > std::strlen(name)) std::strncpy(program_invocation_name, name, size);
}

void release_inherited_files(bool keep_standard_error) {
    std::vector<int> files{STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO};
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored))
        files.push_back(std::stoi(entry.path().filename()));
    // Only our own are closed on exec.
    for (const int file : files) {
        if (::fcntl(file, F_GETFD) == 0 && !(keep_standard_error && file == STDERR_FILENO)) ::close(file);
    }
}

int end_like(int wait_status) {
    if (!WIFSIGNALED(wait_status)) return WEXITSTATUS(wait_status);
    const int signal = WTERMSIG(wait_status);
    const rlimit no_core{};  // ours would replace the command's
    ::setrlimit(RLIMIT_CORE, &no_core);
    std::signal(signal, SIG_DFL);
    sigset_t only;
    ::sigemptyset(&only);
    ::sigaddset(&only, signal);
    ::sigprocmask(SIG_UNBLOCK, &only, nullptr);
    ::raise(signal);
    return 128 + signal;  // the first process of a PID namespace is immune
}

std::pair<srd::Descriptor, srd::Descriptor> socket_pair() {
    int ends[2];
    srd::checked(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), "socketpair");
    return {srd::Descriptor(ends[0]), srd::Descriptor(ends[1])};
}

std::uint64_t boot_hash() {
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    return std::strtoull(boot.c_str(), nullptr, 16);
}

}  // namespace efasim
