#include "supervisor.hpp"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <thread>

#include "process.hpp"

namespace efasim {
namespace {

using namespace std::chrono_literals;

// timeout(1), for one, signals its child and then the group. Without us between, the two would be one.
constexpr srd::Duration time_to_signal_group = 50ms;

bool take_pending(int signal) {
    sigset_t only;
    ::sigemptyset(&only);
    ::sigaddset(&only, signal);
    const timespec at_once{};
    return ::sigtimedwait(&only, nullptr, &at_once) == signal;
}

void die_with(pid_t parent) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(launcher_failed);
}

}  // namespace

Supervisor::Witness::Witness() {
    auto [ours, its] = socket_pair();
    const pid_t launcher = ::getpid();
    socket_ = std::move(ours);
    process_ = srd::checked(::fork(), "fork");
    if (process_ > 0) return;
    die_with(launcher);
    become_helper("witness");
    for (int signal = 0; ::recv(its.get(), &signal, sizeof signal, 0) > 0;) {
        const bool had = take_pending(signal);
        ::send(its.get(), &had, sizeof had, MSG_NOSIGNAL);
    }
    ::_exit(0);
}

Supervisor::Witness::~Witness() {
    ::kill(process_, SIGKILL);
    ::waitpid(process_, nullptr, 0);
}

bool Supervisor::Witness::has_had(int signal) const {
    // It may have been stopped, and so answer late.
    for (bool late = false; ::recv(socket_.get(), &late, sizeof late, MSG_DONTWAIT) > 0;) continue;
    ::send(socket_.get(), &signal, sizeof signal, MSG_NOSIGNAL | MSG_DONTWAIT);
    srd::wait_readable(socket_.get(), srd::Clock::now() + 1s);
    bool had = false;
    ::recv(socket_.get(), &had, sizeof had, MSG_DONTWAIT);
    return had;
}

Supervisor::Supervisor() {
    ::sigfillset(&all_);
    ::sigprocmask(SIG_SETMASK, &all_, &inherited_mask_);
    inherited_action_ = std::signal(SIGCHLD, SIG_DFL);  // ignoring it would discard the status
}

void Supervisor::start(const std::vector<std::string>& command, const LaunchDirectory& directory) {
    const pid_t launcher = ::getpid();
    command_ = srd::checked(::fork(), "fork");
    if (command_ == 0) {
        directory.guard_this_process();
        die_with(launcher);
        std::signal(SIGCHLD, inherited_action_);
        ::sigprocmask(SIG_SETMASK, &inherited_mask_, nullptr);
        become(command);
    }
    witness_.emplace();  // after the command, so that it has no signal which that missed
}

int Supervisor::wait() {
    // Job control stops the command only if that agrees, and the shell is waiting for us to stop.
    bool asked_to_stop = false, stopped = false;
    for (;;) {
        siginfo_t signal{};
        const int number = ::sigwaitinfo(&all_, &signal);
        for (int status = 0; ::waitpid(command_, &status, WNOHANG | WUNTRACED | WCONTINUED) == command_;) {
            if (WIFEXITED(status) || WIFSIGNALED(status)) return status;
            stopped = WIFSTOPPED(status);
        }
        if (number > 0 && number != SIGCHLD) relay(signal);
        if (number == SIGTSTP || number == SIGTTIN || number == SIGTTOU) asked_to_stop = true;
        if (number == SIGCONT) asked_to_stop = false;
        if (stopped && std::exchange(asked_to_stop, false)) ::raise(SIGSTOP);
    }
}

bool Supervisor::went_to_group(const siginfo_t& signal) const {
    const int number = signal.si_signo;
    if (witness_->has_had(number)) {
        // One may have come to us alone just before.
        if (number < SIGRTMIN) take_pending(number);
        return true;
    }
    if (signal.si_code != SI_USER || number >= SIGRTMIN) return false;
    std::this_thread::sleep_for(time_to_signal_group);
    if (!witness_->has_had(number)) return false;
    take_pending(number);
    return true;
}

void Supervisor::relay(const siginfo_t& signal) const {
    const bool from_command = signal.si_code <= 0 && signal.si_pid == command_;
    if (went_to_group(signal) && (from_command || ::getpgid(command_) == ::getpgrp())) return;
    // What the command sends its parent is meant for ours, which may be outside our PID namespace.
    const pid_t target = from_command ? ::getppid() : command_;
    if (target == 0) return;
    if (signal.si_code == SI_QUEUE)
        ::sigqueue(target, signal.si_signo, signal.si_value);
    else
        ::kill(target, signal.si_signo);
}

}  // namespace efasim
