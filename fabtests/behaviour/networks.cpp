// Hosts as people have them, with no setting: how they find each other, and what they say when they cannot.
#include "two_hosts.hpp"

namespace {

const std::string lan = "ip address add 192.0.2.$n/24 dev b; ";
const std::string ipv6_lan = "ip address add fd00::$n/64 dev b nodad; ";
// With a container, and one address on every host.
const std::string docker =
    "ip link add docker0 type bridge; ip link add guest master docker0 type veth peer name inside; "
    "ip address add 172.17.0.1/16 dev docker0; for it in docker0 guest inside; do ip link set $it up; done; ";
const std::string vpn =
    "ip tuntap add tun0 mode tun; ip address add 10.8.$n.6 peer 10.8.$n.5 dev tun0; ip link set tun0 up; "
    "ip route add default dev tun0; ";
// Each host is alone on this one.
const std::string uplink = "ip address add 10.$n.0.2/24 dev a; ip route add default via 10.$n.0.1 metric 9; ";

std::vector<std::string> domains_for(const Info& hints) {
    std::vector<std::string> names;
    const Info list = query(hints);
    for (const fi_info* entry = list.get(); entry; entry = entry->next)
        names.emplace_back(entry->domain_attr->name);
    return names;
}

}  // namespace

TEST_CASE("a job works with no setting wherever a path exists", "[networks]") {
    SKIP_WITHOUT_NAMESPACES();
    const auto [name, layout] = GENERATE(table<const char*, std::string>({
        {"a bridge with one address everywhere", docker + lan},
        {"a VPN has the default route", vpn + lan},
        {"the default route leads elsewhere", uplink + lan},
        {"IPv6 alone, beside a bridge", docker + ipv6_lan},
        {"only one host has IPv4", ipv6_lan + "[ $n = 2 ] || { " + lan + "}"},
        {"link-local addresses alone", docker + "ip address add fe80::$n/64 dev b nodad"},
        {"machines behind NAT with one address",
         "ip address add 10.0.2.15/24 dev a; ip route add default via 10.0.2.2; " + lan},
        {"the shared network is an interface's second", "ip address add 10.$n.0.2/24 dev b; " + lan},
        {"an address is a duplicate", "ip address add fd00:1::1/64 dev b; " + ipv6_lan},
        {"the path is through a router",
         "ip address add 10.$n.0.2/32 dev b; ip route add 10.$((3 - n)).0.0/24 dev b; " + docker},
        {"the host routes its own address",
         "ip address add 10.0.0.$n/32 dev lo; ip route add 10.0.0.$((3 - n)) dev b src 10.0.0.$n; " + docker},
        {"a bridge has the address, and its ports link-local ones",
         "ip link add br0 up type bridge; ip link set dev b master br0; ip address add fd00::$n/64 dev br0 "
         "nodad; "
         "for it in 1 2 3; do ip link add guest$it up master br0 type veth peer name inside$it; ip link set "
         "inside$it up; ip address add fe80::$n:$it/64 dev guest$it nodad; done"},
        {"a firewall rejects the best network",
         "ip address add 10.9.0.$n/24 dev a; " + lan + firewall("input", "iifname a reject")},
        {"all of it at once", docker + vpn + uplink + ipv6_lan},
    }));
    CAPTURE(name);
    const Setting one_port("FI_SRD_PORTS", "9000");
    TwoHosts hosts(layout);
    check_traffic(hosts.node, hosts.peer, hosts.peer.connect(hosts.node));
    check_device(hosts.node, false);
}

TEST_CASE("a name keeps its addresses through an address vector, and when its sender is unknown",
          "[networks]") {
    SKIP_WITHOUT_NAMESPACES();
    TwoHosts hosts(uplink + ipv6_lan, {.caps = usual_caps | FI_SOURCE_ERR});
    Node neighbour(hosts.node.options);
    hosts.peer.run([name = hosts.node.name()](Child& child) {
        child.node.send(child.message = pattern(small), child.node.insert(name));
    });
    Buffer in(small), out(small);
    const auto check_sender = [&](const Name& name) {
        hosts.node.receive(in);
        CHECK(hosts.node.result(&in).details == Buffer(name.bytes.data(), name.size));
        Name found;
        OK(fi_av_lookup(hosts.node.av, hosts.node.insert(name), found.bytes.data(), &found.size));
        CHECK(found == name);
    };
    check_sender(hosts.peer.name());
    neighbour.send(out, neighbour.insert(hosts.node));
    check_sender(neighbour.name());
}

