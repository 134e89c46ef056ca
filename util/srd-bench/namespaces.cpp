#include "namespaces.hpp"

#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cmath>
#include <cstdio>
#include <fstream>
#include <thread>

namespace bench {
namespace {

using namespace std::chrono_literals;

void write_file(const char* path, const std::string& text) {
    if (!(std::ofstream(path) << text << std::flush))
        throw ExitError(Exit::unavailable, std::string("cannot write ") + path);
}

// Root of a user namespace of our own may make networks, and the tools that we run inherit that.
void become_root() {
    const std::string user = std::to_string(geteuid()), group = std::to_string(getegid());
    or_fail(unshare(CLONE_NEWUSER), "make a user namespace", Exit::unavailable);
    write_file("/proc/self/setgroups", "deny");
    write_file("/proc/self/uid_map", "0 " + user + " 1");
    write_file("/proc/self/gid_map", "0 " + group + " 1");
}

srd::Descriptor make_namespace() {
    if (unshare(CLONE_NEWNET) != 0) {
        become_root();
        or_fail(unshare(CLONE_NEWNET), "make a network namespace", Exit::unavailable);
    }
    // Left open across exec, for `ip` to name.
    return srd::Descriptor(or_fail(::open("/proc/self/ns/net", O_RDONLY), "open a network namespace"));
}

// Commands are made of our own words and numbers, never of the user's text.
void run(const std::string& command) {
    FILE* pipe = popen(("PATH=$PATH:/usr/sbin:/sbin; " + command + " 2>&1").c_str(), "r");
    or_fail(pipe != nullptr ? 0 : -1, "start a shell");
    std::string output;
    for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) output += static_cast<char>(c);
    if (pclose(pipe) != 0)
        throw ExitError(Exit::unavailable, "cannot set up the namespaces with " +
                                               command.substr(0, command.find(' ')) + ": " +
                                               output.substr(0, output.find('\n')));
}

// With the offloads on, a dropped "packet" would be a whole burst of up to 64 KiB.
void lose_packets(const std::string& interface, double loss) {
    constexpr long scale = 1'000'000;
    run("ethtool -K " + interface + " tso off gso off gro off tx-udp-segmentation off");
    run("nft 'add table ip bench; add chain ip bench loss { type filter hook prerouting priority -500; }; "
        "add rule ip bench loss iifname " +
        interface + " numgen random mod " + std::to_string(scale) + " < " +
        std::to_string(std::lround(loss * scale)) + " drop'");
}

// The kernel reports a link as running a moment after it is set up, and providers skip it until then.
void await_carrier() {
    const srd::Descriptor any_socket(or_fail(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a socket"));
    ifreq request{};
    std::snprintf(request.ifr_name, sizeof request.ifr_name, "%s", Namespaces::interface);
    for (const auto deadline = Clock::now() + 5s; Clock::now() < deadline; std::this_thread::sleep_for(5ms)) {
        or_fail(ioctl(any_socket.get(), SIOCGIFFLAGS, &request), "query the veth pair");
        if ((request.ifr_flags & IFF_RUNNING) != 0) return;
    }
    throw ExitError(Exit::failed, "the veth pair did not come up");
}

}  // namespace

Namespaces::Namespaces(unsigned mtu, double loss) : leader_(make_namespace()), follower_(make_namespace()) {
    const std::string name = interface;
    run("ip link add " + name + " type veth peer name " + name + " netns /proc/self/fd/" +
        std::to_string(leader_.get()));
    for (const Side side : {Side::leader, Side::follower}) {
        enter(side);
        // With no link-local IPv6 address, every provider picks the same address family.
        std::ofstream("/proc/sys/net/ipv6/conf/" + name + "/disable_ipv6") << 1;
        if (loss > 0) lose_packets(name, loss);
        run(std::string("ip address add ") + address_of(side) + "/24 dev " + name);
        run("ip link set " + name + " mtu " + std::to_string(mtu) + " up");
        run("ip link set lo up");
    }
    for (const Side side : {Side::leader, Side::follower}) {
        enter(side);
        await_carrier();
    }
}

void enter_private_network() {
    make_namespace();
    run("ip link set lo up");
}

void Namespaces::enter(Side side) const {
    or_fail(setns((side == Side::leader ? leader_ : follower_).get(), CLONE_NEWNET),
            "enter a network namespace");
}

}  // namespace bench
