// Endpoint names, address formats and address vectors.
#include <netinet/in.h>
#include <unistd.h>

#include <cstring>

#include "harness/harness.hpp"

namespace {

Name lookup(Node& node, fi_addr_t address) {
    Name name;
    OK(fi_av_lookup(node.av, address, name.bytes.data(), &name.size));
    return name;
}

std::string text_of(Node& node, const Name& name) {
    char text[256];
    size_t size = sizeof text;
    return fi_av_straddr(node.av, name.bytes.data(), text, &size);
}

// Names laid end to end, as fi_av_insert takes them.
std::string packed(const std::vector<Name>& names) {
    std::string bytes;
    for (const Name& name : names) bytes.append(name.bytes.data(), name.size);
    return bytes;
}

bool has_ipv6_loopback() {
    const int probe = socket(AF_INET6, SOCK_DGRAM, 0);
    const sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
    const bool bound = bind(probe, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
    close(probe);
    return bound;
}

}  // namespace

TEST_CASE_METHOD(Pair, "names are distinct, short and of one length", "[av]") {
    CHECK(a.name() != b.name());
    CHECK(a.name().size == b.name().size);
    CHECK(a.name().size <= 56);

    size_t size = 0;
    CHECK(fi_getname(a.ep.id(), nullptr, &size) == -FI_ETOOSMALL);
    CHECK(size == a.name().size);
    Buffer cramped(64);
    size = 4;
    CHECK(fi_getname(a.ep.id(), cramped.data(), &size) == -FI_ETOOSMALL);
    CHECK(cramped.slice(4, 60).untouched());
}

TEST_CASE("an AV of either type inserts many at once and looks them up", "[av]") {
    Node a({.av_type = GENERATE(FI_AV_MAP, FI_AV_TABLE)});
    std::array<Node, 3> peers{Node(), Node(), Node()};
    fi_addr_t addresses[3];
    const std::string names = packed({peers[0].name(), peers[1].name(), peers[2].name()});
    REQUIRE(fi_av_insert(a.av, names.data(), 3, addresses, 0, nullptr) == 3);
    for (size_t i = 0; i < 3; ++i) {
        CHECK(lookup(a, addresses[i]) == peers[i].name());
        CHECK(works(a, addresses[i], peers[i]));
    }
}

TEST_CASE("a table hands out the lowest free index", "[av]") {
    Node a, b, c, d;
    CHECK(fi_av_insert(a.av, a.name().bytes.data(), 1, nullptr, FI_MORE, nullptr) == 1);
    fi_addr_t second = a.insert(b);
    CHECK(second == 1);
    CHECK(a.insert(c) == 2);
    OK(fi_av_remove(a.av, &second, 1, 0));
    CHECK(a.insert(d) == 1);
    CHECK(works(a, 0, a));
    CHECK(works(a, 1, d));
}

TEST_CASE("an AV of unspecified type says which it became", "[av]") {
    Node node({.av_type = FI_AV_UNSPEC});
    Handle<fid_av> av;
    fi_av_attr attr{.type = FI_AV_UNSPEC};
    OK(fi_av_open(node.domain, &attr, av.out(), nullptr));
    CHECK(attr.type != FI_AV_UNSPEC);
}

TEST_CASE_METHOD(Pair, "lookup and straddr truncate, and report the size that they need", "[av]") {
    Buffer cramped(64);
    size_t size = 4;
    CHECK(fi_av_lookup(a.av, to_b, cramped.data(), &size) == 0);
    CHECK(size == b.name().size);
    CHECK(cramped.slice(0, 4) == Buffer(b.name().bytes.data(), 4));
    CHECK(cramped.slice(4, 60).untouched());

    const std::string text = text_of(a, b.name());
    CHECK(contains(text, b.host()));
    CHECK(text != text_of(a, a.name()));
    char start[5];
    size = sizeof start;
    CHECK(fi_av_straddr(a.av, b.name().bytes.data(), start, &size) == start);
    CHECK(size == text.size() + 1);
    CHECK(start == text.substr(0, 4));
}

TEST_CASE_METHOD(Pair, "an address inserted twice lasts until it is removed twice", "[av]") {
    CHECK(a.insert(b) == to_b);
    OK(fi_av_remove(a.av, &to_b, 1, 0));
    CHECK(works(a, to_b, b));
    OK(fi_av_remove(a.av, &to_b, 1, 0));
    CHECK(fi_av_remove(a.av, &to_b, 1, 0) == -FI_EINVAL);
}

TEST_CASE("either side may remove a peer and insert it again", "[av]") {
    Pair pair({.av_type = GENERATE(FI_AV_MAP, FI_AV_TABLE)});
    const bool both = GENERATE(false, true);
    Buffer memory(small);
    const Region region(pair.b, memory);
    for (int round = 0; round < 4; ++round) {
        if (both || round % 2 == 0) {
            OK(fi_av_remove(pair.a.av, &pair.to_b, 1, 0));
            pair.to_b = pair.a.insert(pair.b);
        }
        if (both || round % 2 == 1) {
            OK(fi_av_remove(pair.b.av, &pair.to_a, 1, 0));
            pair.to_a = pair.b.insert(pair.a);
        }
        CHECK(deliver(pair.a, pair.to_b, pair.b).source == pair.to_a);
        CHECK(deliver(pair.b, pair.to_a, pair.a).source == pair.to_b);
        Buffer out = pattern(small, round);
        pair.a.write(out, region.at(pair.to_b));
        pair.a.done(&out);
        CHECK(memory == out);
    }
}

TEST_CASE_METHOD(Pair, "a removed peer can still send, as an unknown source", "[av]") {
    deliver(a, to_b, b);
    OK(fi_av_remove(b.av, &to_a, 1, 0));
    CHECK(deliver(a, to_b, b).source == FI_ADDR_NOTAVAIL);
}

TEST_CASE_METHOD(Pair, "an fi_addr_t that is not in the AV is refused by every call", "[av][bad input]") {
    fi_addr_t address = GENERATE(fi_addr_t{0}, 1, 1 << 20, FI_ADDR_NOTAVAIL);
    deliver(a, to_b, b);
    OK(fi_av_remove(a.av, &to_b, 1, 0));
    uint64_t word = 0;
    CHECK(fi_send(a.ep, &word, 8, nullptr, address, nullptr) == -FI_EINVAL);
    CHECK(fi_tinject(a.ep, &word, 8, address, 0) == -FI_EINVAL);
    CHECK(fi_write(a.ep, &word, 8, nullptr, address, 0, 0, nullptr) == -FI_EINVAL);
    CHECK(fi_read(a.ep, &word, 8, nullptr, address, 0, 0, nullptr) == -FI_EINVAL);
    CHECK(fi_atomic(a.ep, &word, 1, nullptr, address, 0, 0, FI_UINT64, FI_SUM, nullptr) == -FI_EINVAL);
    Name name;
    CHECK(fi_av_lookup(a.av, address, name.bytes.data(), &name.size) == -FI_EINVAL);
    CHECK(fi_av_remove(a.av, &address, 1, 0) == -FI_EINVAL);
    CHECK(a.quiet());
    CHECK(works(a, a.insert(b), b));
}

TEST_CASE("a malformed address fails alone", "[av][bad input]") {
    const Options options{.addr_format = GENERATE(as<uint32_t>(), FI_FORMAT_UNSPEC, FI_SOCKADDR_IN)};
    if (options.addr_format == FI_SOCKADDR_IN) SKIP_ON_EFA_WITHOUT_IP();
    Node a(options), b(options), c(options);
    Name malformed = b.name();
    malformed.bytes.fill(GENERATE('\0', '\xFF'));
    fi_addr_t addresses[3];
    int errors[3] = {-1, -1, -1};
    const std::string names = packed({b.name(), malformed, c.name()});
    CHECK(fi_av_insert(a.av, names.data(), 3, addresses, FI_SYNC_ERR, errors) == 2);
    CHECK(addresses[1] == FI_ADDR_NOTAVAIL);
    CHECK(errors[0] == 0);
    CHECK(errors[1] > 0);
    CHECK(errors[2] == 0);
    CHECK(fi_av_insertsvc(a.av, "127.0.0.1", "not a port", &addresses[1], 0, nullptr) <= 0);
    CHECK(works(a, addresses[0], b));
    CHECK(works(a, addresses[2], c));
}

TEST_CASE("a named endpoint is reached by host and service", "[av]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const auto [format, host] = GENERATE(table<uint32_t, const char*>({
        {FI_FORMAT_UNSPEC, "127.0.0.1"},
        {FI_SOCKADDR, "127.0.0.1"},
        {FI_SOCKADDR_IN, "127.0.0.1"},
        {FI_SOCKADDR_IN6, "::1"},
    }));
    INFO("format " << format);
    if (format == FI_SOCKADDR_IN6 && !has_ipv6_loopback()) SKIP_BECAUSE("loopback has no IPv6 address");
    const std::string service = free_service();
    Node server({.addr_format = format, .host = host, .service = service.c_str()});
    Node client({.addr_format = format, .host = host});
    fi_addr_t to_server = FI_ADDR_NOTAVAIL;

    SECTION("through fi_av_insertsvc") {
        REQUIRE(fi_av_insertsvc(client.av, host, service.c_str(), &to_server, 0, nullptr) == 1);
    }
    SECTION("through dest_addr") {
        const Info found = query(hints_for({.addr_format = format}), host, service.c_str());
        REQUIRE((found && found->dest_addr));
        CHECK(found->dest_addrlen == server.name().size);
        REQUIRE(fi_av_insert(client.av, found->dest_addr, 1, &to_server, 0, nullptr) == 1);
    }
    CHECK(deliver(client, to_server, server).source == FI_ADDR_NOTAVAIL);
    CHECK(deliver(server, server.insert(client), client).source == to_server);
}

