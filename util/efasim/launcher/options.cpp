#include "options.hpp"

#include "base/parse.hpp"
#include "common/command_line.hpp"

namespace efasim {
namespace {

namespace parse = srd::parse;

constexpr const char* examples = R"(Examples:
  efasim -- ibv_devinfo                           look at the device
  efasim --generation read -- fi_info -p efa      a device without RDMA write
  efasim --reorder 10% --loss 1% -- ./program     a rough network
  efasim --force-status 7@3:rdma -- ./program     the third RDMA request meets a bad key
  mpirun -n 2 efasim -- ./job                     two ranks, each on a host of its own

Each launch is one host. The manual is efasim(1).
Exit codes: the command's own, or 125 efasim failed, 126 cannot run the command, 127 no such command.)";

using OptionReader = std::function<bool(const std::string&)>;

CLI::Option* add(CLI::App& app, const std::string& name, const std::string& form, const std::string& meaning,
                 const std::string& expected, const OptionReader& read) {
    const auto apply = [=](const std::string& text) {
        if (!read(text)) throw CLI::ValidationError(name, "'" + text + "' is not " + expected);
    };
    return app.add_option_function<std::string>(name, apply, meaning)->type_name(form);
}

template <class Number>
void add_number(CLI::App& app, const std::string& name, const std::string& meaning, Number& value,
                std::uint64_t least, std::uint64_t most) {
    const std::string expected = "a number from " + std::to_string(least) + " to " + std::to_string(most);
    add(app, name, "N", meaning, expected, [&value, least, most](const std::string& text) {
        const auto number = parse::integer(text);
        value = static_cast<Number>(number.value_or(0));
        return number && *number >= least && *number <= most;
    })->default_str(std::to_string(value));
}

void add_probability(CLI::App& app, const std::string& name, const std::string& meaning, double& value) {
    add(app, name, "P%", meaning, "a probability such as 5% or 0.05", [&value](const std::string& text) {
        value = parse::probability(text).value_or(-1);
        return value >= 0;
    });
}

// Sets the bit of each name in a list.
void add_set(CLI::App& app, const std::string& name, const std::string& meaning, unsigned& bits,
             const std::vector<std::string>& names) {
    const std::string choices = CLI::detail::join(names, ", ");
    add(app, name, "LIST", meaning + ": " + choices, "a list of " + choices,
        [&bits, names](const std::string& text) {
            return std::ranges::all_of(CLI::detail::split(text, ','), [&](const std::string& word) {
                const auto found = std::ranges::find(names, parse::lowercase(parse::trim(word)));
                bits |= 1U << (found - names.begin());
                return found != names.end();
            });
        });
}

bool read_generation(const std::string& text, Config& config) {
    const std::array names{"none", "read", "write"};
    const auto found = std::find(names.begin(), names.end(), parse::lowercase(parse::trim(text)));
    config.generation = static_cast<unsigned>(found - names.begin());
    return found != names.end();
}

bool read_forced_status(const std::string& text, Config& config) {
    const auto [status_text, rest] = parse::split(text, '@');
    const auto [request_text, scope] = parse::split(rest.value_or(""), ':');
    const std::uint64_t status = parse::integer(status_text).value_or(0);
    config.forced_status = static_cast<unsigned>(status);
    config.forced_request = parse::integer(request_text).value_or(0);
    config.force_rdma_only = scope.has_value();
    return status >= 1 && status <= UINT8_MAX && config.forced_request >= 1 &&
           parse::lowercase(scope.value_or("rdma")) == "rdma";
}

}  // namespace

std::optional<LaunchOptions> parse_options(int argc, char** argv) {
    LaunchOptions options;
    Config& config = options.config;
    tool::CommandLine app("efasim", "Runs a command with an emulated EFA device beneath libibverbs.",
                          examples);
    app.positionals_at_end();

    add(app, "--generation", "none|read|write", "The RDMA that the device has: none, read, or read and write",
        "none, read or write", [&](const std::string& text) { return read_generation(text, config); })
        ->default_str("write");
    add_number(app, "--devices", "Devices of this host", config.devices, 0, Config::max_devices);
    app.add_option("--iface", options.interface, "The wire's interface: a name, an IPv4 address or a subnet")
        ->type_name("WHICH")
        ->capture_default_str();
    add_probability(app, "--reorder", "Requests and packets that are held back", config.reorder);
    add_probability(app, "--loss", "Packets that are lost", config.loss);
    add_number(app, "--seed", "For reordering and loss", config.seed, 0, UINT64_MAX);
    add(app, "--force-status", "S@N[:rdma]",
        "The Nth request, or RDMA request, of each queue pair does nothing and ends with status S",
        "S@N or S@N:rdma, with a status from 1 to 255 and a request counted from 1",
        [&](const std::string& text) { return read_forced_status(text, config); });
    add_number(app, "--timeout-ms", "Silence before status 13 or 15; 0 is for ever", config.timeout_ms, 0,
               86'400'000);
    add_number(app, "--max-qp", "Queue pairs", config.max_qp, 1, 4096);
    add_number(app, "--max-ah", "Address handles", config.max_ah, 0, 65'535);
    add_number(app, "--max-mr", "Memory regions", config.max_mr, 0, 1 << 22);
    add(app, "--max-locked", "SIZE", "Memory that a process's regions may pin, as under ulimit -l",
        "a size such as 64K or 8MiB", [&](const std::string& text) {
            config.max_locked = parse::size(text).value_or(0);
            return parse::size(text).has_value();
        });
    add(app, "--fail-at", "N", "A process's devices stop for good at its Nth request", "a number from 1 on",
        [&](const std::string& text) {
            return (config.failing_request = parse::integer(text).value_or(0)) > 0;
        });
    add_set(app, "--without", "What the device or the kernel lacks", config.missing_features,
            {"cq-events", "source-gid", "rnr-retry", "dma-buf", "peer-memory", "copy-on-fork",
             "ordered-blocks", "unsolicited-write", "counters"});
    add_set(app, "--quirks", "How the device differs from the usual one", config.quirks,
            {"late-handles", "reused-qpns", "short-addresses", "fragile-qps", "unchecked-handles"});
    app.add_flag("--reuse-keys", config.reuse_keys, "A new region gets the key that was last given up");
    app.add_flag("-v,--verbose", config.verbose, "Say why commands are refused and requests fail");
    app.add_option("COMMAND", "What to run, after --")->type_name("");

    // CLI11 would take apart arguments of the command that look like lists.
    char** const end = argv + argc;
    char** const dashes = std::find(argv + 1, end, std::string_view("--"));
    if (!app.read(static_cast<int>(dashes - argv), argv)) return std::nullopt;
    if (app.count("COMMAND") > 0 || end - dashes < 2)
        throw std::invalid_argument("give the command after --, as in: efasim -- ibv_devinfo");
    options.command.assign(dashes + 1, end);
    return options;
}

}  // namespace efasim
