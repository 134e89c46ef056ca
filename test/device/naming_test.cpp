// Statuses, addresses and interfaces.
#include <map>

#include "base/text.hpp"
#include "device/selector.hpp"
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

TEST_CASE("interfaces are selected by lists of names, prefixes, addresses, subnets and exclusions",
          "[device]") {
    const std::vector<Interface> host{{"eth1", gid_of("10.1.130.3")},
                                      {"eth10", gid_of("10.2.0.3")},
                                      {"eth1.5", gid_of("fd00:1::5")},
                                      {"enp1s0", gid_of("10.3.0.1")},
                                      {"docker0", gid_of("172.17.0.1")}};
    using Chosen = std::vector<std::size_t>;
    const auto [selector, chosen] = GENERATE(table<const char*, Chosen>({
        {"", {0, 1, 2, 3, 4}},
        {"ETH1", {0}},
        {"eth", {0, 1, 2}},
        {"eth1*", {0, 1, 2}},
        {"enp1", {3}},
        {" enp , eth10,", {3, 1}},
        {"=eth10", {1}},
        {"10.1.130.3", {0}},
        {"10.1.128.0 / 17", {0}},
        {"0.0.0.0/0", {0, 1, 3, 4}},
        {"fd00::/16", {2}},
        {"^docker,virbr,10.2.0.0/16", {0, 2, 3}},
        {"^=eth", {0, 1, 2, 3, 4}},
        {"eth,^eth10", {0, 2}},
    }));
    CAPTURE(selector);
    CHECK(select(selector, host).chosen == chosen);
    CHECK(select(selector, host).unmatched.empty());
}

TEST_CASE("an item that selects no interface is named", "[device]") {
    const std::vector<Interface> host{{"eth10", gid_of("10.1.130.3")}};
    for (const std::string item :
         {"eth1", "=eth", "=", "10.1.130.4", "10.1.0.0/17", "10.1.130.3/33", "10.0.0.0/", "::/0"})
        CHECK(select("eth10," + item, host).unmatched == std::vector{item});
}

TEST_CASE("loopback is listed last", "[device]") {
    const std::vector<Interface> interfaces = list_interfaces();
    const auto leads_out = [](const Interface& interface) {
        return interface.kind != InterfaceKind::loopback;
    };
    REQUIRE_FALSE(interfaces.empty());
    CHECK_FALSE(leads_out(interfaces.back()));
    CHECK(std::is_partitioned(interfaces.begin(), interfaces.end(), leads_out));
}

TEST_CASE("a name keeps as many addresses as its bytes have room for", "[device]") {
    // 4 and 6 are the families of the addresses, in their order.
    const auto [offered, contexts, kept] = GENERATE(table<std::string, int, std::string>({
        {"4", 1, "4"},
        {"444444444", 1, "4444444"},
        {"6666", 1, "666"},
        {"46664444", 1, "466444"},
        {"666", 4, "666"},
        {"66444", 16, "644"},
    }));
    CAPTURE(offered, contexts);
    const auto gid_at = [&, &offered = offered](std::size_t index) {
        return gid_of(concat(offered[index] == '4' ? "10.0.0." : "fd00::", index + 1).c_str());
    };
    Name name(Address{.qpn = 4000, .qkey = 7, .gid = gid_at(0)});
    for (std::size_t index = 1; index < offered.size(); ++index) name.add_address(gid_at(index));
    while (name.contexts < contexts) name.add_context(static_cast<std::uint16_t>(5000 + name.contexts));

    const Name::Encoded encoded = name.encode();
    CHECK(encoded.size == (contexts == 1 ? 56 : 64));
    CHECK_FALSE(Name::decode(Bytes(encoded.storage).first(encoded.size - 1)));
    const Name decoded = Name::decode(encoded.storage).value_or(Name());
    CHECK((decoded.first == name.first && decoded.contexts == contexts && decoded.further == name.further));
    std::string families;
    for (const Gid& gid : decoded.addresses()) {
        families += is_ipv4(gid) ? '4' : '6';
        CHECK(gid == gid_at(gid.back() - 1));
    }
    CHECK(families == kept);
}

TEST_CASE("a name of version 1 is refused within its own 32 bytes", "[device]") {
    const Address old = loopback_address(4000);
    CHECK(Name::size_for(bytes_of(old)[0]) == 32);
    CHECK_FALSE(Name::decode(bytes_of(old)));
}

}  // namespace
}  // namespace srd::test
