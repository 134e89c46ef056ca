// Two hosts whose network is changed under them.
#include <fcntl.h>

#include "faults.hpp"

namespace {

void shell(const std::string& command) {
    if (system(("PATH=$PATH:/usr/sbin:/sbin; " + command).c_str()) != 0) fail("this failed: " + command);
}

std::string at_host_of(pid_t pid) { return "nsenter --net=/proc/" + std::to_string(pid) + "/ns/net "; }

// For a scope, this thread and a child are two hosts with a veth pair between them and nothing else.
class TwoHosts {
    struct Namespace {
        Namespace() { require_system(unshare(CLONE_NEWNET), "unshare"); }
        Namespace(const Namespace&) = delete;
        ~Namespace() {
            setns(original, CLONE_NEWNET);
            close(original);
        }
        int original = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    };

    // Without segmentation offload, since veth would pass a whole batch as one packet.
    void configure(int host) const {
        const std::string number = std::to_string(host);
        shell("ip address add " + (ipv6_ ? "fd00::" + number + "/64 nodad" : "192.0.2." + number + "/24") +
              " dev wire && ethtool -K wire tx-udp-segmentation off >/dev/null && ip link set wire mtu 9000 "
              "up");
    }

    void become_second_host() const {
        require_system(unshare(CLONE_NEWNET), "unshare");
        shell("ip link add wire type veth peer name wire netns " + std::to_string(getppid()));
        shell(at_host_of(getppid()) + "ip link set wire up");
        configure(2);
        await_carrier();
    }

    static void await_carrier() {
        until(
            [] { return system("PATH=$PATH:/usr/sbin:/sbin; ip link show wire | grep -q 'state UP'") == 0; });
    }

    bool ipv6_;
    Namespace namespace_;
    Setting interface_{"FI_SRD_IFACE", ipv6_ ? "fd00::/64" : "192.0.2.0/24"};

public:
    static bool possible() {
        return allowed([] { Namespace(); });
    }

    explicit TwoHosts(bool ipv6) : ipv6_(ipv6) {
        configure(1);
        await_carrier();
        node.emplace();
    }

    Process peer{[this] { become_second_host(); }, {}};
    std::optional<Node> node;
};

}  // namespace

TEST_CASE("transfers between hosts follow the path's MTU, over IPv4 and IPv6", "[hardship][hosts]") {
    if (!TwoHosts::possible()) SKIP_BECAUSE("only root can make network namespaces");
    const bool ipv6 = GENERATE(false, true);
    CAPTURE(ipv6);
    TwoHosts hosts(ipv6);
    Node& node = *hosts.node;
    const fi_addr_t address = hosts.peer.connect(node);
    check_traffic(node, hosts.peer, address);
    check_device(node, false);

    // The peer is stopped meanwhile, so the change falls between a large message's announcement and its
    // bytes.
    const auto check_across = [&](const std::string& change) {
        hosts.peer.stop();
        check_traffic(node, hosts.peer, address, [&] {
            shell(change);
            shell(at_host_of(hosts.peer.pid()) + change);
            hosts.peer.resume();
        });
    };
    SECTION("it shrinks and grows again") {
        check_across("ip link set wire mtu 1280");
        check_across("ip link set wire mtu 9000");
    }
    SECTION("it shrinks, and nothing says so") {
        check_across(
            "nft 'add table inet hole; add chain inet hole in { type filter hook prerouting "
            "priority -500; }; add rule inet hole in meta length > 1400 drop'");
        CHECK(node.stat("udp_resends") > 0);
    }
}
