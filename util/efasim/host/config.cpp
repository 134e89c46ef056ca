#include "config.hpp"

#include <endian.h>

#include <algorithm>

#include "device/socket_address.hpp"
#include "ledger.hpp"
#include "names.hpp"

namespace efasim {
namespace {

constexpr srd::Gid link_local{0xfe, 0x80};

}  // namespace

srd::Gid gid_of(DeviceId device) {
    srd::Gid gid = link_local;
    const std::uint64_t low_half = htobe64(static_cast<std::uint64_t>(device));
    std::memcpy(&gid[8], &low_half, sizeof low_half);
    return gid;
}

std::optional<DeviceId> device_of(const srd::Gid& gid) {
    std::uint64_t low_half = 0;
    std::memcpy(&low_half, &gid[8], sizeof low_half);
    const DeviceId device{be64toh(low_half)};
    const bool unicast = gid[12] != 0 && gid[12] < 224;
    return unicast && gid_of(device) == gid ? std::optional(device) : std::nullopt;
}

srd::Place place_of(DeviceId device, std::uint16_t qpn) {
    // The first few thousand of each device stay below the ports that the kernel hands out.
    constexpr std::uint64_t first_port = 10'000, starts = 18'000;
    const std::uint64_t hash = (static_cast<std::uint64_t>(device) >> 32) * 0x9e37'79b9'7f4a'7c15 >> 32;
    srd::Place place{srd::ipv4_any, static_cast<std::uint16_t>(first_port + hash % starts + qpn)};
    std::copy_n(gid_of(device).begin() + 12, 4, place.gid.begin() + 12);
    return place;
}

const Config& Config::current() {
    static const Config config = [] {
        Config own = Ledger::current() ? Ledger::current()->config() : Config{.devices = 0};
        own.host = number_in(host_variable) % own.hosts;
        return own;
    }();
    return config;
}

}  // namespace efasim
