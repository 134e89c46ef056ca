#include "profile.hpp"

#include "base/text.hpp"

namespace efasim {
namespace {

constexpr PortRate gbps_100{2, 32, "100 Gb/sec (4X EDR)"}, gbps_200{2, 64, "200 Gb/sec (4X HDR)"},
    gbps_400{4, 64, "400 Gb/sec (8X HDR)"};
constexpr const char *pcie_4 = "16.0 GT/s PCIe", *pcie_5 = "32.0 GT/s PCIe";

constexpr std::uint8_t c5n_roots[] = {0x00};
constexpr std::uint8_t p4d_roots[] = {0x10, 0x20, 0x90, 0xa0};
constexpr std::uint8_t p5_roots[] = {0x44, 0x55, 0x66, 0x77, 0x88, 0x99, 0xaa, 0xbb};
constexpr std::uint8_t p5en_roots[] = {0x44, 0x5d, 0x76, 0x8f};
constexpr std::uint8_t p6_roots[] = {0x44, 0x55, 0x66, 0x79};

// clang-format off
constexpr Profile all_profiles[] = {
    {"generic",          rdma_write, 0xefa2, 1,  0,                                  gbps_100, {{}, 6, 0, false, pcie_4, 16}},
    {"c5n.18xlarge",     no_rdma,    0xefa0, 1,  0,                                  gbps_100, {c5n_roots, 0x1f}},
    {"p4d.24xlarge",     rdma_read,  0xefa0, 4,  0,                                  gbps_100, {p4d_roots, 0x1b}},
    {"p5.48xlarge",      rdma_write, 0xefa1, 32, bits_of({Feature::counters}),       gbps_100, {p5_roots, 1, 0, true, pcie_4, 8}},
    {"p5en.48xlarge",    rdma_write, 0xefa2, 16, bits_of({Feature::ordered_blocks}), gbps_200, {p5en_roots, 1, 6, true, pcie_5, 8}},
    {"p6-b200.48xlarge", rdma_write, 0xefa3, 8,  0,                                  gbps_400, {p6_roots, 1, 0, true, pcie_5, 16}},
};
// clang-format on

}  // namespace

std::span<const Profile> profiles() { return all_profiles; }

std::vector<PciAddress> Profile::path_to(unsigned device) const {
    if (is_generic()) return {{device, pci.slot}};
    const auto per_root = static_cast<unsigned>(devices / pci.root_buses.size());
    const unsigned root = pci.root_buses[device / per_root];
    if (!pci.switched) return {{root, pci.slot}};
    // A root port, then the switch's two sides. Each of its ports, from 00.0 on, has the next bus.
    const unsigned port = pci.slot * 8 + pci.function + device % per_root;
    return {{root}, {root + 1}, {root + 2, port / 8, port % 8}, {root + 3 + port}};
}

// An instance's are named by udev.
std::string Profile::name_of(unsigned device) const {
    if (is_generic()) return srd::concat("efa_", device);
    const PciAddress address = path_to(device).back();
    return srd::concat("rdmap", address.bus, 's', address.slot);
}

}  // namespace efasim
