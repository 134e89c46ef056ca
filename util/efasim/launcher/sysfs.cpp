#include "sysfs.hpp"

#include <linux/pci_regs.h>
#include <sys/stat.h>

#include <fstream>
#include <iomanip>

#include "base/error.hpp"
#include "host/attributes.hpp"

namespace efasim {
namespace {

namespace fs = std::filesystem;
using srd::concat;

std::string hex(unsigned value, int digits) {
    return concat(std::hex, std::setfill('0'), std::setw(digits), value);
}

std::string bus_name(unsigned bus) { return "0000:" + hex(bus, 2); }
std::string function_name(const PciAddress& at) {
    return concat(bus_name(at.bus), ':', hex(at.slot, 2), '.', at.function);
}

std::string first_line_of(const fs::path& file) {
    std::string line;
    std::getline(std::ifstream(file), line);
    return line;
}

// A bridge or a device.
struct PciFunction {
    PciAddress address;
    unsigned part_id, class_code;
    unsigned secondary_bus = 0, subordinate_bus = 0;

    // As hwloc and lspci read it.
    std::string configuration_space() const {
        std::string bytes(256, '\0');
        const auto put = [&](std::size_t offset, unsigned value, int size) {
            for (int index = 0; index < size; ++index)
                bytes[offset + index] = static_cast<char>(value >> 8 * index);
        };
        put(PCI_VENDOR_ID, part_id << 16 | amazon_vendor_id, 4);
        put(PCI_CLASS_PROG, class_code, 3);
        if (secondary_bus == 0) {
            put(PCI_SUBSYSTEM_VENDOR_ID, part_id << 16 | amazon_vendor_id, 4);
        } else {
            put(PCI_HEADER_TYPE, PCI_HEADER_TYPE_BRIDGE, 1);
            put(PCI_PRIMARY_BUS, subordinate_bus << 16 | secondary_bus << 8 | address.bus, 3);
        }
        return bytes;
    }
};

// Its paths are relative to the root.
class DeviceTree {
public:
    DeviceTree(fs::path root, const Config& config) : root_(std::move(root)), config_(config) {}

    void write() {
        for (const char* folder : {"sys/class/infiniband", "sys/class/infiniband_verbs", "dev/infiniband"})
            add_hiding_folder(folder);
        add_lines("sys/class/infiniband_verbs", {{"abi_version", "6"}});
        for (const char* module : {"ib_core", "ib_uverbs", "efa"})
            add_lines(fs::path("sys/module") / module, {{"initstate", "live"}});
        add_hiding_folder(driver_folder);
        if (!profile_.is_generic()) {
            add_lines("sys/devices/virtual/dmi/id", {{"product_name", std::string(profile_.name)}});
            add_link("sys/class/dmi/id", "sys/devices/virtual/dmi/id");
        }
        for (unsigned device = 0; device < config_.devices; ++device)
            add_verbs_device(add_pci_path(device), device);
    }

private:
    static constexpr const char* driver_folder = "sys/bus/pci/drivers/efa";
    static constexpr unsigned bridge_class = 0x060400, network_class = 0x020000, bridge_part_id = 0x0200;

    void add_hiding_folder(const fs::path& folder) {
        fs::create_directories(root_ / folder);
        fs::permissions(root_ / folder, fs::perms::sticky_bit, fs::perm_options::add);
    }

    void add_file(const fs::path& file, const std::string& contents) {
        fs::create_directories(root_ / file.parent_path());
        if (!(std::ofstream(root_ / file) << contents << std::flush))
            srd::refuse(EIO, "cannot write ", root_ / file, ": ", std::strerror(errno));
        ::chmod((root_ / file).c_str(), 0444);
    }

    void add_lines(const fs::path& folder, std::initializer_list<std::pair<const char*, std::string>> files) {
        for (const auto& [name, line] : files) add_file(folder / name, line + '\n');
    }

    void add_link(const fs::path& link, const fs::path& target) {
        fs::create_directories(root_ / link.parent_path());
        fs::create_symlink(target.lexically_relative(link.parent_path()), root_ / link);
    }

    // The instance's node if this machine has it too, or else none.
    int numa_node_of(unsigned device) const {
        const int node = device < (profile_.devices + 1) / 2 ? 0 : 1;
        return profile_.devices > 1 && fs::exists("/sys/devices/system/node/node1") ? node : -1;
    }

    unsigned last_bus_beneath(unsigned root_bus) const {
        unsigned last = 0;
        for (unsigned device = 0; device < profile_.devices; ++device) {
            const std::vector<PciAddress> path = profile_.path_to(device);
            if (path.front().bus == root_bus) last = path.back().bus;
        }
        return last;
    }