TEST_CASE("with a socket address format, a name is a socket address", "[av]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const SilentPort taken;
    const std::string service = free_service();
    Node node({.addr_format = FI_SOCKADDR_IN, .host = "127.0.0.1", .service = service.c_str()});
    sockaddr_in address;
    REQUIRE(node.name().size == sizeof address);
    memcpy(&address, node.name().bytes.data(), sizeof address);
    CHECK(address.sin_family == AF_INET);
    CHECK(ntohl(address.sin_addr.s_addr) == INADDR_LOOPBACK);
    CHECK(std::to_string(ntohs(address.sin_port)) == service);

    const Info clash =
        query(hints_for({.addr_format = FI_SOCKADDR_IN}), "127.0.0.1", taken.service().c_str(), FI_SOURCE);
    REQUIRE(clash);
    Handle<fid_ep> ep;
    CHECK(fi_endpoint(node.domain, clash.get(), ep.out(), nullptr) == -FI_EADDRINUSE);
}

TEST_CASE("an endpoint can take over the whole name of one that has closed", "[av]") {
    if (over_efa()) SKIP_BECAUSE("an EFA device chooses its own addresses");
    Node a, b;
    Name name = b.name();
    const fi_addr_t to_b = a.insert(name);
    OK(b.ep.close());
    SECTION("through src_addr") {
        memcpy(b.info->src_addr, name.bytes.data(), name.size);
        OK(fi_endpoint(b.domain, b.info.get(), b.ep.out(), nullptr));
    }
    SECTION("through fi_setname") {
        OK(fi_endpoint(b.domain, b.info.get(), b.ep.out(), nullptr));
        OK(fi_setname(b.ep.id(), name.bytes.data(), name.size));
    }
    OK(fi_ep_bind(b.ep, b.av.id(), 0));
    OK(fi_ep_bind(b.ep, b.cq.id(), FI_TRANSMIT | FI_RECV));
    OK(fi_enable(b.ep));
    CHECK(b.name() == name);
    CHECK(works(a, to_b, b));
}

