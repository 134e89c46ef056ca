// Two hosts whose network is changed under them.
#include "two_hosts.hpp"

TEST_CASE("transfers between hosts follow the path's MTU, over IPv4 and IPv6", "[hardship][hosts]") {
    if (over_efa()) SKIP_BECAUSE("EFA does not use the host's interfaces");
    SKIP_WITHOUT_NAMESPACES();
    const bool ipv6 = GENERATE(false, true);
    CAPTURE(ipv6);
    TwoHosts hosts(std::string("ip link set dev a mtu 9000; ip address add dev a ") +
                   (ipv6 ? "fd00::$n/64 nodad" : "192.0.2.$n/24"));
    Node& node = hosts.node;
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
        check_across("ip link set dev a mtu 1280");
        check_across("ip link set dev a mtu 9000");
    }
    SECTION("it shrinks, and nothing says so") {
        check_across(firewall("prerouting", "meta length > 1400 drop"));
        CHECK(node.stat("udp_resends") > 0);
    }
}

TEST_CASE("transfers go on when either of two links fails, and use it again when it returns", "[networks]") {
    SKIP_WITHOUT_NAMESPACES();
    const auto [failure, repair] = GENERATE(table<std::string, std::string>({
        {"ip link set dev a down", "ip link set dev a up"},
        {"ip address flush dev a", "ip address add 192.0.2.2/24 dev a"},
        {firewall("input", "iifname b drop"), "nft flush ruleset"},
        {firewall("input", "iifname a reject"), "nft flush ruleset"},
    }));
    CAPTURE(failure);
    TwoHosts hosts("ip address add 192.0.2.$n/24 dev a; ip address add fd00::$n/64 dev b nodad");
    Node& node = hosts.node;
    const fi_addr_t address = hosts.peer.connect(node);
    const auto await_spreading = [&] {
        const uint64_t before = node.stat("udp_datagrams_spread");
        until([&] {
            return try_write(node, hosts.peer.memory(address), large).err ||
                   node.stat("udp_datagrams_spread") > before + 100;
        });
    };
    await_spreading();
    hosts.peer.stop();
    check_traffic(node, hosts.peer, address, [&, &failure = failure] {
        hosts.there(failure);
        hosts.peer.resume();
    });
    until([&] {
        return try_write(node, hosts.peer.memory(address), large).err || node.stat("udp_rail_failures") > 0;
    });
    hosts.there(repair);
    await_spreading();
    CHECK(node.stat("errors") == 0);
}