TEST_CASE("a connection finds its path too", "[networks]") {
    SKIP_WITHOUT_NAMESPACES();
    TwoHosts hosts(uplink + lan, {.caps = FI_MSG, .type = FI_EP_MSG});
    Node& server = hosts.node;
    const auto next_event = [](Node& node, fi_info** request = nullptr) {
        uint32_t kind = 0;
        alignas(fi_eq_cm_entry) char entry[sizeof(fi_eq_cm_entry)]{};
        OK(fi_eq_sread(node.eq, &kind, entry, sizeof entry, patience_ms, 0));
        if (request) *request = reinterpret_cast<fi_eq_cm_entry*>(entry)->info;
        return kind;
    };
    Handle<fid_pep> listener;
    OK(fi_passive_ep(server.fabric, server.info.get(), listener.out(), nullptr));
    OK(fi_pep_bind(listener, server.eq.id(), 0));
    OK(fi_listen(listener));
    Name name;
    OK(fi_getname(listener.id(), name.bytes.data(), &name.size));
    hosts.peer.start([=](Child& child) {
        OK(fi_connect(child.node.ep, name.bytes.data(), nullptr, 0));
        return next_event(child.node);
    });
    fi_info* request = nullptr;
    REQUIRE(next_event(server, &request) == FI_CONNREQ);
    const Handle<fid_ep> accepted = server.open_endpoint(Info(request).get());
    OK(fi_accept(accepted, nullptr, 0));
    CHECK(next_event(server) == FI_CONNECTED);
    CHECK(hosts.peer.finish() == FI_CONNECTED);
}

TEST_CASE("processes of one host need no interface", "[networks]") {
    SKIP_WITHOUT_NAMESPACES();
    const OwnNetwork nothing_up;
    Process peer;
    Node node;
    check_traffic(node, peer, peer.connect(node));
    check_device(node, true);
}

TEST_CASE("a service on every interface is the peer that was inserted under any of its addresses",
          "[networks]") {
    SKIP_WITHOUT_NAMESPACES();
    const bool inserted_first = GENERATE(false, true), on_one_host = GENERATE(false, true);
    const uint32_t format = GENERATE(as<uint32_t>(), FI_FORMAT_UNSPEC, FI_SOCKADDR_IN);
    CAPTURE(inserted_first, on_one_host, format);
    TwoHosts hosts(uplink + lan);
    const auto speak = [=](Child& child) {
        const Info info = query(hints_for({.addr_format = format}), nullptr, "7400", FI_SOURCE);
        static Node service({.addr_format = format});
        service.replace_endpoint(service.open_endpoint(info.get()));
        fi_addr_t client = FI_ADDR_NOTAVAIL;
        OK(fi_av_insertsvc(service.av, "192.0.2.1", "7401", &client, 0, nullptr));
        service.send(child.message = pattern(small), client);
        service.done(&child.message);
    };
    Process neighbour;
    Node client({.host = "192.0.2.1", .service = "7401"});
    fi_addr_t service = FI_ADDR_NOTAVAIL;
    const auto insert = [&] {
        REQUIRE(fi_av_insertsvc(client.av, on_one_host ? "127.0.0.1" : "192.0.2.2", "7400", &service, 0,
                                nullptr) == 1);
    };
    if (inserted_first) insert();
    (on_one_host ? neighbour : hosts.peer).run(speak);
    until([&] { return client.stat("unexpected_messages") > 0; });
    if (!inserted_first) insert();
    Buffer in(small);
    client.receive(in, 0, service);
    CHECK(client.done(&in).source == service);
}

TEST_CASE("where no path exists, the error says what came of each address", "[networks][bad input]") {
    SKIP_WITHOUT_NAMESPACES();
    const std::string two = "ip address add 10.9.0.$n/24 dev a; " + lan;
    const auto [layout, status, first,
                second] = GENERATE_COPY(table<std::string, int, const char*, const char*>({
        {two + firewall("input", "meta l4proto udp drop"), 15, "10.9.0.2: no answer", "192.0.2.2: no answer"},
        {two + firewall("output", "meta l4proto udp drop"), 15, "10.9.0.2: this host's firewall",
         "192.0.2.2: this host's firewall"},
        {lan + firewall("input", "meta l4proto udp reject with icmpx type admin-prohibited"), 15,
         "192.0.2.2: a firewall on the way", ""},
        {ipv6_lan + firewall("input", "meta l4proto udp reject with icmpx type admin-prohibited"), 15,
         "fd00::2: a firewall on the way", ""},
        {two + firewall("input", "meta l4proto udp reject"), 9, "10.9.0.2: a firewall or a closed port",
         "192.0.2.2: a firewall"},
        {docker + "ip address add 10.$n.0.2/24 dev a", 15, "10.2.0.2: no route",
         "172.17.0.1: this host has that address too"},
        {"if [ $n = 1 ]; then " + lan + "else " + ipv6_lan + "fi", 15, "fd00::2: we use no such IPv6 address",
         ""},
    }));
    CAPTURE(layout);
    const Setting timeout("FI_SRD_TIMEOUT_MS", "500");
    TwoHosts hosts(layout);
    const CapturedStderr told;
    const Completion entry =
        try_write(hosts.node, hosts.peer.memory(hosts.node.insert(hosts.peer.name())), small);
    CAPTURE(entry, told.text());
    CHECK(entry.prov_errno == status);
    CHECK((contains(entry.text, first) && contains(entry.text, second)));
    CHECK(contains(told.text(), first));
}

