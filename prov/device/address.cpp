#include "device/address.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <cstdio>
#include <ostream>
#include <string_view>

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

bool is_loopback(const Gid& gid) {
    return is_ipv4(gid) ? gid[12] == 127 : gid == Gid{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};
}

bool is_multicast(const Gid& gid) { return is_ipv4(gid) ? gid[12] >> 4 == 14 : gid[0] == 0xff; }

bool is_link_local(const Gid& gid) { return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80; }

bool share_prefix(const Gid& left, const Gid& right, std::size_t bits) {
    for (std::size_t bit = 0; bit < bits; ++bit) {
        if ((left[bit / 8] ^ right[bit / 8]) & 0x80 >> bit % 8) return false;
    }
    return true;
}

PlaceText text_of(const Gid& gid) {
    PlaceText text;
    const bool ipv4 = is_ipv4(gid);
    ::inet_ntop(ipv4 ? AF_INET : AF_INET6, &gid[ipv4 ? ipv4_prefix.size() : 0], text.data(), text.size());
    return text;
}

std::string to_string(const Gid& gid) { return text_of(gid).data(); }

PlaceText text_of(const Place& place) {
    PlaceText text;
    std::snprintf(text.data(), text.size(), is_ipv4(place.gid) ? "%.45s:%d" : "[%.45s]:%d",
                  text_of(place.gid).data(), place.qpn);
    return text;
}

std::string to_string(const Place& place) { return text_of(place).data(); }

std::ostream& operator<<(std::ostream& stream, const Place& place) { return stream << text_of(place).data(); }

}  // namespace srd
