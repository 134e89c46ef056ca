#include "open.hpp"

#include <rdma/fi_ext.h>
#include <rdma/providers/fi_prov.h>

#include "base/error.hpp"
#include "base/parse.hpp"
#include "common/text.hpp"
#include "device/udp/open.hpp"

namespace srd::info {
namespace {

using tool::Exit;
using tool::ExitError;

// A plain array, since libfabric may still log after static objects have gone.
thread_local char last_warning[512];

int is_our_warning(const fi_provider* provider, fi_log_level level, fi_log_subsys, std::uint64_t) {
    return level == FI_LOG_WARN && provider->name == std::string_view("srd");
}

int is_ready(const fi_provider*, fi_log_level, fi_log_subsys, std::uint64_t, std::uint64_t*) { return 0; }

void keep_warning(const fi_provider*, fi_log_level, fi_log_subsys, const char*, int, const char* message) {
    std::snprintf(last_warning, sizeof last_warning, "%s", message);
}

// The provider gives its reasons only to libfabric's log, so we take that over unless the user reads it.
void listen_to_log() {
    static fi_ops_log ops{.enabled = is_our_warning, .ready = is_ready, .log = keep_warning};
    static fid_logging log{.ops = &ops};
    if (!std::getenv("FI_LOG_LEVEL")) fi_import_log(tool::ToolEndpoint::api_version, 0, &log);
}

// refuse_setting() has told the user already.
ExitError refused_setting() { return {Exit::usage, ""}; }

// libfabric splits it at commas, and forgives nothing but letter case.
ProviderChoice read_provider_choice() {
    const char* const given = std::getenv("FI_PROVIDER");
    if (!given || !*given) return {false, true, "FI_PROVIDER is not set, so a job may take another provider"};
    const bool negated = given[0] == '^';
    const std::string names = parse::lowercase(given + negated);
    const bool is_named = concat(',', names, ',').find(",srd,") != std::string::npos;
    const std::string setting = concat("FI_PROVIDER=", tool::shell_word(given));
    if (is_named == negated) return {false, false, setting + " keeps a job from using srd"};
    if (names != "srd") return {false, true, setting + " lets a job take another provider"};
    return {true, true};
}

}  // namespace

const ProviderChoice& provider_choice() {
    static const ProviderChoice choice = read_provider_choice();
    return choice;
}

std::vector<Interface> read_usual_addresses(const Settings& settings) try {
    return udp::usual_addresses(settings);
} catch (const Error& error) {
    if (error.code() == FI_EINVAL) throw refused_setting();
    throw;
}

Settings read_settings() try { return Settings::from_environment(); } catch (const Error&) {
    throw refused_setting();
}

tool::ToolEndpoint open_endpoint() try {
    provider_choice();
    ::unsetenv("FI_PROVIDER");  // it could hide srd
    listen_to_log();
    return {};
} catch (const ExitError& failure) {
    const std::string_view warning = last_warning;
    if (warning.starts_with("FI_SRD_")) throw refused_setting();
    if (!warning.empty()) throw ExitError(Exit::unavailable, concat("no endpoint opens: ", warning));
    throw ExitError(Exit::unavailable, concat("no endpoint opens (", failure.what(),
                                              "); FI_PROVIDER_PATH must name the folder of libsrd-fi.so"));
}

}  // namespace srd::info