TEST_CASE("a firewall that goes up in mid-job is named", "[networks][bad input]") {
    SKIP_WITHOUT_NAMESPACES();
    const Setting timeout("FI_SRD_TIMEOUT_MS", "500");
    const bool ours = GENERATE(false, true);
    TwoHosts hosts(lan);
    const Remote remote = hosts.peer.memory(hosts.peer.connect(hosts.node));
    if (ours)
        shell(firewall("output", "meta l4proto udp drop"));
    else
        hosts.there(firewall("input", "meta l4proto udp reject with icmpx type admin-prohibited"));
    const Completion entry = try_write(hosts.node, remote, small);
    CAPTURE(entry);
    CHECK(
        contains(entry.text, ours ? "this host's firewall blocks it" : "a firewall on the way prohibits it"));
}

TEST_CASE("fi_getinfo lists every interface, and offers a job only those that are NICs", "[networks]") {
    SKIP_WITHOUT_NAMESPACES();
    using Names = std::vector<std::string>;
    const TwoHosts hosts(docker + "ip address add 10.9.0.$n/24 dev a; " + lan);
    CHECK(domains_for(hints_for({.caps = 0})) == Names{"a", "b", "docker0", "lo"});
    CHECK(domains_for(hints_for({.addr_format = FI_SOCKADDR_IN})) == Names{"a", "b", "docker0", "lo"});
    CHECK(domains_for(hints_for()) == Names{"a", "b"});
    for (const auto& [selector, names] :
         {std::pair("b, a", Names{"b", "a"}), {"^a,virbr", {"b"}}, {"dock", {"docker0"}}}) {
        const Setting setting("FI_SRD_IFACE", selector);
        CHECK(domains_for(hints_for()) == names);
    }
    for (const char* selector : {"a,ib", "10.77.0.0/16", "^*"}) {
        const Setting setting("FI_SRD_IFACE", selector);
        const CapturedStderr told;
        CHECK(domains_for(hints_for()).empty());
        CHECK(contains(told.text(), "a (10.9.0.1), b (192.0.2.1), "));
    }
}

TEST_CASE("an endpoint keeps to the interface that its program or its user has chosen", "[networks]") {
    SKIP_WITHOUT_NAMESPACES();
    TwoHosts hosts("ip address add 10.9.0.$n/24 dev a; " + lan);
    const auto listens_on_a = [] { return system("grep -q ' 0100090A:' /proc/net/udp") == 0; };
    REQUIRE(listens_on_a());
    OK(hosts.node.ep.close());
    const Info hints = hints_for();
    const bool by_user = GENERATE(false, true);
    const Setting setting("FI_SRD_IFACE", by_user ? "b" : "auto");
    if (!by_user) hints->domain_attr->name = strdup("b");
    const Info info = query(hints);
    Handle<fid_domain> domain;
    Handle<fid_ep> endpoint;
    OK(fi_domain(hosts.node.fabric, info.get(), domain.out(), nullptr));
    OK(fi_endpoint(domain, info.get(), endpoint.out(), nullptr));
    CHECK_FALSE(listens_on_a());
}

TEST_CASE("local peers stay on shared memory when the listen backlog is full", "[networks]") {
    SKIP_WITHOUT_NAMESPACES();
    const OwnNetwork network;
    shell("ip link set lo up; echo 1 >/proc/sys/net/core/somaxconn");
    Process busy;
    busy.stop();
    std::deque<Node> ranks(12);
    Buffer out(small);
    for (Node& rank : ranks) rank.send(out, rank.insert(busy.name()), 0, FI_DELIVERY_COMPLETE);
    settle();
    busy.resume();
    for (Node& rank : ranks) {
        rank.done(&out);
        check_device(rank, true);
    }
}
