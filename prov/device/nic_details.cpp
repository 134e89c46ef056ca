#include "device/nic_details.hpp"

#include <fstream>

#include "base/cancellation.hpp"
#include "base/parse.hpp"

namespace srd {
namespace {

std::string first_line(const std::filesystem::path& file) {
    const Uncancellable uncancellable;
    std::string line;
    std::getline(std::ifstream(file), line);
    return line;
}

bool looks_like_pci_address(const std::string& name) {
    return name.size() == 12 && name[4] == ':' && name[7] == ':' && name[10] == '.';
}

}  // namespace

NicDetails NicDetails::read(const std::filesystem::path& folder) {
    std::error_code absent;
    NicDetails details{
        .name = folder.filename(),
        .driver = std::filesystem::read_symlink(folder / "device/driver", absent).filename(),
        .link_address = first_line(folder / "address"),
        .mtu = parse::integer(first_line(folder / "mtu")).value_or(0),
        .bits_per_second = parse::integer(first_line(folder / "speed")).value_or(0) * 1'000'000};
    // A virtio interface hangs one level below its PCI function.
    std::filesystem::path function = std::filesystem::canonical(folder / "device", absent);
    while (function.has_relative_path() && !looks_like_pci_address(function.filename()))
        function = function.parent_path();
    if (!function.has_relative_path()) return details;
    details.pci_address = function.filename();
    details.vendor_id = first_line(function / "vendor");
    details.device_id = first_line(function / "device");
    details.device_version = first_line(function / "revision");
    return details;
}

}  // namespace srd
