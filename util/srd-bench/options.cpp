#include "options.hpp"

#include <sched.h>

#include "common/command_line.hpp"
#include "supervisor.hpp"

namespace bench {
namespace {

constexpr const char* examples = R"(Examples:
  srd-bench latency                              8 bytes over srd, on this host
  srd-bench bandwidth -p shm --size 4K..1MiB     a sweep that doubles the size
  srd-bench rate --namespaces --loss 1%          over a veth pair that drops packets
  srd-bench compare --limits                     srd beside shm, sm2 and the bare machine
  srd-bench compare --namespaces                 srd beside tcp and udp;ofi_rxd
  srd-bench compare -s 8..1MiB --plot sizes.svg  latency and bandwidth by size, drawn
  srd-bench compare --ucx /usr/bin/ucx_perftest  also beside UCX
  srd-bench compare --threads 2                  what a second thread in a domain adds
  srd-bench register                             the cost of pinning memory, cold and cached
  srd-bench --server                             on one host, and on another:
  srd-bench write --connect HOST

Exit codes: 0 done, 1 a run failed, 2 bad usage, 3 provider, operation or namespaces
not available, 4 a payload arrived wrong.)";

constexpr const char* cold_help = "Each message takes the next part of a buffer far larger than the caches";

struct TestCommand {
    Test test;
    const char* summary;
    const char* default_size;  // none where the size is fixed
};

constexpr TestCommand test_commands[] = {
    {Test::latency, "Half a round trip of tagged messages: mean, p50 and p99", "8"},
    {Test::rate, "Tagged messages per second", "8"},
    {Test::bandwidth, "Bytes per second in tagged messages", "1MiB"},
    {Test::write, "Rate and bandwidth of RMA writes", "1MiB"},
    {Test::read, "Rate and bandwidth of RMA reads", "1MiB"},
    {Test::fetch_add, "The round trip of a 64-bit atomic fetch-add", nullptr},
    {Test::write_latency, "Half a round trip of 8-byte RMA writes, which each side watches for", nullptr},
};

std::uint64_t parse_size(const std::string& text) {
    const std::uint64_t size = srd::parse::size(srd::parse::unquote(text)).value_or(UINT64_MAX);
    if (size > max_size)
        throw ExitError(Exit::usage,
                        "--size: '" + text + "' is not a size up to 1GiB, such as 8, 64K or 1MiB");
    return size;
}

// Each item is a size, or a sweep FIRST..LAST that doubles.
std::vector<std::uint64_t> parse_sizes(const std::vector<std::string>& items) {
    std::vector<std::uint64_t> sizes;
    for (const std::string& item : items) {
        const std::size_t dots = item.find("..");
        const std::uint64_t first = parse_size(item.substr(0, dots));
        const std::uint64_t last = dots == std::string::npos ? first : parse_size(item.substr(dots + 2));
        if (first > last) throw ExitError(Exit::usage, "--size: the sweep '" + item + "' must ascend");
        for (std::uint64_t size = first; size < last; size = std::max<std::uint64_t>(2 * size, 1))
            sizes.push_back(size);
        sizes.push_back(last);
    }
    return sizes;
}

// The sign is required: a bare 0.5 could mean a half, or half a percent.
double parse_loss(const std::string& text) {
    const std::string_view percent = srd::parse::unquote(text);
    const double loss = srd::parse::probability(percent).value_or(1);
    if (!percent.ends_with('%') || loss > 0.5)
        throw ExitError(Exit::usage, "--loss: '" + text + "' is not a percentage from 0% to 50%");
    return loss;
}

std::string executable(const std::string& path) {
    const bool good = CLI::ExistingFile(path).empty() && access(path.c_str(), X_OK) == 0;
    return good ? "" : "'" + path + "' is not a program";
}

// What a server takes as well as a client.
void add_process_options(CLI::App& command, JobPlacement& placement) {
    command.add_option("--port", placement.port, "The server's TCP port")
        ->transform(tool::number(0, 65535))
        ->capture_default_str();
    command
        .add_option("--cpus", placement.cpus, "The two sides' CPUs (default: the first two cores allowed)")
        ->delimiter(',')
        ->type_name("A,B")
        ->transform(tool::number(0, CPU_SETSIZE - 1));
    command.add_option("--timeout", placement.timeout, "Seconds without progress before a run fails")
        ->transform(tool::seconds(0.1, max_seconds))
        ->capture_default_str();
}

void add_run_options(CLI::App& command, Options& options) {
    JobPlacement& placement = options.placement;
    auto* namespaces = command.add_flag("--namespaces", placement.namespaces,
                                        "Run in two network namespaces joined by a veth pair");
    command.add_option("--mtu", placement.mtu, "The veth pair's MTU")
        ->transform(tool::number(576, 65535))
        ->needs(namespaces)
        ->capture_default_str();
    command
        .add_option_function<std::string>(
            "--loss", [&](const std::string& text) { placement.loss = parse_loss(text); },
            "Packets dropped in each direction, such as 1%")
        ->type_name("PERCENT")
        ->needs(namespaces);
    command.add_option("--connect", placement.host, "Run against 'srd-bench --server' on this host")
        ->type_name("HOST[:PORT]")
        ->transform(tool::word())
        ->excludes(namespaces);
    add_process_options(command, placement);
    command.add_flag_function(
        "--progress,!--no-progress", [&](std::int64_t count) { options.progress = count > 0; },
        "Show progress on standard error (default: only on a terminal)");
    command.add_flag("--json", options.json, "Print JSON in place of a table");
}

void add_test(CLI::App& app, const TestCommand& test, Options& options, std::vector<std::string>& sizes) {
    CLI::App& command = *app.add_subcommand(std::string(name_of(test.test)), test.summary);
    Job& job = options.job;
    command.add_option("-p,--provider", options.provider, "The libfabric provider")
        ->transform(tool::word())
        ->capture_default_str();
    if (test.default_size != nullptr)
        command.add_option("-s,--size", sizes, "Sizes, such as 8,64K or the sweep 8..1MiB")
            ->delimiter(',')
            ->default_str(test.default_size);
    command.add_option("-t,--seconds", job.seconds, "Time to measure each size for")
        ->transform(tool::seconds(0.001, max_seconds))
        ->capture_default_str();
    command.add_flag_callback(
        "--thread-safe", [&] { job.thread_safe = 1; }, "Ask for FI_THREAD_SAFE in place of FI_THREAD_DOMAIN");
    if (can_run_cold(test.test))
        command.add_flag_callback(
            "--cold", [&] { job.cold_bytes = cold_buffer_size(); }, cold_help);
    else
        command.add_flag_callback(
            "--mapped-heap", [&] { job.mapped_heap = 1; }, "Put the target in srd's mapped heap");
    command
        .add_option("--posted-tags", job.posted_tags, "Receives for other tags that each side posts first")
        ->transform(tool::number(0, max_posted_tags));
    command
        .add_option("--idle-peers", job.idle_peers,
                    "Further peers that each side has met, and that stay silent")
        ->transform(tool::number(0, max_idle_peers));
    add_run_options(command, options);
    command.callback([&] {
        job.test = test.test;
        if (sizes.empty()) sizes = {test.default_size != nullptr ? test.default_size : "8"};
        options.sizes = parse_sizes(sizes);
    });
}

void add_compare(CLI::App& app, Options& options, std::vector<std::string>& sizes) {
    CLI::App& command =
        *app.add_subcommand("compare", "Providers side by side: medians of interleaved rounds");
    ComparisonPlan& plan = options.plan;
    command.add_option("--providers", plan.providers, "The first is set against the best of the rest")
        ->delimiter(',')
        ->transform(tool::word());
    command
        .add_option("--rounds", plan.rounds, "Runs of each provider for each row (default: 5, or 3 if quick)")
        ->transform(tool::number(1, 1000));
    command
        .add_option("-t,--seconds", plan.seconds,
                    "Time for each run (default: 0.2, or 0.1 if quick or a sweep)")
        ->transform(tool::seconds(0.001, max_seconds));
    command.add_flag("--quick", plan.quick, "Latency, rate and bandwidth only, in about ten seconds");
    auto* growth = command.add_flag("--growth", plan.growth,
                                    "Show what posted tags, idle peers and thread safety add to latency");
    auto* limits =
        command.add_flag("--limits", plan.limits, "Also measure what the machine allows, with plain loops");
    auto* sweep =
        command.add_option("-s,--size", sizes, "Latency and bandwidth at these sizes, such as 8..1MiB")
            ->delimiter(',')
            ->excludes(growth);
    command.add_option("--plot", options.plot, "Draw the sweep in this SVG file")
        ->type_name("FILE")
        ->check(tool::not_empty)
        ->needs(sweep);
    auto* ucx = command.add_option("--ucx", plan.ucx, "Also measure UCX on one host, with this ucx_perftest")
                    ->type_name("PATH")
                    ->check(executable)
                    ->excludes(growth);
    auto* threads = command
                        .add_option("--threads", plan.threads,
                                    "The message rate of 1 and of up to this many threads in one domain")
                        ->transform(tool::number(1, max_threads))
                        ->excludes(growth, sweep, ucx);
    command.add_flag("--cold", plan.cold, cold_help)->excludes(growth, threads);
    command.add_option("--only", plan.only, "Measure only the rows whose names have one of these in them")
        ->type_name("WORDS")
        ->delimiter(',')
        ->transform(tool::word())
        ->excludes(growth, threads);
    auto* baseline = command
                         .add_option("--baseline", plan.baseline,
                                     "Also measure the first provider as built in this directory")
                         ->type_name("DIRECTORY")
                         ->check(CLI::ExistingDirectory.description(""));
    add_run_options(command, options);
    limits->excludes("--connect");
    baseline->excludes("--connect");
    threads->excludes("--connect", "--namespaces");
    ucx->excludes("--connect", "--namespaces");
    command.callback([&] {
        options.command = Options::Command::compare;
        plan.sizes = parse_sizes(sizes);
    });
}

void add_register(CLI::App& app, Options& options, std::vector<std::string>& sizes) {
    CLI::App& command =
        *app.add_subcommand("register", "Time to register and release memory, cold and cached");
    command.add_option("-s,--size", sizes, "Sizes, or a sweep (default: 4K,64K,2MiB,32MiB,512MiB)")
        ->delimiter(',');
    const auto* seconds =
        command.add_option("-t,--seconds", options.job.seconds, "Time for each figure (default: 0.03)")
            ->transform(tool::seconds(0.001, 10));
    command.add_flag("--json", options.json, "Print JSON in place of a table");
    command.callback([&, seconds] {
        options.command = Options::Command::registration;
        if (seconds->empty()) options.job.seconds = 0.03;
        if (sizes.empty()) sizes = {"4K", "64K", "2MiB", "32MiB", "512MiB"};
        options.sizes = parse_sizes(sizes);
        if (std::count(options.sizes.begin(), options.sizes.end(), 0) != 0)
            throw ExitError(Exit::usage, "--size: there is nothing to register in 0 bytes");
    });
}

void take_port_from_host(const CLI::App& app, JobPlacement& placement) {
    if (placement.host.empty()) return;
    const auto has_port = [](const CLI::App* command) { return command->count("--port") > 0; };
    const bool given = has_port(&app) || std::ranges::any_of(app.get_subcommands(), has_port);
    std::optional<std::uint16_t> port = given ? std::optional(placement.port) : std::nullopt;
    placement.host = tool::take_host(placement.host, port);
    placement.port = port.value_or(placement.port);
}

}  // namespace

std::optional<Options> parse_options(int argc, char** argv) {
    Options options;
    options.placement.cpus = default_cpus();
    std::vector<std::string> sizes;
    bool serving = false;

    tool::CommandLine app("srd-bench",
                          "Measures a libfabric provider between two processes, and checks what arrives.",
                          examples);
    app.require_subcommand(0, 1);
    auto* server = app.add_flag("--server", serving, "Serve clients that use --connect, until interrupted");
    app.add_option("--listen", options.placement.host, "The server's address (default: all IPv4 addresses)")
        ->type_name("ADDRESS[:PORT]")
        ->transform(tool::word())
        ->needs(server);
    add_process_options(app, options.placement);
    for (const TestCommand& test : test_commands) add_test(app, test, options, sizes);
    add_compare(app, options, sizes);
    add_register(app, options, sizes);

    if (!app.read(argc, argv)) return std::nullopt;
    if (serving != app.get_subcommands().empty())
        throw ExitError(Exit::usage, "give either a subcommand, such as latency, or --server (see --help)");
    take_port_from_host(app, options.placement);
    if (serving) options.command = Options::Command::serve;
    return options;
}

}  // namespace bench
