#include "job.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "common/failure.hpp"
#include "port.hpp"
#include "rank.hpp"

namespace stress {
namespace {

// Besides the timeouts that a step may take. Only a failing run waits this long.
constexpr Duration patience = 60s;

void enter_host(const std::string& name) {
    const int host = tool::or_fail(open(("/run/netns/" + name).c_str(), O_RDONLY), "open a host's namespace");
    tool::or_fail(setns(host, CLONE_NEWNET), "enter a host's namespace");
    close(host);
}

}  // namespace

Job::Job(Plan plan, Totals& totals) : plan_(std::move(plan)), totals_(totals), processes_(plan_.ranks) {
    for (unsigned rank = 0; rank < plan_.ranks; ++rank) start(rank);
    await("the ranks to meet", [&] { return board_->met == plan_.ranks * (plan_.ranks - 1); });
}

Job::~Job() {
    for (const pid_t process : processes_) {
        if (process != 0 && ::kill(process, SIGKILL) == 0) waitpid(process, nullptr, 0);
    }
}

void Job::start(unsigned rank) {
    tool::flush_output();
    processes_[rank] = tool::or_fail(fork(), "fork");
    if (processes_[rank] != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    _exit(tool::run_program(("rank " + std::to_string(rank)).c_str(), [&] {
        if (!plan_.hosts.empty()) enter_host(plan_.hosts + std::to_string(rank));
        if (plan_.mixed) setenv("FI_SRD_SHM", rank % 2 == 0 ? "1" : "0", 1);
        run_rank(plan_, *board_, totals_, rank);
    }));
}

void Job::reap() {
    for (int status = 0;;) {
        const pid_t process = waitpid(-1, &status, WNOHANG);
        if (process <= 0) return;
        const auto found = std::find(processes_.begin(), processes_.end(), process);
        if (found == processes_.end()) continue;
        *found = 0;
        const auto rank = found - processes_.begin();
        const bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
        if (status == 0 || (killed && board_->seats[rank].state == State::doomed)) continue;
        const std::string name = "rank " + std::to_string(rank);
        require(WIFEXITED(status), name + " ended on signal " + std::to_string(WTERMSIG(status)));
        throw tool::ExitError(static_cast<tool::Exit>(WEXITSTATUS(status)), name + " failed");
    }
}

void Job::await(const char* what, const std::function<bool()>& condition) {
    const Time deadline = Clock::now() + patience + 4 * plan_.timeout;
    for (reap(); !condition(); reap()) {
        require(Clock::now() < deadline, std::string("gave up waiting for ") + what);
        std::this_thread::sleep_for(2ms);
    }
}

void Job::let_run(Duration period) {
    std::this_thread::sleep_for(period);
    reap();
}

void Job::end(unsigned rank, const std::function<void()>& cause) {
    Seat& seat = board_->seats[rank];
    board_->buried = 0;
    seat.doomed_at = Clock::now();
    seat.state = State::doomed;
    cause();
    await("a rank to end", [&] { return processes_[rank] == 0; });
    // Closing takes a while, in which the rank still answers.
    if (seat.order == Order::close) seat.doomed_at = Clock::now();
    seat.state = State::dead;
    await("the survivors", [&] { return board_->buried == plan_.ranks - 1; });
}

void Job::kill(unsigned rank) {
    end(rank, [&] { ::kill(processes_[rank], SIGKILL); });
}

void Job::close_abruptly(unsigned rank) {
    end(rank, [&] { board_->seats[rank].order = Order::close; });
}

void Job::restart(unsigned rank) {
    board_->met = 0;
    board_->seats[rank].order = Order::none;
    ++board_->seats[rank].life;
    start(rank);
    await("a rank to join", [&] { return board_->met == 2 * (plan_.ranks - 1); });
}

void Job::suspend(unsigned rank, Duration period) {
    ::kill(processes_[rank], SIGSTOP);
    std::this_thread::sleep_for(period);
    ::kill(processes_[rank], SIGCONT);
}

void Job::compute(unsigned rank) {
    std::atomic<Order>& order = board_->seats[rank].order;
    order = Order::compute;
    await("a rank to compute", [&] { return order == Order::none; });
}

void Job::finish() {
    board_->last_round = plan_.rounds == Plan().rounds;
    const auto ended = [&] { return std::count(processes_.begin(), processes_.end(), 0) == plan_.ranks; };
    while (!ended()) {
        const std::uint64_t before = totals_.operations;
        await("an operation to end", [&] { return ended() || totals_.operations != before; });
        std::this_thread::sleep_for(10ms);
    }
}

std::size_t Job::resident_bytes(unsigned rank) const {
    std::size_t pages = 0;
    std::ifstream("/proc/" + std::to_string(processes_[rank]) + "/statm") >> pages >> pages;
    require(pages > 0, "cannot read a rank's memory from /proc");
    return pages * getpagesize();
}

std::size_t Job::descriptors(unsigned rank) const {
    return std::distance(
        std::filesystem::directory_iterator("/proc/" + std::to_string(processes_[rank]) + "/fd"), {});
}

}  // namespace stress
