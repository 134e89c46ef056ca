// Statuses, addresses and interfaces.
#include <map>

#include "device/interfaces.hpp"
#include "support/catch.hpp"
#include "support/node.hpp"

namespace srd::test {
namespace {

Gid gid_of(const char* text) { return resolve_host(text, nullptr, Family::any, true).gid; }

TEST_CASE("each of EFA's statuses has its error, and any other is FI_EOTHER", "[device]") {
    const std::map<int, int> errors{{0, 0},
                                    {1, FI_ECANCELED},
                                    {2, FI_EINVAL},
                                    {3, FI_EINVAL},
                                    {4, FI_EINVAL},
                                    {5, FI_EINVAL},
                                    {6, FI_EMSGSIZE},
                                    {7, FI_EINVAL},
                                    {8, FI_ECONNABORTED},
                                    {9, FI_ENOTCONN},
                                    {10, FI_ENORX},
                                    {11, FI_EMSGSIZE},
                                    {12, FI_EREMOTEIO},
                                    {13, FI_ECONNABORTED},
                                    {14, FI_ENOTCONN},
                                    {15, FI_EHOSTUNREACH},
                                    {18, FI_EINVAL},
                                    {256, FI_EACCES},
                                    {257, FI_EBUSY}};
    CHECK(status_table().size() == errors.size());
    for (int number = 0; number < 32; ++number) {
        INFO("status " << number);
        const StatusInfo& row = describe(static_cast<Status>(number));
        CHECK(row.error == (errors.contains(number) ? errors.at(number) : FI_EOTHER));
        CHECK((*row.name && *row.cause && *row.remedy));
    }
}

TEST_CASE("only a whole address can be a peer's", "[device]") {
    const Gid gid = ipv4_loopback;
    CHECK(Address{.qpn = 1, .gid = gid}.complete());
    CHECK(Address{.transport = Transport::efa, .gid = gid}.complete());
    CHECK_FALSE(Address{.gid = gid}.complete());
    CHECK_FALSE(Address{.qpn = 1}.complete());
    CHECK_FALSE(Address{.qpn = 1, .gid = ipv4_any}.complete());
    CHECK_FALSE(Address{.version = 99, .qpn = 1, .gid = gid}.complete());
    CHECK_FALSE(Address{.transport = Transport{9}, .qpn = 1, .gid = gid}.complete());
}

TEST_CASE("the qkey tells apart the endpoints of one place, unless it is unknown", "[device]") {
    CHECK(loopback_address(1, 7).same_endpoint(loopback_address(1, 7)));
    CHECK(loopback_address(1, 7).same_endpoint(loopback_address(1, Address::any_qkey)));
    CHECK_FALSE(loopback_address(1, 7).same_endpoint(loopback_address(1, 8)));
    CHECK_FALSE(loopback_address(1, 7).same_endpoint(loopback_address(2, 7)));
}

TEST_CASE("places are resolved, printed and turned into socket addresses", "[device]") {
    for (const auto& [node, text] : {std::pair{"10.1.2.3", "10.1.2.3:4000"}, {"fd00::1", "[fd00::1]:4000"}}) {
        const Place place = resolve_host(node, "4000", Family::any, true);
        const SocketAddress address(place);
        CHECK(to_string(place) == text);
        CHECK(address.place() == place);
        CHECK(SocketAddress::copy_of(address.get(), address.size()));
        CHECK_FALSE(SocketAddress::copy_of(address.get(), address.size() - 1));
    }
    for (const char* port : {"65536", "+65536", "99999999999999999999"})
        CHECK_THROWS_AS(resolve_host("127.0.0.1", port, Family::any, true), Error);
    CHECK_THROWS_AS(resolve_host("no number", "1", Family::any, true), Error);
}

TEST_CASE("an interface is selected by name, address or subnet", "[device]") {
    const Interface v4{"eth0", gid_of("10.1.130.3"), false}, v6{"eth1", gid_of("fd00:1::5"), false};
    for (const char* selector : {"ETH0", "10.1.130.3", "10.0.0.0/8", "10.1.128.0 / 17", "0.0.0.0/0"})
        CHECK(selects(selector, v4));
    for (const char* selector : {"eth", "10.1.130.4", "10.1.0.0/17", "10.1.130.3/33", "10.0.0.0/", "::/0"})
        CHECK_FALSE(selects(selector, v4));
    CHECK(selects("fd00::/16", v6));
    CHECK_FALSE(selects("fd00::/32", v6));
    CHECK_FALSE(selects("0.0.0.0/0", v6));
}

TEST_CASE("loopback is listed last", "[device]") {
    const std::vector<Interface> interfaces = list_interfaces();
    REQUIRE_FALSE(interfaces.empty());
    CHECK(interfaces.back().loopback);
    CHECK(std::is_partitioned(interfaces.begin(), interfaces.end(),
                              [](const Interface& interface) { return !interface.loopback; }));
}

}  // namespace
}  // namespace srd::test
