// The launcher: prepares a host, runs the command on it, and ends as the command did.
#include <arpa/inet.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>

#include "base/random.hpp"
#include "common/failure.hpp"
#include "device/interfaces.hpp"
#include "host/ledger.hpp"
#include "options.hpp"
#include "sysfs.hpp"

namespace efasim {
namespace {

namespace fs = std::filesystem;
using srd::concat;

std::uint32_t wire_address(const std::string& selector) {
    std::string choices;
    for (const srd::Interface& interface : srd::list_interfaces()) {
        if (!srd::is_ipv4(interface.gid)) continue;
        std::uint32_t address = 0;
        std::memcpy(&address, &interface.gid[12], sizeof address);
        if (srd::selects(selector, interface)) return ntohl(address);
        choices += concat(' ', interface.name, " (", srd::to_string(interface.gid), ')');
    }
    srd::refuse(ENODEV, "no interface that is up has an IPv4 address and matches '", selector,
                "'; --iface can choose from:", choices.empty() ? " none" : choices);
}

// Beside the launcher in a build tree, or where the installation put it.
std::string find_preload() {
    const fs::path here = fs::read_symlink("/proc/self/exe").parent_path();
    const fs::path installed = here / SRD_LIBDIR_FROM_BINDIR / "efasim";
    for (const fs::path& directory : {here, installed}) {
        std::string library = (directory / EFASIM_PRELOAD).lexically_normal();
        if (!fs::exists(library)) continue;
        if (library.find_first_of(" :") == std::string::npos) return library;
        srd::refuse(EINVAL, "LD_PRELOAD cannot hold ", library, ", which has a space or a colon in it");
    }
    srd::refuse(ENOENT, EFASIM_PRELOAD, " is neither in ", here, " nor in ", installed);
}

// For lists with colons. A launch within a launch finds the entry there already.
void append_to(const char* variable, const std::string& entry) {
    const char* const before = std::getenv(variable);
    const std::string list = before ? before : "";
    if (list.find(entry) == std::string::npos)
        ::setenv(variable, (list.empty() ? entry : list + ':' + entry).c_str(), 1);
}

[[noreturn]] void become(std::vector<std::string> command) {
    std::vector<char*> arguments;
    arguments.reserve(command.size() + 1);
    for (std::string& word : command) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    ::execvp(arguments[0], arguments.data());
    const int error = errno;
    tool::complain("efasim", concat("cannot run ", command[0], ": ", std::strerror(error)));
    ::_exit(error == ENOENT ? command_not_found : command_not_runnable);
}

// Passes signals on until the child ends, and gives its wait status.
int supervise(pid_t child, const sigset_t& signals) {
    for (;;) {
        siginfo_t origin{};
        const int signal = ::sigwaitinfo(&signals, &origin);
        if (int status = 0; ::waitpid(child, &status, WNOHANG) == child) return status;
        if (signal < 0 || signal == SIGCHLD) continue;
        // The terminal signals the whole group, except that a hang-up goes to the session's leader.
        if (origin.si_code != SI_KERNEL || signal == SIGHUP) ::kill(child, signal);
        if (signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU) ::raise(SIGSTOP);
    }
}

int launch(LaunchOptions options) {
    const auto host = srd::unguessable<std::uint64_t>();
    options.config.launch = host & 0xff'ffff;
    options.config.ipv4 = wire_address(options.interface);
    append_to("LD_PRELOAD", find_preload());
    append_to("ASAN_OPTIONS", "verify_asan_link_order=0");
    ::setenv("EFASIM_HOST", concat(std::hex, host).c_str(), 1);

    sigset_t all, inherited;
    ::sigfillset(&all);
    ::sigprocmask(SIG_SETMASK, &all, &inherited);
    const auto inherited_action = std::signal(SIGCHLD, SIG_DFL);  // ignoring it would discard the status

    const Sysfs sysfs(options.config);
    const Ledger ledger(sysfs.root(), options.config);
    ::chmod((sysfs.root() / Ledger::file_name).c_str(), 0666);  // the command may change user
    ::setenv(Config::root_variable, sysfs.root().c_str(), 1);
    ::setenv("SYSFS_PATH", sysfs.root().c_str(), 1);
    const pid_t launcher = ::getpid();
    const pid_t child = srd::checked(::fork(), "fork");
    if (child > 0) return supervise(child, all);

    ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // which cannot be passed on
    if (::getppid() != launcher) ::_exit(launcher_failed);
    std::signal(SIGCHLD, inherited_action);
    ::sigprocmask(SIG_SETMASK, &inherited, nullptr);
    become(std::move(options.command));
}

int die_by(int signal) {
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

}  // namespace
}  // namespace efasim

int main(int argc, char** argv) try {
    const auto options = efasim::parse_options(argc, argv);
    if (!options) return 0;
    const int status = efasim::launch(*options);
    return WIFSIGNALED(status) ? efasim::die_by(WTERMSIG(status)) : WEXITSTATUS(status);
} catch (const std::exception& error) {
    tool::complain("efasim", error.what());
    return efasim::launcher_failed;
}
