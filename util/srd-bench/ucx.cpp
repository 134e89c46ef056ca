#include "ucx.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <optional>
#include <sstream>
#include <thread>

#include "supervisor.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

// One side of ucx_perftest. It dies with the worker that starts it.
class Child {
public:
    Child(Words words, int cpu) : output_(or_fail(memfd_create("output", MFD_CLOEXEC), "make a file")) {
        std::vector<char*> arguments;
        for (std::string& word : words) arguments.push_back(word.data());
        arguments.push_back(nullptr);
        pin_to(cpu);
        pid_ = or_fail(fork(), "start a process");
        if (pid_ != 0) return;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(output_.get(), stream);
        execv(arguments[0], arguments.data());
        std::perror(arguments[0]);
        _exit(1);
    }

    bool has_ended() {
        int status = 0;
        if (!status_ && waitpid(pid_, &status, WNOHANG) == pid_) status_ = status;
        return status_.has_value();
    }

    // Waits for a good end, and gives the last line printed.
    std::string finish() {
        if (!status_) or_fail(waitpid(pid_, &status_.emplace(), 0), "wait for ucx_perftest");
        std::ifstream output("/proc/self/fd/" + std::to_string(output_.get()));
        std::string last;
        for (std::string line; std::getline(output, line);)
            if (!line.empty()) last = line;
        if (status_ != 0) throw ExitError(Exit::failed, "ucx_perftest failed: " + last);
        return last;
    }

private:
    srd::Descriptor output_;
    pid_t pid_ = 0;
    std::optional<int> status_;
};

// The namespace is ours alone, so any listener is the server.
bool something_listens() {
    constexpr std::string_view listening_state = " 0A ";
    std::ifstream sockets("/proc/self/net/tcp");
    for (std::string line; std::getline(sockets, line);)
        if (line.find(listening_state) != std::string::npos) return true;
    return false;
}

// The columns are the iterations, then three latencies, two bandwidths and two rates. The last of each
// kind covers the whole run.
Figures read_figures(const std::string& line, Test test) {
    std::array<double, 8> columns{};
    std::istringstream text(line);
    for (double& column : columns) (text >> column).ignore(1);
    const double latency = columns[3], rate = columns[7];
    if (!(latency > 0 && rate > 0)) throw ExitError(Exit::failed, "ucx_perftest gave no figures: " + line);
    return {.mean_us = is_ping_pong(test) ? latency : 1e6 / rate};
}

}  // namespace

std::vector<std::string> Ucx::settings_for(const Job& job) {
    const bool tagged = job.test == Test::latency || job.test == Test::rate || job.test == Test::bandwidth;
    const bool plain =
        job.posted_tags == 0 && job.idle_peers == 0 && job.thread_safe == 0 && job.cold_bytes == 0;
    if (!(tagged || job.mapped_heap) || !plain || job.size == 0) return {};
    // Where UCX would choose a rendezvous, copying through its ring can be several times faster.
    return job.size > 4 * KiB ? Words{"", "UCX_RNDV_THRESH=inf"} : Words{""};
}

Result Ucx::run(const std::string& setting, const Job& job) {
    double& mean_us = last_mean_us_[{setting, job.test, job.size}];
    if (mean_us == 0) {
        const auto few = std::clamp<std::uint64_t>(16 * MiB / job.size, 1, 2000);
        mean_us = run_iterations(setting, job, few).figures.mean_us;
    }
    const double iteration_us = is_ping_pong(job.test) ? 2 * mean_us : mean_us;
    Result result =
        run_iterations(setting, job, 1 + static_cast<std::uint64_t>(job.seconds * 1e6 / iteration_us));
    mean_us = result.figures.mean_us;
    return result;
}

Result Ucx::run_iterations(const std::string& setting, const Job& job, std::uint64_t iterations) const {
    Words client{program_, "127.0.0.1", "-f", "-v", "-s", std::to_string(job.size)};
    client.insert(client.end(), {"-n", std::to_string(iterations), "-w", std::to_string(1 + iterations / 5)});
    if (job.mapped_heap)
        client.insert(client.end(),
                      {"-t", job.test == Test::fetch_add ? "ucp_fadd" : "ucp_put_lat", "-O", "1"});
    else if (is_ping_pong(job.test))
        client.insert(client.end(), {"-t", "tag_lat"});
    else
        client.insert(client.end(), {"-t", "tag_bw", "-O", std::to_string(window)});

    auto unused = ControlSocket::pair();
    Supervisor supervisor;
    supervisor.start(unused.first, [&](Heartbeat& heartbeat) {
        enter_private_network();  // the server listens on every address
        setenv("UCX_TLS", "sm,self", 1);
        if (!setting.empty()) putenv(strdup(setting.c_str()));
        Child server({program_}, cpus_[1]);
        while (!something_listens()) {
            if (server.has_ended())
                throw ExitError(Exit::failed, "ucx_perftest did not listen: " + server.finish());
            std::this_thread::sleep_for(5ms);
        }
        heartbeat.beat();
        const Figures figures = read_figures(Child(client, cpus_[0]).finish(), job.test);
        server.finish();
        return Result{.figures = figures};
    });
    // A run shows no sign of life, and the machine may be slower than when it was sized.
    return supervisor.finish(Seconds(timeout_ + 10 * job.seconds));
}

}  // namespace bench
