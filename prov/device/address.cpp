#include "device/address.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <string_view>

#include "base/text.hpp"

namespace srd {
namespace {

constexpr std::array<std::uint8_t, 12> ipv4_prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

}  // namespace

std::size_t Place::Hash::operator()(const Place& place) const {
    const std::string_view gid(reinterpret_cast<const char*>(place.gid.data()), place.gid.size());
    return std::hash<std::string_view>{}(gid) + place.qpn;
}

bool Address::complete() const {
    return well_formed() && !is_unspecified(gid) && (qpn != 0 || transport == Transport::efa);
}

bool is_ipv4(const Gid& gid) { return std::equal(ipv4_prefix.begin(), ipv4_prefix.end(), gid.begin()); }

bool is_unspecified(const Gid& gid) {
    const auto* first = gid.begin() + (is_ipv4(gid) ? ipv4_prefix.size() : 0);
    return std::all_of(first, gid.end(), [](std::uint8_t byte) { return byte == 0; });
}

std::string to_string(const Gid& gid) {
    char text[INET6_ADDRSTRLEN];
    if (is_ipv4(gid)) return ::inet_ntop(AF_INET, &gid[ipv4_prefix.size()], text, sizeof text);
    return ::inet_ntop(AF_INET6, gid.data(), text, sizeof text);
}

std::string to_string(const Place& place) {
    if (is_ipv4(place.gid)) return concat(to_string(place.gid), ':', place.qpn);
    return concat('[', to_string(place.gid), "]:", place.qpn);
}

}  // namespace srd
