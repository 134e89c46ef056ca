#include "options.hpp"

#include "base/parse.hpp"
#include "common/command_line.hpp"
#include "faults.hpp"

namespace efasim {
namespace {

namespace parse = srd::parse;

constexpr const char* examples = R"(Examples:
  efasim -- ibv_devinfo                                    look at the device
  efasim --profile p4d.24xlarge -- fi_info -p efa          four devices without RDMA write
  efasim --hosts 2 --require-traffic -- mpirun -n 2 ./job  two hosts, whose devices have to be used
  efasim --fault remote-access,op=rdma,at=3 -- ./program   the third RDMA request meets a bad key
  efasim --strict --summary -- ./tests                     fail on misuse, and count the traffic

The manual is efasim(1). Exit codes: the command's own, or 123 it succeeded but a check failed,
125 efasim failed, 126 cannot run the command, 127 no such command.)";

using OptionReader = std::function<bool(const std::string&)>;

CLI::Option* add(CLI::App& app, const std::string& name, const std::string& form, const std::string& meaning,
                 const std::string& expected, const OptionReader& read) {
    const auto apply = [=](const std::string& text) {
        if (!read(std::string(parse::unquote(text))))
            throw CLI::ValidationError(name, "'" + text + "' is not " + expected);
    };
    return app.add_option_function<std::string>(name, apply, meaning)->type_name(form);
}

template <class Number>
CLI::Option* add_number(CLI::App& app, const std::string& name, const std::string& meaning, Number& value,
                        std::uint64_t least, std::uint64_t most) {
    const std::string expected = "a number from " + std::to_string(least) + " to " + std::to_string(most);
    return add(app, name, "N", meaning, expected,
               [&value, least, most](const std::string& text) {
                   const auto number = parse::integer(text);
                   value = static_cast<Number>(number.value_or(0));
                   return number && *number >= least && *number <= most;
               })
        ->default_str(std::to_string(value));
}

void add_probability(CLI::App& app, const std::string& name, const std::string& meaning, double& value) {
    add(app, name, "P%", meaning, "a probability such as 5%, 100% or 0.05",
        [&value](const std::string& text) {
            value = parse::probability(text).value_or(-1);
            return value >= 0;
        })
        ->default_str(srd::concat(100 * value, '%'));
}

// Sets the bit of each name in a list.
void add_set(CLI::App& app, const std::string& name, const std::string& meaning, unsigned& bits,
             const std::vector<std::string>& names) {
    const std::string choices = CLI::detail::join(names, ", ");
    add(app, name, "LIST", meaning + ": " + choices, "a list of " + choices,
        [&bits, names](const std::string& text) {
            return std::ranges::all_of(parse::list(text), [&](std::string_view word) {
                const auto found = std::ranges::find(names, parse::lowercase(word));
                bits |= 1U << (found - names.begin());
                return found != names.end();
            });
        });
}

bool read_generation(const std::string& text, Config& config) {
    const std::array names{"none", "read", "write"};
    const auto found = std::find(names.begin(), names.end(), parse::lowercase(text));
    config.generation = static_cast<unsigned>(found - names.begin());
    return found != names.end();
}

// It comes first, so that other options can change what it sets.
void add_profile(CLI::App& app, Config& config) {
    const std::string names = CLI::detail::join(
        profiles(), [](const Profile& profile) { return profile.name; }, ", ");
    add(app, "--profile", "NAME", "The instance type: " + names, "a profile: " + names,
        [&](const std::string& text) {
            const auto found = std::ranges::find(profiles(), parse::lowercase(text), &Profile::name);
            if (found == profiles().end()) return false;
            config.profile_index = found - profiles().begin();
            config.generation = found->generation;
            config.devices = found->devices;
            config.missing_features = found->missing_features;
            return true;
        });
}

void add_host_options(CLI::App& app, LaunchOptions& options) {
    Config& config = options.config;
    app.option_defaults()->group("Hosts");
    add_profile(app, config);
    add_number(app, "--hosts", "Hosts, named host0 and so on; mpirun finds them", config.hosts, 1,
               Config::max_hosts);
    app.add_option("--on", options.host, "Within a launch, run the command on that host")
        ->type_name("HOST")
        ->transform(tool::word());
    add_number(app, "--devices", "Devices of each host, in place of the profile's", config.devices, 0,
               Config::max_devices)
        ->default_str("");
    app.add_option("--iface", options.interface,
                   "To reach other machines: an interface's name, IPv4 address or subnet")
        ->type_name("WHICH")
        ->transform(tool::word());
}

void add_device_options(CLI::App& app, Config& config) {
    app.option_defaults()->group("The device");
    add(app, "--generation", "none|read|write", "The RDMA that it has, in place of the profile's",
        "none, read or write", [&](const std::string& text) { return read_generation(text, config); });
    add_set(app, "--without", "What it or the kernel lacks", config.missing_features,
            {"cq-events", "source-gid", "rnr-retry", "dma-buf", "peer-memory", "copy-on-fork",
             "ordered-blocks", "unsolicited-write", "counters"});
    add_set(app, "--quirks", "How it differs from the usual one", config.quirks,
            {"late-handles", "short-addresses", "fragile-qps", "unchecked-handles"});
    add_number(app, "--max-qp", "Queue pairs", config.max_qp, 1, 4096);
    add_number(app, "--max-ah", "Address handles", config.max_ah, 0, 65'535);
    add_number(app, "--max-mr", "Memory regions", config.max_mr, 0, 1 << 22);
    add_number(app, "--max-tx-batch", "64-byte units that one doorbell may cover; 0 is any number",
               config.max_tx_batch, 0, 4096);
    add(app, "--max-locked", "SIZE|unlimited",
        "Memory that a process's regions may pin, in place of ulimit -l", "unlimited or a size such as 8MiB",
        [&](const std::string& text) {
            config.max_locked = parse::lowercase(text) == "unlimited" ? UINT64_MAX : parse::size(text);
            return config.max_locked.has_value();
        });
    add(app, "--command-time", "TIME", "What each verbs command takes", "a time such as 100us, up to 10s",
        [&](const std::string& text) {
            config.command_time = parse::duration(text).value_or(srd::Duration::max());
            return config.command_time <= std::chrono::seconds(10);
        });
    add(app, "--timeout-ms", "N", "Silence before status 13 or 15; 0 is for ever",
        "whole milliseconds or a time such as 1.5s, up to a day",
        [&](const std::string& text) {
            const std::optional<srd::Duration> time = parse::milliseconds(text);
            config.timeout_ms = static_cast<std::uint32_t>(
                std::chrono::ceil<std::chrono::milliseconds>(time.value_or(srd::Duration())).count());
            return time.has_value();
        })
        ->default_str(std::to_string(config.timeout_ms));
}

void add_fault_options(CLI::App& app, LaunchOptions& options) {
    Config& config = options.config;
    app.option_defaults()->group("Faults");
    const auto add_faults = [&](const std::string& name, const std::string& meaning, auto read) {
        const auto apply = [=, &config, &options](const std::string& text) {
            try {
                if (config.fault_count == Config::max_faults)
                    throw std::invalid_argument(
                        srd::concat("a launch has at most ", Config::max_faults, " faults"));
                config.fault_table[config.fault_count++] = read(std::string(parse::unquote(text)));
                options.report.faults.push_back(text);
            } catch (const std::invalid_argument& error) {
                throw CLI::ValidationError(name, error.what());
            }
        };
        // After the options before it have been read, which a check would not be.
        return app
            .add_option_function<std::vector<std::string>>(
                name, [apply](const auto& texts) { std::ranges::for_each(texts, apply); }, meaning)
            ->allow_extra_args(false);
    };
    add_faults("--fault",
               "A status by name or number, link-down or removal; then any of at=N, rate=P, "
               "op=send|read|write|rdma, host=HOST, peer=HOST and for=TIME",
               [&](const std::string& text) { return parse_fault(text, config.hosts); })
        ->type_name("WHAT[,...]");
    add_faults("--force-status", "The Nth request, or RDMA request, of each queue pair ends with status S",
               parse_forced_status)
        ->type_name("S@N[:rdma]");
    add_probability(app, "--reorder", "Requests and packets that are held back", config.reorder);
    add_probability(app, "--loss", "Packets that are lost", config.loss);
    add_number(app, "--seed", "For reordering, loss and rates", config.seed, 0, UINT64_MAX);
}

void add_report_options(CLI::App& app, LaunchOptions& options) {
    ReportOptions& report = options.report;
    app.option_defaults()->group("Checks and reports");
    const std::string kinds = CLI::detail::join(
        traffic_kinds(), [](const auto& kind) { return kind.name; }, ", ");
    add(app, "--require-traffic", "[KINDS]", "Fail unless the devices carried each of these: " + kinds,
        "a list of " + kinds,
        [&](const std::string& text) {
            return std::ranges::all_of(
                parse::list(parse::list(text).empty() ? "any" : std::string_view(text)),
                [&](const auto& word) {
                    const auto found =
                        std::ranges::find(traffic_kinds(), parse::lowercase(word), &TrafficKind::name);
                    if (found != traffic_kinds().end()) report.required_traffic.push_back(*found);
                    return found != traffic_kinds().end();
                });
        })
        ->expected(0, 1);
    app.add_flag("--strict", report.strict, "Fail if a program misuses the device");
    app.add_flag("--summary", report.summary, "Count the traffic by kind, on standard error");
    app.add_option("--json", report.json_file, "Write the counts and the checks' results there")
        ->type_name("FILE");
    app.add_flag("-q,--quiet", options.config.quiet, "Print no lines about misuse");
    app.add_flag("-v,--verbose", options.config.verbose, "Say why commands are refused and requests fail");
}

void check_together(const CLI::App& app, const LaunchOptions& options) {
    if (options.host && app.parse_order().size() > 1)
        throw std::invalid_argument("--on takes no other option: give those to the launch that it is in");
    const Profile& profile = options.config.profile();
    if (!profile.is_generic() && options.config.devices > profile.devices)
        throw std::invalid_argument(
            srd::concat("--devices: ", profile.name, " has at most ", profile.devices));
}

}  // namespace

std::optional<LaunchOptions> parse_options(int argc, char** argv) {
    LaunchOptions options;
    tool::CommandLine app("efasim", "Runs a command with an emulated EFA device beneath libibverbs.",
                          examples);
    app.positionals_at_end();

    add_host_options(app, options);
    add_device_options(app, options.config);
    add_fault_options(app, options);
    add_report_options(app, options);
    app.option_defaults()->group("Options");
    app.add_option("COMMAND", "What to run, after --")->type_name("");

    // CLI11 would take apart arguments of the command that look like lists.
    char** const end = argv + argc;
    char** const dashes = std::find(argv + 1, end, std::string_view("--"));
    if (!app.read(static_cast<int>(dashes - argv), argv)) return std::nullopt;
    if (app.count("COMMAND") > 0 || end - dashes < 2)
        throw std::invalid_argument("give the command after --, as in: efasim -- ibv_devinfo");
    check_together(app, options);
    options.command.assign(dashes + 1, end);
    return options;
}

}  // namespace efasim
