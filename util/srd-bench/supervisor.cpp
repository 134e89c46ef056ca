#include "supervisor.hpp"

#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>
#include <thread>
#include <vector>

namespace bench {
namespace {

using namespace std::chrono_literals;

constexpr int watch_interval_ms = 250;  // rare, since waking takes a CPU from a worker
constexpr auto exit_time = 2s;

[[noreturn]] void work(ControlSocket& partner, ControlSocket& report, Heartbeat& heartbeat,
                       const Supervisor::Body& body) {
    const auto give_up = [&](const ExitError& failure) {
        report.send_failure(failure);
        partner.send_failure(failure);
    };
    try {
        const Result result = body(heartbeat);
        report.send_bytes(result.provider);
        report.send(result.figures);
    } catch (const ExitError& failure) {
        give_up(failure);
    } catch (const std::exception& error) {
        give_up({Exit::failed, error.what()});
    }
    std::exit(0);  // not _exit: providers tidy up in libfabric's destructor
}

std::string core_of(int cpu) {
    std::ifstream file("/sys/devices/system/cpu/cpu" + std::to_string(cpu) +
                       "/topology/thread_siblings_list");
    std::string siblings;
    return file >> siblings ? siblings : std::to_string(cpu);
}

}  // namespace

Result Supervisor::finish(Seconds patience) {
    Result result;
    std::uint64_t beats_seen = 0;
    for (auto last_beat = Clock::now();;) {
        std::vector<pollfd> watches;
        for (const Process& process : processes_)
            watches.push_back({.fd = process.running() ? process.fd() : -1, .events = POLLIN});
        if (std::all_of(watches.begin(), watches.end(), [](const pollfd& watch) { return watch.fd < 0; }))
            return result;
        poll(watches.data(), watches.size(), watch_interval_ms);

        auto watch = watches.begin();
        for (Process& process : processes_) {
            if ((watch++)->revents == 0) continue;
            Result reported = process.collect();
            if (&process == &processes_.front()) result = std::move(reported);
        }

        std::uint64_t beats = 0;
        for (const Process& process : processes_) beats += process.beats();
        if (std::exchange(beats_seen, beats) != beats) {
            last_beat = Clock::now();
        } else if (Clock::now() - last_beat > patience) {
            std::ostringstream reason;
            reason << "no progress for " << patience.count() << " s (see --timeout)";
            throw ExitError(Exit::failed, reason.str());
        }
    }
}

Supervisor::Process::Process(ControlSocket& partner, const Body& body,
                             std::pair<ControlSocket, ControlSocket> report)
    : report_(std::move(report.first)) {
    const pid_t supervisor = getpid();
    std::fflush(nullptr);  // or the child would print our pending output again
    pid_ = or_fail(fork(), "start a process");
    if (pid_ == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        if (getppid() != supervisor) _exit(1);
        work(partner, report.second, *heartbeat_, body);
    }
}

Result Supervisor::Process::collect() {
    char first_byte = 0;
    std::optional<Result> result;
    if (recv(fd(), &first_byte, 1, MSG_PEEK) == 1)
        result = {report_.receive_bytes(), report_.receive<Figures>()};
    const int status = reap();
    if (WIFSIGNALED(status))
        throw ExitError(Exit::failed, std::string("a worker died: ") + strsignal(WTERMSIG(status)));
    if (!result || WEXITSTATUS(status) != 0)
        throw ExitError(Exit::failed, "a worker exited with status " + std::to_string(WEXITSTATUS(status)));
    return *result;
}

// SIGTERM comes first, since shm removes its files from /dev/shm on that.
Supervisor::Process::~Process() {
    if (!running()) return;
    kill(pid_, SIGTERM);
    kill(pid_, SIGCONT);
    reap();
}

int Supervisor::Process::reap() {
    int status = 0;
    for (const auto deadline = Clock::now() + exit_time; waitpid(pid_, &status, WNOHANG) == 0;) {
        if (Clock::now() > deadline) kill(pid_, SIGKILL);
        std::this_thread::sleep_for(1ms);
    }
    pid_ = 0;
    return status;
}

void pin_to(int cpu) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    if (sched_setaffinity(0, sizeof only, &only) != 0)
        throw ExitError(Exit::usage, "--cpus: cannot run on CPU " + std::to_string(cpu));
}

std::vector<int> allowed_cpus() {
    cpu_set_t allowed;
    or_fail(sched_getaffinity(0, sizeof allowed, &allowed), "list the CPUs");
    std::vector<int> cpus, siblings;
    std::set<std::string> cores;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
        if (CPU_ISSET(cpu, &allowed)) (cores.insert(core_of(cpu)).second ? cpus : siblings).push_back(cpu);
    cpus.insert(cpus.end(), siblings.begin(), siblings.end());
    return cpus;
}

std::array<int, 2> default_cpus() {
    const std::vector<int> cpus = allowed_cpus();
    return {cpus.front(), cpus[cpus.size() > 1 ? 1 : 0]};
}

}  // namespace bench
