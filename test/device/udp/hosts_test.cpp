// UDP queue pairs on real sockets, in network namespaces where processes die and hosts vanish.
#include <fcntl.h>
#include <linux/sockios.h>
#include <sched.h>
#include <sys/ioctl.h>

#include <fstream>

#include "device/interfaces.hpp"
#include "device/udp/open.hpp"
#include "support/catch.hpp"
#include "support/node.hpp"

namespace srd::test {
namespace {

// This thread is on the near host, and a wire leads to the far one. Their addresses end in 1 and 2.
class Wire {
public:
    static bool possible() {
        const Wire wire;
        return ::unshare(CLONE_NEWNET) == 0;
    }

    explicit Wire(bool ipv6) : ipv6_(ipv6), far_(new_host()), near_(new_host()) {
        ip(concat("link add wire type veth peer name wire netns /proc/", ::getpid(), "/fd/", far_.get()));
        const std::string up = "link set lo up\nlink set wire up\n";
        far_away([&] { ip(up + address_command("add", 2)); });
        ip(up + address_command("add", 1));
        // Until it has a carrier, what is sent is dropped.
        const auto await_carrier = [] {
            shell("timeout 10 sh -c 'until ip link show wire | grep -q \"state UP\"; do sleep 0.01; done'");
        };
        await_carrier();
        far_away(await_carrier);
    }
    Wire(const Wire&) = delete;
    Wire& operator=(const Wire&) = delete;
    ~Wire() { ::setns(original_.get(), CLONE_NEWNET); }

    void far_away(const std::function<void()>& action) const {
        checked(::setns(far_.get(), CLONE_NEWNET), "setns");
        action();
        checked(::setns(near_.get(), CLONE_NEWNET), "setns");
    }
    static void ip(const std::string& commands) { shell("echo '" + commands + "' | ip -batch -"); }
    std::string address_command(const std::string& verb, int host) const {
        return concat("address ", verb, ' ', text_of_host(host), ipv6_ ? "/64" : "/24", " dev wire",
                      ipv6_ && verb == "add" ? " nodad\n" : "\n");
    }
    static void tune(const std::string& name, int value) {
        REQUIRE((std::ofstream("/proc/sys/net/" + name) << value << std::flush).good());
    }

    Gid gid(int host) const {
        return resolve_host(text_of_host(host).c_str(), nullptr, Family::any, true).gid;
    }
    Node& near_node(const Gid& listens) { return open(listens, gid(1)); }
    // It has one path, since the others' sockets would be opened on the near host.
    Node& far_node(int host) {
        far_away([&] { open(gid(host), gid(host)).settings.paths = 1; });
        return nodes_.back();
    }

    bool run_until(const std::function<bool()>& done) {
        for (const Time deadline = Clock::now() + 10s; !done();) {
            if (Clock::now() >= deadline) return false;
            for (Node& node : nodes_) node.poll();
        }
        return true;
    }
    bool deliver(End& end, std::uint32_t total) {
        return run_until([&] {
                   return end.failure || (end.send_up_to(total) &&
                                          end.link->delivered(end.link->take_ticket(Urgency::prompt)));
               }) &&
               !end.failure;
    }

private:
    Wire() = default;

    static Descriptor this_host() {
        return Descriptor(::open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC));
    }
    static Descriptor new_host() {
        checked(::unshare(CLONE_NEWNET), "unshare");
        return this_host();
    }
    static void shell(const std::string& command) {
        INFO(command);
        REQUIRE(std::system(("PATH=$PATH:/usr/sbin:/sbin; " + command).c_str()) == 0);
    }
    std::string text_of_host(int host) const { return concat(ipv6_ ? "fd00::" : "192.0.2.", host); }
    Node& open(const Gid& listens, const Gid& name) {
        Node& node = nodes_.emplace_back();
        node.settings.timeout = 0s;
        node.queue_pair = udp::open_queue_pair(node.context(), {listens}, name);
        return node;
    }

