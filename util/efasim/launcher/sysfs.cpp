#include "sysfs.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <fstream>
#include <iomanip>

namespace efasim {
namespace {

namespace fs = std::filesystem;
using srd::concat;

void write_file(const fs::path& path, const std::string& line) {
    fs::create_directories(path.parent_path());
    if (!(std::ofstream(path) << line << std::endl)) srd::refuse(EIO, "cannot write ", path);
}

std::string hex(unsigned value, int digits) {
    return concat(std::hex, std::setfill('0'), std::setw(digits), value);
}

// "fe80:0000:..."
std::string in_groups(std::span<const std::uint8_t> bytes) {
    std::string text;
    for (std::size_t index = 0; index < bytes.size(); ++index)
        text += (index > 0 && index % 2 == 0 ? ":" : "") + hex(bytes[index], 2);
    return text;
}

}  // namespace

Sysfs::Directory::Directory() {
    int ends[2];
    srd::checked(::pipe2(ends, O_CLOEXEC), "pipe");
    const srd::Descriptor watched(ends[0]);
    lifeline = srd::Descriptor(ends[1]);

    const char* const parent = std::getenv("TMPDIR");
    std::string name = fs::absolute(parent && *parent ? parent : "/tmp") / "efasim-XXXXXX";
    srd::checked(::mkdtemp(name.data()) ? 0 : -1, concat("making ", name, " (TMPDIR says where)").c_str());
    path = name;
    // The command may change user.
    ::chmod(path.c_str(), 0755);

    janitor = ::fork();
    if (janitor != 0) return;
    ::setsid();  // out of reach of a signal to the whole group
    lifeline = {};
    srd::wait_readable(watched.get(), srd::never);
    std::error_code ignored;
    fs::remove_all(path, ignored);
    ::_exit(0);
}

Sysfs::Directory::~Directory() {
    lifeline = {};
    if (janitor > 0) ::waitpid(janitor, nullptr, 0);
    // In case there was no janitor, or somebody killed it.
    std::error_code ignored;
    fs::remove_all(path, ignored);
}

Sysfs::Sysfs(const Config& config) {
    const mode_t mask = ::umask(022);
    write_file(root() / "class/infiniband_verbs/abi_version", "6");
    fs::create_directories(root() / "bus/pci/drivers/efa");
    for (unsigned device = 0; device < config.devices; ++device) add_device(config, device);
    ::umask(mask);
}

void Sysfs::add_device(const Config& config, unsigned device) const {
    const fs::path pci = root() / "devices/pci0000:00" / concat("0000:", hex(device, 2), ":06.0");
    write_file(pci / "vendor", "0x" + hex(amazon_vendor_id, 4));
    write_file(pci / "device", "0x" + hex(config.part_id(), 4));
    write_file(pci / "modalias",
               concat("pci:v00001D0Fd0000EFA", config.generation, "sv00001D0Fsd00000000bc02sc00i00"));
    write_file(pci / "numa_node", "-1");
    fs::create_directory_symlink(root() / "bus/pci/drivers/efa", pci / "driver");

    const std::string name = concat("efa_", device);
    const srd::Gid gid = gid_of(config.device_id(device));
    const fs::path infiniband = root() / "class/infiniband" / name;
    write_file(infiniband / "node_type", "7: unspecified");
    write_file(infiniband / "node_guid", in_groups(std::span(gid).last(8)));
    write_file(infiniband / "ports/1/gids/0", in_groups(gid));
    write_file(infiniband / "ports/1/pkeys/0", "0xffff");
    fs::create_directory_symlink(pci, infiniband / "device");

    const fs::path verbs = root() / "class/infiniband_verbs" / concat("uverbs", device);
    write_file(verbs / "ibdev", name);
    write_file(verbs / "dev", concat(uverbs_major, ':', first_uverbs_minor + device));
    write_file(verbs / "abi_version", "1");
    fs::create_directory_symlink(pci, verbs / "device");
}

}  // namespace efasim
