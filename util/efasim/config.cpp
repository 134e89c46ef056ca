#include "config.hpp"

#include <endian.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "device/socket_address.hpp"

namespace efasim {
namespace {

constexpr srd::Gid link_local{0xfe, 0x80};

void for_each_field(auto& config, auto visit) {
    const auto each = [&](auto&... fields) { (visit(fields), ...); };
    each(config.launch, config.ipv4, config.generation, config.devices, config.reorder, config.loss,
         config.seed, config.forced_status, config.forced_request, config.force_rdma_only, config.timeout_ms,
         config.max_qp, config.max_ah, config.max_mr, config.max_locked, config.failing_request,
         config.missing_features, config.quirks, config.reuse_keys, config.verbose);
}

Config decode(const char* text) {
    Config config;
    std::istringstream input(text ? text : "");
    input.imbue(std::locale::classic());
    for_each_field(config, [&](auto& field) { input >> field; });
    return input && config.devices <= Config::max_devices ? config : Config{.devices = 0};
}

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
    srd::Place place{srd::ipv4_any, qpn};
    std::copy_n(gid_of(device).begin() + 12, 4, place.gid.begin() + 12);
    return place;
}

std::string Config::encode() const {
    std::ostringstream output;
    for_each_field(*this, [&](const auto& field) { output << field << ' '; });
    return output.str();
}

const Config& Config::current() {
    static const Config config = decode(std::getenv(variable));
    return config;
}

}  // namespace efasim