    bool ipv6_ = false;
    Descriptor original_ = this_host();
    Descriptor far_, near_;
    std::deque<Node> nodes_;
};

TEST_CASE("one refusal tells of a killed peer, whichever socket it comes to", "[udp][hosts]") {
    if (!Wire::possible()) SKIP_BECAUSE("only root can make network namespaces");
    const bool ipv6 = GENERATE(false, true);
    CAPTURE(ipv6);
    Wire wire(ipv6);
    // The kernel starts with a minute's allowance, which is now enough for one.
    wire.far_away([&] { Wire::tune(ipv6 ? "ipv6/icmp/ratelimit" : "ipv4/icmp_ratelimit", 50'000); });
    Node& node = wire.near_node(wire.gid(1));
    Node& victim = wire.far_node(2);
    // Enough for a link to move on to the second path, and for that socket to be connected.
    const auto converse_with = [&](const Node& peer) -> End& {
        End& end = node.connect(peer.address());
        for (std::uint32_t count = 1; count <= 110; ++count) REQUIRE(wire.deliver(end, count));
        return end;
    };
    End& end = converse_with(victim);

    SECTION("for a batch") {
        victim.queue_pair.reset();
        end.send_up_to(end.sent + 50);
    }
    SECTION("when the socket has served another peer since") {
        converse_with(wire.far_node(2));
        victim.queue_pair.reset();
        end.send_up_to(end.sent + 1);
    }
    SECTION("when nothing is in flight") {
        victim.queue_pair.reset();
        end.link->knock();
    }
    CHECK(wire.run_until([&] { return end.failure.has_value(); }));
    CHECK(end.failure == Status::no_destination);
}

TEST_CASE("a hundred hosts that cannot be reached hold up no other peer", "[udp][hosts]") {
    if (!Wire::possible()) SKIP_BECAUSE("only root can make network namespaces");
    const bool ipv6 = GENERATE(false, true);
    const auto [vanish, paths, everywhere] =
        GENERATE(table<bool, std::size_t, bool>({{false, 8, false}, {true, 8, false}, {true, 1, true}}));
    CAPTURE(ipv6, vanish, paths, everywhere);
    constexpr int first_host = 100, last_host = 199;
    constexpr int stock_buffer = 212'992;
    Wire wire(ipv6);
    Node& node = wire.near_node(!everywhere ? wire.gid(1) : ipv6 ? Gid{} : ipv4_any);
    node.settings.paths = paths;
    const int socket = node.queue_pair->descriptor();
    REQUIRE(::setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &stock_buffer, sizeof stock_buffer) == 0);
    Node& healthy = wire.far_node(2);
    End& old = node.connect(healthy.address());
    REQUIRE(wire.deliver(old, 1));

    const auto change_addresses = [&](const std::string& verb) {
        std::string commands;
        for (int host = first_host; host <= last_host; ++host) commands += wire.address_command(verb, host);
        wire.far_away([&] { Wire::ip(commands); });
    };
    std::vector<End*> lost;
    if (vanish) {
        change_addresses("add");
        for (int host = first_host; host <= last_host; ++host) {
            Node& peer = wire.far_node(host);
            lost.push_back(&node.connect(peer.address()));
            // Some have streamed, and so have wide windows and use every path.
            REQUIRE(wire.deliver(*lost.back(), host % 10 == 0 ? 1000 : 1));
            peer.queue_pair.reset();
        }
        change_addresses("del");
        Wire::ip("neighbour flush dev wire");
        REQUIRE(wire.deliver(old, 2));
    }
    // The kernel now keeps what is sent to them for longer than this test waits, and not just for 3 s.
    Wire::tune(concat(ipv6 ? "ipv6" : "ipv4", "/neigh/wire/retrans_time_ms"), 60'000);
    for (End* end : lost) end->send_up_to(UINT32_MAX);
    for (int host = first_host; host <= last_host && !vanish; ++host) {
        for (std::uint16_t port = 1; port <= 8; ++port) node.connect(address_at({wire.gid(host), port}));
    }
    REQUIRE(wire.run_until([&] {
        int queued = 0, room = 0;
        socklen_t size = sizeof room;
        ::getsockopt(socket, SOL_SOCKET, SO_SNDBUF, &room, &size);
        return ::ioctl(socket, SIOCOUTQ, &queued) == 0 && queued >= room;
    }));

    CHECK(wire.deliver(old, 2000));
    CHECK(wire.deliver(healthy.ends.at(0), 2000));
    CHECK(wire.deliver(node.connect(wire.far_node(2).address()), 100));
    CHECK(wire.deliver(wire.far_node(2).connect(node.address()), 100));
    CHECK(healthy.ends.at(0).got_exactly(2000));
    CHECK(old.got_exactly(2000));
}

TEST_CASE("a survivor's further paths do not take the port of a peer that has died", "[udp][hosts]") {
    if (!Wire::possible()) SKIP_BECAUSE("only root can make network namespaces");
    GENERATE(range(0, 4));
    Wire wire(false);
    REQUIRE((std::ofstream("/proc/sys/net/ipv4/ip_local_port_range") << "40000 40039" << std::flush).good());
    Node &node = wire.near_node(wire.gid(1)), &healthy = wire.near_node(wire.gid(1));
    node.settings.paths = 12;
    healthy.settings.paths = 1;
    std::vector<Address> dead;
    for (int count = 0; count < 4; ++count) {
        Node& victim = wire.near_node(wire.gid(1));
        dead.push_back(victim.address());
        victim.queue_pair.reset();
    }
    REQUIRE(wire.deliver(node.connect(healthy.address()), 3000));
    for (const Address& address : dead) {
        const End& end = node.connect(address);
        REQUIRE(wire.run_until([&] { return end.failure.has_value(); }));
    }
}

}  // namespace
}  // namespace srd::test
