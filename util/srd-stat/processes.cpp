#include "processes.hpp"

#include <csignal>
#include <fstream>
#include <map>
#include <set>

#include "base/local_socket.hpp"
#include "base/parse.hpp"
#include "diag/snapshot_format.hpp"
#include "diag/stat_server.hpp"

namespace srd::watch {
namespace {

constexpr std::size_t most_at_once = 256;  // well within the usual limit on descriptors

// Of one domain.
struct Query {
    pid_t pid;
    std::string name;
    pid_t pid_here = pid;  // 0 if the process is hidden in another PID namespace
    Descriptor socket;     // while the answer is incomplete
    bool answered = false;
    std::string text;
};

std::vector<Query> list_listeners(const std::vector<pid_t>& pids) {
    std::ifstream sockets("/proc/net/unix");
    if (!sockets) refuse(FI_ENOENT, "cannot read /proc/net/unix; mount /proc");
    const std::string prefix = rdm::StatServer::name_prefix();
    std::set<std::pair<pid_t, std::string>> found;  // connections are listed under their listener's name
    for (std::string line; std::getline(sockets, line);) {
        const std::size_t start = line.find(" @" + prefix);
        if (start == std::string::npos) continue;
        const std::string name = line.substr(start + 2);
        const auto pid = static_cast<pid_t>(
            parse::integer(parse::split(std::string_view(name).substr(prefix.size()), '/').first)
                .value_or(0));
        if (pid > 0 && (pids.empty() || std::ranges::count(pids, pid) > 0)) found.emplace(pid, name);
    }
    std::vector<Query> queries;
    queries.reserve(found.size());
    for (const auto& [pid, name] : found) queries.push_back({pid, name});
    return queries;
}

std::string read_proc(pid_t pid, const char* file) {
    return concat(std::ifstream(concat("/proc/", pid, '/', file)).rdbuf());
}

char state_of(pid_t pid) {
    const std::string status = read_proc(pid, "stat");
    const std::size_t name_end = status.rfind(") ");
    return name_end == std::string::npos ? '?' : status[name_end + 2];
}

// Its listener lives on in any child that it forked.
bool has_ended(pid_t pid) { return pid != 0 && ::kill(pid, 0) != 0 && errno == ESRCH; }

// False if nobody of ours is there.
bool connect(Query& query) {
    Descriptor socket = local_socket::open(SOCK_STREAM);
    const local_socket::Name name(query.name);
    if (::connect(socket.get(), name.get(), name.length) != 0) {
        // Earlier looks have filled its backlog. Without a connection, the process must vouch for the name.
        return errno == EAGAIN && ::kill(query.pid, 0) == 0;
    }
    if (!local_socket::same_user(socket)) return false;
    query.pid_here = local_socket::credentials_at(socket).pid;
    query.socket = std::move(socket);
    return !has_ended(query.pid_here);
}

void read_available(Query& query) {
    char buffer[16384];
    ssize_t size = 0;
    while ((size = ::read(query.socket.get(), buffer, sizeof buffer)) > 0) query.text.append(buffer, size);
    if (size < 0 && errno == EAGAIN) return;
    query.answered = true;
    query.socket = {};
}

void collect(std::span<Query> queries, Time deadline) {
    for (bool late = false;;) {
        std::vector<pollfd> fds;
        for (const Query& query : queries) fds.push_back({query.socket.get(), POLLIN, 0});
        if (late || std::ranges::none_of(fds, [](const pollfd& fd) { return fd.fd >= 0; })) break;
        wait_for(fds, deadline);
        late = Clock::now() >= deadline;
        for (std::size_t index = 0; index < fds.size(); ++index) {
            if (fds[index].revents) read_available(queries[index]);
        }
    }
    for (Query& query : queries) query.socket = {};
}

std::optional<std::uint64_t> rank_of(pid_t pid) {
    const std::string variables = '\0' + read_proc(pid, "environ");
    for (const std::string name :
         {"PMIX_RANK=", "OMPI_COMM_WORLD_RANK=", "PMI_RANK=", "RANK=", "SLURM_PROCID="}) {
        if (const std::size_t start = variables.find('\0' + name); start != std::string::npos)
            return parse::integer(&variables[start + 1 + name.size()]);
    }
    return std::nullopt;
}

void add_answer(Process& process, const Query& query) {
    if (!query.answered) {
        const char state = state_of(query.pid_here);
        process.problem = state == 'T' || state == 't'
                              ? "not answering: it is stopped, by a signal or a debugger"
                              : "not answering: it is frozen, starved of CPU or out of descriptors";
        return;
    }
    try {
        for (rdm::Snapshot& endpoint : rdm::snapshot_format::decode(query.text))
            process.endpoints.push_back(std::move(endpoint));
    } catch (const Error& error) {
        process.problem = error.what();
    }
}

}  // namespace

std::vector<Process> look(const std::vector<pid_t>& pids, Duration patience) {
    std::vector<Query> listeners = list_listeners(pids);
    std::map<std::pair<pid_t, pid_t>, Process> by_pid;
    for (auto next = listeners.begin(); next != listeners.end();) {
        std::vector<Query> queries;
        for (; next != listeners.end() && queries.size() < most_at_once; ++next) {
            if (connect(*next)) queries.push_back(std::move(*next));
        }
        collect(queries, Clock::now() + patience);
        for (const Query& query : queries) {
            if (query.answered && query.text.empty()) continue;  // it has just closed
            Process& process = by_pid[{query.pid, query.pid_here}];
            process.pid = query.pid;
            process.command = parse::trim(read_proc(query.pid_here, "comm"));
            process.rank = rank_of(query.pid_here);
            add_answer(process, query);
        }
    }
    std::vector<Process> processes;
    for (auto& [pid, process] : by_pid) {
        std::ranges::sort(process.endpoints, {}, &rdm::Snapshot::address);
        if (!process.endpoints.empty() || !process.problem.empty()) processes.push_back(std::move(process));
    }
    return processes;
}

}  // namespace srd::watch
