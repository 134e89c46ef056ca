// srd-stat: shows what the user's running endpoints are doing. See docs/man/srd-stat.1.
#include <sys/ioctl.h>
#include <unistd.h>

#include <climits>
#include <thread>

#include "common/command_line.hpp"
#include "common/use_libfabric.hpp"
#include "report.hpp"

namespace srd::watch {
namespace {

using tool::Exit;
using tool::ExitError;

constexpr const char* examples = R"(Examples:
  srd-stat                        a live view of all your endpoints on this host
  srd-stat --once --all 4321      one report on one process, with every peer
  srd-stat --json -n 60 -i 5      five minutes of reports, one on each line

Exit codes: 0 done, 1 a process gave no report, 2 bad usage, 3 no endpoint is running.
The manual is srd-stat(1).)";

constexpr const char* nothing_found = "no srd endpoint is running as this user in this network namespace";

struct StatOptions {
    std::vector<pid_t> pids;
    double interval = 1;
    double timeout = 1;
    unsigned count = 1;  // 0 is for ever
    bool live = false;
    bool json = false;
    bool all = false;
};

std::optional<StatOptions> parse_options(int argc, char** argv) {
    StatOptions options;
    tool::CommandLine app("srd-stat", "Shows what your running srd endpoints do, and what they wait for.",
                          examples);
    app.add_option("PID", options.pids, "Only these processes")
        ->transform(tool::number(1, INT_MAX))
        ->type_name("");
    auto* count =
        app.add_option("-n,--count", options.count, "Print this many reports; 0 is until interrupted")
            ->transform(tool::number(0, INT_MAX));
    bool once = false;
    app.add_flag("--once", once, "Print one report, as when the output is no terminal")->excludes(count);
    app.add_option("-i,--interval", options.interval, "Seconds that each report covers")
        ->transform(tool::seconds(0.01, 3600))
        ->capture_default_str();
    app.add_option("--timeout", options.timeout, "Seconds after which a process counts as not answering")
        ->transform(tool::seconds(0.01, 3600))
        ->capture_default_str();
    app.add_flag("-a,--all", options.all, "List every peer, and up to 16 operations and messages");
    app.add_flag("--json", options.json, "Print JSON in place of tables");
    if (!app.read(argc, argv)) return std::nullopt;
    options.live = count->empty() && !once && !options.json && ::isatty(STDOUT_FILENO);
    if (options.live) options.count = 0;
    return options;
}

Duration from_seconds(double seconds) {
    return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

// Over the last frame. The terminal's modes are left alone, so there is nothing to restore.
void draw(const tool::Lines& lines) {
    constexpr std::size_t hanging_indent = 6;
    winsize size{};
    if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row < 2 || size.ws_col == 0)
        size = {24, 80};
    tool::Lines rows;
    bool in_prose = false;  // where the end of a line matters too much to be cut off
    for (const std::string& line : lines) {
        in_prose = line == "Findings" || (in_prose && !line.empty());
        std::string rest = line;
        while (in_prose && rest.size() > size.ws_col) {
            const std::size_t space = rest.rfind(' ', size.ws_col);
            if (space == std::string::npos || space <= hanging_indent) break;
            rows.push_back(rest.substr(0, space));
            rest.replace(0, space + 1, hanging_indent, ' ');
        }
        rows.push_back(rest.substr(0, size.ws_col));
    }
    std::string footer = "Ctrl-C quits";
    if (rows.size() >= size.ws_row) footer += "; name a PID, or use --once, to see the rest";
    rows.resize(std::min<std::size_t>(rows.size(), size.ws_row - 1));
    std::string frame = "\033[H";
    for (const std::string& row : rows) frame.append("\033[2K").append(row).append("\n");
    std::cout << frame << "\033[J" << footer.substr(0, size.ws_col - 1);
}

void show(const HostReport& report, const StatOptions& options) {
    if (options.json) return print_json(report, options.count != 1);
    const tool::Lines lines = report.empty() ? tool::Lines{nothing_found} : as_text(report, options.all);
    if (options.live) return draw(lines);
    for (const std::string& line : lines) std::cout << line << '\n';
    if (options.count != 1) std::cout << '\n';
}

void run(const StatOptions& options) {
    tool::use_libfabric();
    const auto look_now = [&] { return look(options.pids, from_seconds(options.timeout)); };
    Time last = Clock::now();
    std::vector<Process> processes = look_now();
    if (processes.empty() && options.count == 1)
        throw ExitError(Exit::unavailable,
                        nothing_found + std::string(options.pids.empty() ? "" : " with that PID"));
    if (options.live) show(compare({}, processes), options);
    for (unsigned shown = 0; options.count == 0 || shown < options.count; ++shown) {
        tool::flush_output();
        std::this_thread::sleep_until(last + from_seconds(options.interval));
        last = Clock::now();
        const std::vector<Process> before = std::exchange(processes, look_now());
        show(compare(before, processes), options);
    }
    for (const Process& process : processes) {
        if (!process.problem.empty())
            throw ExitError(Exit::failed, "process " + std::to_string(process.pid) + ": " + process.problem);
    }
}

}  // namespace
}  // namespace srd::watch

int main(int argc, char** argv) {
    return tool::run_program("srd-stat", [&] {
        if (const auto options = srd::watch::parse_options(argc, argv)) srd::watch::run(*options);
    });
}
