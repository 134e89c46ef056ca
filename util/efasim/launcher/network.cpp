#include "network.hpp"

#include <arpa/inet.h>
#include <sys/stat.h>

#include <random>

#include "device/selector.hpp"
#include "process.hpp"

namespace efasim {
namespace {

std::uint32_t address_of(const std::string& selector) {
    std::vector<srd::Interface> choices = srd::list_interfaces();
    std::erase_if(choices, [](const srd::Interface& it) {
        return !srd::is_ipv4(it.gid) || (it.kind == srd::InterfaceKind::loopback && !it.ready);
    });
    const srd::Selection selection = srd::select(selector, choices);
    if (selection.chosen.empty() || !selection.unmatched.empty())
        srd::refuse(ENODEV, "no interface that is up has an IPv4 address and matches '", selector,
                    "'; --iface can choose from: ",
                    choices.empty() ? "none (try: ip link set lo up)" : srd::to_string(choices));
    std::uint32_t address = 0;
    std::memcpy(&address, &choices[selection.chosen.front()].gid[12], sizeof address);
    return ntohl(address);
}

// From 127.2.0.0 to 127.254.255.255. The hosts' names have those just below.
std::uint32_t own_loopback_address() {
    struct stat network {};
    ::stat("/proc/self/ns/net", &network);
    std::seed_seq identity{boot_hash(), std::uint64_t{network.st_ino}, std::uint64_t{::geteuid()}};
    std::uint32_t drawn = 0;
    identity.generate(&drawn, &drawn + 1);
    return 0x7f02'0000 + drawn % 0xfd'0000;
}

}  // namespace

std::uint32_t wire_address(const std::optional<std::string>& interface) {
    const std::uint32_t address = address_of(interface.value_or("127.0.0.1"));
    return interface ? address : own_loopback_address();
}

}  // namespace efasim
