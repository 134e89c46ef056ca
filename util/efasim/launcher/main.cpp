// The launcher: prepares the hosts, runs the command on the first, and ends as the command did.
#include <sys/stat.h>
#include <sys/wait.h>

#include "base/random.hpp"
#include "common/failure.hpp"
#include "environment.hpp"
#include "network.hpp"
#include "options.hpp"
#include "process.hpp"
#include "supervisor.hpp"
#include "sysfs.hpp"

namespace efasim {
namespace {

// Gives a wait status.
int launch(LaunchOptions options) {
    Config& config = options.config;
    config.launch = srd::unguessable<std::uint32_t>() & 0xff'ffff;
    config.ipv4 = wire_address(options.interface);

    Supervisor supervisor;
    const LaunchDirectory directory;
    write_device_tree(directory.root(), config);
    const Ledger ledger(directory.root(), config);
    ::chmod((directory.root() / Ledger::file_name).c_str(), 0666);  // the command may change user
    const Report report(std::move(options.report), ledger);
    enter_launch(directory.root(), config);

    supervisor.start(options.command, directory);
    release_inherited_files(report.may_print());
    const int status = supervisor.wait();
    return report.finish(status) || status != 0 ? status : W_EXITCODE(check_failed, 0);
}

// efasim-rsh [OPTION...] HOST WORD..., which ignores ssh's options.
[[noreturn]] void stand_in_for_ssh(std::span<char*> words) {
    while (words.size() > 2 && *words.front() == '-') {
        const std::string_view option = words.front();
        const bool value_follows = option.find_first_of("BbcDEeFIiJLlmOopQRSWw") == option.size() - 1;
        words = words.subspan(value_follows ? 2 : 1);
    }
    if (words.size() < 2) throw std::invalid_argument("give a host and a command");
    move_to_host(words.front());
    std::string line;
    for (const char* word : words.subspan(1)) line += srd::concat(word, ' ');
    become({"/bin/sh", "-c", line});
}

}  // namespace
}  // namespace efasim

int main(int argc, char** argv) try {
    if (program_invocation_short_name == efasim::remote_shell_name)
        efasim::stand_in_for_ssh({argv + 1, argv + argc});
    const auto options = efasim::parse_options(argc, argv);
    if (!options) return 0;
    if (!options->host) return efasim::end_like(efasim::launch(*options));
    efasim::move_to_host(*options->host);
    efasim::become(options->command);
} catch (const std::exception& error) {
    tool::complain("efasim", error.what());
    return efasim::launcher_failed;
}