    // Gives the device's own folder.
    fs::path add_pci_path(unsigned device) {
        const std::vector<PciAddress> path = profile_.path_to(device);
        fs::path folder = "sys/devices/pci" + bus_name(path.front().bus);
        for (std::size_t depth = 0; depth < path.size(); ++depth) {
            add_bus(folder, path[depth].bus);
            folder /= function_name(path[depth]);
            PciFunction function{path[depth], config_.part_id(), network_class};
            if (depth + 1 < path.size()) {
                const unsigned last =
                    depth + 2 == path.size() ? path.back().bus : last_bus_beneath(path.front().bus);
                function = {path[depth], bridge_part_id, bridge_class, path[depth + 1].bus, last};
            }
            if (!fs::exists(root_ / folder)) add_function(folder, function, numa_node_of(device));
        }
        add_link(folder / "driver", driver_folder);
        add_link(driver_folder / folder.filename(), folder);
        return folder;
    }

    void add_bus(const fs::path& parent, unsigned bus) {
        const fs::path folder = parent / "pci_bus" / bus_name(bus);
        if (fs::create_directories(root_ / folder)) add_link("sys/class/pci_bus" / folder.filename(), folder);
    }

    void add_function(const fs::path& folder, const PciFunction& function, int numa_node) {
        const std::string vendor = "0x" + hex(amazon_vendor_id, 4), part = "0x" + hex(function.part_id, 4);
        const std::string modalias =
            concat(std::uppercase, std::hex, std::setfill('0'), "pci:v00001D0Fd", std::setw(8),
                   function.part_id, "sv00001D0Fsd", std::setw(8), function.part_id, "bc",
                   hex(function.class_code >> 16, 2), "sc", hex(function.class_code >> 8 & 0xff, 2), "i00");
        const fs::path node = concat("/sys/devices/system/node/node", std::max(numa_node, 0));
        const std::string width = concat(profile_.pci.link_width);
        add_hiding_folder(folder);
        add_lines(folder,
                  {{"vendor", vendor},
                   {"device", part},
                   {"subsystem_vendor", vendor},
                   {"subsystem_device", part},
                   {"class", "0x" + hex(function.class_code, 6)},
                   {"revision", "0x00"},
                   {"modalias", modalias},
                   {"uevent", "PCI_SLOT_NAME=" + function_name(function.address) + "\nMODALIAS=" + modalias},
                   {"irq", "0"},
                   {"resource", "0x0000000000000000 0x0000000000000000 0x0000000000000000"},
                   {"numa_node", concat(numa_node)},
                   {"local_cpus", first_line_of(node / "cpumap")},
                   {"local_cpulist", first_line_of(node / "cpulist")},
                   {"current_link_speed", profile_.pci.link_speed},
                   {"max_link_speed", profile_.pci.link_speed},
                   {"current_link_width", width},
                   {"max_link_width", width}});
        add_file(folder / "config", function.configuration_space());
        add_link(folder / "subsystem", "sys/bus/pci");
        add_link("sys/bus/pci/devices" / folder.filename(), folder);
    }

    // Gives its folder, which is beneath the PCI device's.
    fs::path add_to_class(const fs::path& pci, const fs::path& kind, const std::string& name) {
        fs::path folder = pci / kind / name;
        add_link(folder / "subsystem", "sys/class" / kind);
        add_link("sys/class" / kind / name, folder);
        fs::create_symlink("../../.." / pci.filename(), root_ / folder / "device");
        return folder;
    }

    void add_verbs_device(const fs::path& pci, unsigned device) {
        const std::string name = profile_.name_of(device), file = concat("uverbs", device);
        const fs::path folder = add_to_class(pci, "infiniband", name);
        add_lines(folder, {{"node_type", "7: unspecified"},
                           {"node_desc", ""},
                           {"fw_ver", "0.0.0.0"},
                           {"sys_image_guid", "0000:0000:0000:0000"},
                           {"uevent", "NAME=" + name}});
        add_lines(folder / "ports/1", {{"rate", profile_.rate.text},
                                       {"link_layer", "Unknown"},
                                       {"lid", "0x0"},
                                       {"lid_mask_count", "1"},
                                       {"sm_lid", "0x0"},
                                       {"sm_sl", "0"},
                                       {"cap_mask", "0x00000000"},
                                       {"pkeys/0", "0xffff"}});
        for (const std::string& attribute : live_attributes()) add_file(folder / attribute, "");

        const std::string number = concat(uverbs_major, ':', first_uverbs_minor + device);
        const fs::path verbs = add_to_class(pci, "infiniband_verbs", file);
        add_lines(verbs, {{"ibdev", name},
                          {"dev", number},
                          {"abi_version", "1"},
                          {"uevent", "DEVNAME=infiniband/" + file}});
        add_link("sys/dev/char/" + number, verbs);

        // Anyone may make a socket's node, which the hooks show as a device's.
        const fs::path node = root_ / "dev/infiniband" / file;
        srd::checked(::mknod(node.c_str(), S_IFSOCK, 0), node.c_str());
        ::chmod(node.c_str(), 0666);
    }

    fs::path root_;
    const Config& config_;
    const Profile& profile_ = config_.profile();
};

}  // namespace

void write_device_tree(const fs::path& root, const Config& config) {
    const mode_t mask = ::umask(022);
    DeviceTree(root, config).write();
    ::umask(mask);
}

}  // namespace efasim