TEST_CASE("an endpoint that anybody can reach serves chosen keys only to the peers that it has inserted",
          "[av]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const std::string service = free_service();
    Options options{.host = "127.0.0.1"};
    if (GENERATE(false, true))
        options.service = service.c_str();
    else
        options.addr_format = FI_SOCKADDR_IN;
    bool guarded = true;
    SECTION("by default") {}
    SECTION("unless it has a job key") {
        options.domain_key = "sesame";
        guarded = false;
    }
    SECTION("unless the keys are ours") {
        options.mr_mode = basic_mr_mode;
        guarded = false;
    }
    Node server(options);
    options.service = nullptr;
    Node client(options);
    Buffer memory(large), landing(large);
    const Region region(server, memory);
    const Remote remote = region.at(client.insert(server));

    CHECK(works(client, remote.peer, server));
    const Outcome expected = guarded ? unknown_to_target : succeeded;
    uint64_t fetched = 0;
    client.fetch_add(fetched, remote);
    CHECK(client.result(&fetched) == expected);
    client.read(landing, remote);
    CHECK(client.result(&landing) == expected);
    for (const size_t size : {small, medium, large}) {
        const Completion entry = try_write(client, remote, size);
        CHECK(entry == expected);
        CHECK((contains(entry.text, "fi_av_insert") && contains(entry.text, "FI_SRD_AUTH_KEY")) == guarded);
    }
    CHECK(memory.untouched() == guarded);
    server.insert(client);
    CHECK(try_write(client, remote, small) == succeeded);
}
