// srd-info: tells what srd does on this host, what a status means, and why two hosts cannot talk. See
// docs/man/srd-info.1.
#include "common/command_line.hpp"
#include "common/use_libfabric.hpp"
#include "output.hpp"

namespace srd::info {
namespace {

constexpr const char* examples = R"(Examples:
  srd-info                      devices, settings, and advice about this host
  srd-info explain 14           what a status means, by number or name
  srd-info --self-test          tries what srd assumes on this host's EFA devices
  srd-info --server             on one host, and on another:
  srd-info --connect HOST       tries each path, and finds a firewall, an MTU black hole or a wrong job key

Exit codes: 0 done, whatever the advice; 1 the path has a fault, or an assumption is broken; 2 bad usage or a bad
setting; 3 no endpoint opens, or there is no device to test. The manual is srd-info(1).)";

std::span<const StatusInfo> find_statuses(const std::optional<std::string>& wanted) {
    if (!wanted) return status_table();
    std::string text = parse::lowercase(parse::unquote(*wanted));
    std::ranges::replace(text, '-', '_');
    for (const StatusInfo& row : status_table()) {
        const std::string name = parse::lowercase(row.name);
        if (text == name || text == "fi_srd_status_" + name ||
            parse::integer(text) == static_cast<unsigned>(row.status))
            return {&row, 1};
    }
    throw tool::ExitError(tool::Exit::usage,
                          "'" + *wanted + "' is not a status; 'srd-info explain' lists them");
}

void test_devices(const auto& print) {
    SelfTest test;
    try {
        test = run_self_test();
    } catch (const Error& error) {
        throw tool::ExitError(tool::Exit::unavailable, error.what());
    }
    print(test);
    for (const DeviceTest& device : test.devices) {
        if (std::ranges::count(device.assumptions, Assumption::Verdict::broken, &Assumption::verdict) > 0)
            throw tool::ExitError(tool::Exit::failed,
                                  "an assumption is broken; please report all of the above");
    }
}

void run(int argc, char** argv) {
    bool json = false, serving = false, self_test = false;
    PathOptions path;
    double timeout = 3;
    std::optional<std::string> status;
    std::string hosts;

    tool::CommandLine app("srd-info", "Tells what srd does on this host, and what may be wrong.", examples);
    app.add_flag("--json", json, "Print JSON in place of text");
    auto* server = app.add_flag("--server", serving, "Answer the checks of --connect, until interrupted");
    app.add_option("--listen", hosts, "The server's one address (default: those that jobs use)")
        ->type_name("ADDRESS[:PORT]")
        ->transform(tool::word())
        ->needs(server);
    auto* connect =
        app.add_option("--connect", hosts,
                       "Check the paths to 'srd-info --server' on this host, by one or more of its addresses")
            ->type_name("HOST[:PORT],...")
            ->transform(tool::word())
            ->excludes(server);
    app.add_option(
           "--port", path.port,
           concat("The server's UDP port (default: the first of FI_SRD_PORTS, or ", path.usual_port, ')'))
        ->transform(tool::number(0, UINT16_MAX));
    app.add_option("--timeout", timeout, "Seconds to wait for each answer")
        ->transform(tool::seconds(0.1, 3600))
        ->needs(connect)
        ->capture_default_str();
    auto* test = app.add_flag("--self-test", self_test, "Try what srd assumes on each EFA device")
                     ->excludes(server)
                     ->excludes(connect);
    auto* explain = app.add_subcommand("explain", "Tell what a status means, and what to do");
    explain->add_option("STATUS", status, "A number or a name (default: all)")->type_name("");
    explain->fallthrough()->excludes(server)->excludes(connect)->excludes(test);
    if (!app.read(argc, argv)) return;
    for (const std::string_view host :
         *connect ? parse::list(hosts) : std::vector<std::string_view>(!hosts.empty(), hosts))
        path.hosts.push_back(tool::take_host(host, path.port));
    if (*connect && path.hosts.empty())
        throw tool::ExitError(tool::Exit::usage, "--connect needs a host (see --help)");
    if (path.port && !serving && (!*connect || path.port == 0))
        throw tool::ExitError(tool::Exit::usage,
                              "--port needs --server, or --connect and a port above 0 (see --help)");
    path.timeout = std::chrono::milliseconds(std::lround(timeout * 1000));

    const bool provider_path_given = std::getenv("FI_PROVIDER_PATH") != nullptr;
    tool::use_libfabric();
    const auto print = [json](const auto& result) {
        json ? print_json(result) : print_text(result);
        tool::flush_output();
    };
    if (*explain) return print(find_statuses(status));
    if (self_test) return test_devices(print);
    if (serving) serve_path_checks(path, print);
    if (!*connect) return print(take_survey(provider_path_given));
    const PathReport report = check_paths(path);
    print(report);
    if (const std::string& fault = report.best.fault.text; !fault.empty())
        throw tool::ExitError(tool::Exit::failed, fault);
}

}  // namespace
}  // namespace srd::info

int main(int argc, char** argv) {
    return tool::run_program("srd-info", [&] { srd::info::run(argc, argv); });
}
