#include "base/settings.hpp"

#include <atomic>
#include <cstdlib>

#include "base/error.hpp"
#include "base/log.hpp"
#include "base/parse.hpp"

namespace srd {
namespace {

template <class Field, class Value>
bool assign(Field& field, const std::optional<Value>& value) {
    if (value) field = *value;
    return value.has_value();
}

template <bool Settings::*field>
bool apply_flag(Settings& settings, std::string_view text) {
    return assign(settings.*field, parse::boolean(text));
}

std::optional<std::uint16_t> positive_16_bits(std::string_view text) {
    const auto number = parse::integer(text);
    if (!number || *number == 0 || *number > UINT16_MAX) return std::nullopt;
    return static_cast<std::uint16_t>(*number);
}

bool apply_device(Settings& settings, std::string_view text) {
    const std::string name = parse::lowercase(text);
    if (name == "efa") settings.device = DeviceChoice::efa;
    if (name == "udp") settings.device = DeviceChoice::udp;
    return name == "efa" || name == "udp" || name == "auto";
}

bool apply_interface(Settings& settings, std::string_view text) {
    if (parse::lowercase(text) != "auto") settings.interface = text;
    return true;
}

bool apply_ports(Settings& settings, std::string_view text) {
    if (parse::lowercase(text) == "any") return true;
    const auto [first, last] = parse::split(text, text.find(':') == std::string_view::npos ? '-' : ':');
    PortRange& ports = settings.ports;
    return assign(ports.first, positive_16_bits(first)) &&
           assign(ports.last, positive_16_bits(last.value_or(first))) && ports.first <= ports.last;
}

bool apply_paths(Settings& settings, std::string_view text) {
    return assign(settings.paths, positive_16_bits(text)) && settings.paths <= Settings::max_paths;
}

bool apply_job_key(Settings& settings, std::string_view text) {
    if (text.size() > JobKey::max_size) refuse_setting("AUTH_KEY", "...", "it is longer than 1024 bytes");
    if (parse::lowercase(text) != "none") settings.job_key = JobKey(std::as_bytes(std::span(text)));
    return true;
}

bool apply_timeout(Settings& settings, std::string_view text) {
    return assign(settings.timeout, parse::milliseconds(text));
}

template <std::uint64_t Settings::*field>
bool apply_size(Settings& settings, std::string_view text) {
    return assign(settings.*field, parse::size(text));
}

bool apply_fault(Faults& faults, const std::string& name, std::string_view value) {
    if (name == "loss") return assign(faults.loss, parse::probability(value));
    if (name == "dup") return assign(faults.duplication, parse::probability(value));
    if (name == "reorder") return assign(faults.reordering, parse::probability(value));
    if (name == "delay") return assign(faults.delay, parse::duration(value));
    if (name == "seed") return assign(faults.seed, parse::integer(value));
    if (name != "status") return false;
    const auto [status, operation] = parse::split(value, '@');
    return assign(faults.status, positive_16_bits(status)) &&
           assign(faults.status_operation, parse::integer(operation.value_or("1"))) &&
           faults.status_operation > 0;
}

bool apply_faults(Settings& settings, std::string_view text) {
    if (parse::lowercase(text) == "none") return true;
    for (const std::string_view item : parse::list(text)) {
        const auto [name, value] = parse::split(item, '=');
        if (!value || !apply_fault(settings.faults, parse::lowercase(name), *value)) return false;
    }
    return true;
}

std::string_view variable(const std::string& name) {
    const char* const value = std::getenv(name.c_str());
    return parse::unquote(value ? value : "");
}

// One that fi_mr(3) has for every provider. Others read it as C reads a number, so sites set -1 for no limit.
std::optional<std::uint64_t> common_limit(const char* name) {
    const std::string text(variable(name));
    char* end = nullptr;
    const std::uint64_t number = std::strtoull(text.c_str(), &end, 0);
    if (text.empty()) return std::nullopt;
    if (*end != '\0' && !parse::size(text)) log::warn(name, " is ignored, since ", text, " is not a number");
    return *end == '\0' ? number : parse::size(text);
}

constexpr const char* a_size = "a size such as 4096, 64K or 1MiB";
constexpr const char* yes_or_no = "1, yes, on, true, 0, no, off or false";

constexpr SettingSpec specs[] = {
    {"DEVICE", "The network device", "auto, efa or udp", "auto", apply_device},
    {"SHM", "Reach peers on this host through shared memory", yes_or_no, "1", apply_flag<&Settings::shm>},
    {"SINGLE_COPY", "Let large local transfers use cross-memory attach", yes_or_no, "1",
     apply_flag<&Settings::single_copy>},
    {"IFACE", "The network interfaces or EFA devices",
     "auto, or a list of names, prefixes, addresses and subnets, of which those after a ^ are left out",
     "auto", apply_interface},
    {"PORTS", "The UDP ports that endpoints may take", "any, a port or a range such as 9000-9100", "any",
     apply_ports},
    {"PATHS", "The UDP source ports over which a stream is spread", "1 to 16", "8", apply_paths},
    {"AUTH_KEY", "The job key, which peers must prove, when the program sets no auth_key",
     "none, or any other text of up to 1024 bytes", "none", apply_job_key},
    {"STRICT_AH", "Refuse RMA and atomics from peers that are not in the address vector", yes_or_no, "0",
     apply_flag<&Settings::strict_ah>},
    {"TIMEOUT_MS", "Silence after which a peer counts as dead",
     "whole milliseconds or a time such as 1.5s, up to a day, or 0 for never", "10000", apply_timeout},
    {"UNEXPECTED_BYTES", "Memory of an endpoint for the payloads of messages that no receive has matched",
     a_size, "32MiB", apply_size<&Settings::unexpected_bytes>},
    {"MR_CACHE_BYTES", "Memory that a domain keeps pinned for later transfers; 0 turns the cache off", a_size,
     "1GiB", apply_size<&Settings::cache_bytes>},
    {"MR_CACHE_COUNT", "Registrations that a domain keeps for later transfers", "a number", "1024",
     apply_size<&Settings::cache_count>},
    {"FAULTS", "Faults to inject, for testing programs",
     "a list such as loss=5%,dup=1%,reorder=5%,delay=200us,seed=7,status=3@10, with each % and unit", "none",
     apply_faults},
    {"STATS", "Write each endpoint's counters to standard error when it closes", yes_or_no, "0",
     apply_flag<&Settings::print_stats>},
};

}  // namespace

std::span<const SettingSpec> setting_specs() { return specs; }

void refuse_setting(std::string_view name, std::string_view value, std::string_view reason) {
    // MPI libraries call fi_getinfo many times over.
    static std::atomic<std::size_t> last_told;
    const std::string message = concat("FI_SRD_", name, "=\"", value, "\" is refused: ", reason);
    const std::size_t digest = std::hash<std::string>{}(message);
    if (last_told.exchange(digest) != digest) log::tell_user("srd: " + message);
    throw Error(FI_EINVAL, message);
}

Settings Settings::from_environment() {
    Settings settings;
    const std::optional<std::uint64_t> common_count = common_limit("FI_MR_CACHE_MAX_COUNT");
    assign(settings.cache_count, common_count);
    if (const auto size = common_limit("FI_MR_CACHE_MAX_SIZE"); size != 0U)
        assign(settings.cache_bytes, size);
    for (const SettingSpec& spec : specs) {
        const char* value = std::getenv((std::string("FI_SRD_") + spec.name).c_str());
        const std::string_view text = parse::unquote(value ? value : "");
        if (!text.empty() && !spec.apply(settings, text))
            refuse_setting(spec.name, value, concat("it accepts ", spec.accepts));
    }
    if (common_count == 0U || parse::lowercase(variable("FI_MR_CACHE_MONITOR")) == "disabled")
        settings.cache_count = 0;
    settings.peer_to_peer = !parse::boolean(variable("FI_HMEM_DISABLE_P2P")).value_or(false);
    return settings;
}

}  // namespace srd
