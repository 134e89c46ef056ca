#pragma once

#include <filesystem>
#include <string>

namespace srd {

// What programs read to place their traffic. Whatever is not known is empty or 0.
struct NicDetails {
    std::string name;
    std::string pci_address;  // such as 0000:00:06.0
    std::string vendor_id;
    std::string device_id;
    std::string device_version;
    std::string driver;
    std::string firmware;
    std::string link_address;
    std::size_t mtu = 0;
    std::size_t bits_per_second = 0;

    // From a network interface's or an RDMA device's folder in sysfs.
    static NicDetails read(const std::filesystem::path& folder);
};

}  // namespace srd
