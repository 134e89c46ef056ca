// For a scope, this thread and a child are two hosts, with nothing but the wires between them.
#pragma once

#include <fcntl.h>

#include "faults.hpp"

inline void shell(const std::string& command) {
    if (system(("set -e; PATH=$PATH:/usr/sbin:/sbin; " + command).c_str()) != 0)
        fail("this failed: " + command);
}

inline std::string at_host_of(pid_t pid) { return "nsenter --net=/proc/" + std::to_string(pid) + "/ns/net "; }

// This thread is on a host that has no interface up.
class OwnNetwork {
public:
    static bool possible() {
        return allowed([] { OwnNetwork(); });
    }

    OwnNetwork() { require_system(unshare(CLONE_NEWNET), "unshare"); }
    OwnNetwork(const OwnNetwork&) = delete;
    ~OwnNetwork() {
        setns(original_, CLONE_NEWNET);
        close(original_);
    }

private:
    int original_ = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    Setting interface_{"FI_SRD_IFACE", "auto"};
};

#define SKIP_WITHOUT_NAMESPACES() \
    if (!OwnNetwork::possible()) SKIP_BECAUSE("only root can make network namespaces")

class TwoHosts {
    // Without segmentation offload, since veth would pass a whole batch as one packet.
    static void become_second_host(const std::string& layout) {
        require_system(unshare(CLONE_NEWNET), "unshare");
        const auto on_both = [](const std::string& script) {
            setenv("script", script.c_str(), 1);
            shell("n=1 " + at_host_of(getppid()) + R"(sh -ec "$script"; n=2 sh -ec "$script")");
        };
        shell("for wire in a b; do ip link add name $wire type veth peer name $wire netns " +
              std::to_string(getppid()) + "; done");
        on_both(
            "ip link set lo up; for wire in a b; do ethtool -K $wire tx-udp-segmentation off >/dev/null; "
            "ip link set dev $wire addrgenmode none; ip link set dev $wire up; done");
        on_both(layout);
        on_both("until [ $(ip link show type veth | grep -c ': [ab]@.*state UP') = 2 ]; do sleep 0.01; done");
    }

    OwnNetwork network_;

public:
    // The layout is a script for each host, in which $n is 1 for ours and 2 for the peer's. The wires are a
    // and b.
    explicit TwoHosts(const std::string& layout, const Options& options = {})
        : peer([&] { become_second_host(layout); }, options), node(options) {}

    void there(const std::string& command) const { shell(at_host_of(peer.pid()) + command); }

    Process peer;
    Node node;
};

// An nft command that adds the rule for what comes or goes.
inline std::string firewall(const std::string& hook, const std::string& rule) {
    return "nft 'add table inet wall; add chain inet wall it { type filter hook " + hook +
           " priority -500; }; add rule inet wall it " + rule + "'";
}
