// What users type, and the addresses that programs pass around.
#include <rdma/fabric.h>

#include "api/address_format.hpp"
#include "base/error.hpp"
#include "base/parse.hpp"
#include "base/settings.hpp"
#include "device/selector.hpp"
#include "device/socket_address.hpp"
#include "fuzz/input.hpp"

namespace srd::fuzz {
namespace {

bool selects(const std::string& selector, const Interface& interface) {
    return !select(selector, {&interface, 1}).chosen.empty();
}

void decode_address(Input& input) {
    const api::AddressFormat format(
        input.one_of<std::uint32_t>({FI_FORMAT_UNSPEC, FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6}));
    Packet room(input.below(72));
    const Packet bytes = input.packet(72);
    const std::optional<Name> name = format.decode(bytes.data(), bytes.size());
    if (!name) return;
    const Address& address = name->first;
    check(address.well_formed(), "a decoded address is well formed");
    const api::AddressFormat::Encoded encoded = format.encode(*name);
    const std::optional<Name> again = format.decode(encoded.storage.data(), encoded.size);
    check(again && again->first == address, "an address survives a round trip");
    check(format.encode(*again).storage == encoded.storage,
          "a name's addresses and contexts survive a round trip");
    std::size_t size = room.size();
    check(format.copy_out(*name, room.data(), size) == (room.size() >= encoded.size) && size == encoded.size,
          "copying an address out says whether it fitted");
    check(selects(to_string(address.gid), {.gid = address.gid}), "an address's text names that address");
}

void select_interface(Input& input) {
    const Gid gid = input.flag() ? ipv4_loopback : input.any<Gid>();
    const std::string selector = input.text(64);
    if (selects(selector, {"eth0", gid}) && !parse::list(selector).empty())
        check(selector.find_first_of("eE.:*^") != std::string::npos,
              "only its name, its address or the exclusion of others selects an interface");
    if (const auto place = parse::host_and_port(selector))
        check(!place->host.empty() && selector.find(place->host) != std::string::npos,
              "a host is taken as it was written");
}

// Hosts are numeric, so that no name server is asked.
void resolve_place(Input& input) try {
    const auto family = input.one_of({Family::any, Family::ipv4, Family::ipv6});
    const std::string node = input.flag() ? "127.0.0.1" : input.text(input.below(48)),
                      service = input.text(32);
    const Place place = resolve_host(node.c_str(), service.c_str(), family, true);
    char* end = nullptr;
    const long long port = std::strtoll(service.c_str(), &end, 10);
    check(*end != '\0' || place.qpn == port, "a port is taken as it was written");
} catch (const Error& error) {
    check(error.code() == FI_EINVAL, "a bad host or port is refused as invalid");
}

bool is_probability(double value) { return value >= 0 && value <= 1; }
bool is_within_a_day(Duration value) { return value >= 0s && value <= 24h; }

}  // namespace

void addresses(Input& input) { input.one_of({decode_address, select_interface, resolve_place})(input); }

void settings(Input& input) {
    const SettingSpec& spec = setting_specs()[input.below(setting_specs().size())];
    const std::string text(parse::trim(input.text(200)));
    if (text.empty()) return;

    Settings settings, in_lower_case;
    const bool accepted = spec.apply(settings, text);
    check(accepted == spec.apply(in_lower_case, parse::lowercase(text)), "letter case does not matter");
    if (!accepted) return;
    const Faults& faults = settings.faults;
    check(is_probability(faults.loss) && is_probability(faults.duplication) &&
              is_probability(faults.reordering) && is_within_a_day(faults.delay) &&
              is_within_a_day(settings.timeout) && settings.ports.first <= settings.ports.last,
          "an accepted value is within its range");
    if (const std::optional<std::uint64_t> size = parse::size(text))
        check(static_cast<long double>(*size) + 1 >= 0.999L * std::strtold(text.c_str(), nullptr),
              "a size does not wrap");
}

}  // namespace srd::fuzz
