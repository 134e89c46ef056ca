#include "report.hpp"

#include <cstdio>

#include "base/log.hpp"
#include "host/ledger.hpp"

namespace efasim {
namespace {

constexpr unsigned lines_per_misuse = 3;
// Each count opens an account.
constexpr unsigned counts_per_misuse = 100;

void tell(const std::string& line) {
    const Config& config = Config::current();
    if (config.quiet) return;
    srd::log::tell_user(srd::concat("efasim: host ", config.host, ", process ", ::getpid(), " (",
                                    program_invocation_short_name, "): ", line));
}

}  // namespace

void report_line(Misuse kind, const std::string& line) {
    static constinit std::array<unsigned, 16> seen{};
    unsigned& count = seen.at(static_cast<std::size_t>(kind));
    if (count == counts_per_misuse) return;
    if (++count <= lines_per_misuse)
        tell(count < lines_per_misuse ? line : line + " (no more of these are shown)");
    try {
        Ledger::current()->open_account(Config::current().host, 0).add(Count::misuses);
    } catch (const srd::Error& error) {
        srd::log::warn("a misuse was not counted: ", error.what());
    }
}

void report_line(Advice kind, const std::string& line) {
    static constinit std::array<bool, 16> given{};
    if (!std::exchange(given.at(static_cast<std::size_t>(kind)), true)) tell(line);
}

void give_up(const std::exception& error) {
    std::fprintf(stderr, "efasim: host %u, process %d (%s): the device has failed: %s\n",
                 Config::current().host, ::getpid(), program_invocation_short_name,
                 dynamic_cast<const std::bad_alloc*>(&error)
                     ? "it lives in the process's heap, which is full; see ulimit -v"
                     : error.what());
    std::abort();
}

std::string name_of_peer(DeviceId device, std::uint16_t qpn) {
    const std::optional<unsigned> host = Config::current().host_of(device);
    return srd::concat("queue pair ", qpn, " of ",
                       host ? srd::concat("host ", *host) : "GID " + srd::to_string(gid_of(device)));
}

}  // namespace efasim
