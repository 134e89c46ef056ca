#include "diag/stat_server.hpp"

#include <sys/resource.h>

#include <optional>

#include "base/bytes.hpp"
#include "base/local_socket.hpp"
#include "diag/snapshot_format.hpp"
#include "support/catch.hpp"

namespace srd::rdm {
namespace {

struct Watched {
    Descriptor connect() const {
        Descriptor socket = local_socket::open(SOCK_STREAM);
        REQUIRE(::connect(socket.get(), name.get(), name.length) == 0);
        return socket;
    }

    void take_turn() {
        pollfd interest = server->interest();
        ::poll(&interest, 1, 1);
        server->serve(interest.revents != 0, [this] { return report; });
    }

    std::string read_all(const Descriptor& socket) {
        std::string text;
        char buffer[65536];
        for (ssize_t size = -1; size != 0; take_turn()) {
            size = ::read(socket.get(), buffer, sizeof buffer);
            if (size > 0) text.append(buffer, size);
            REQUIRE((size >= 0 || errno == EAGAIN));
        }
        return text;
    }

    static local_socket::Name name_of(int listener) {
        local_socket::Name name("");
        name.length = sizeof name.address;
        REQUIRE(::getsockname(listener, reinterpret_cast<sockaddr*>(&name.address), &name.length) == 0);
        return name;
    }

    std::optional<StatServer> server{std::in_place};
    local_socket::Name name = name_of(server->interest().fd);
    std::string report = std::string(2 * MiB, 'x');  // more than a socket holds
};

}  // namespace

TEST_CASE_METHOD(Watched, "a reader that leaves or never reads does not keep others from their report") {
    connect();
    const Descriptor idle = connect();
    CHECK(read_all(connect()).size() == report.size());
    CHECK(read_all(idle).size() < report.size());
    CHECK(server->deadline() == never);
}

TEST_CASE_METHOD(Watched, "a closed listener refuses readers, though a child may hold a copy") {
    const Descriptor copy(::dup(server->interest().fd));
    server.reset();
    CHECK(::connect(local_socket::open(SOCK_STREAM).get(), name.get(), name.length) != 0);
}

TEST_CASE_METHOD(Watched, "a process with no free descriptor rests, and answers once it has one") {
    const Descriptor reader = connect();
    CHECK_THROWS(checked(-1, "a rehearsal"));  // UBSan needs descriptors when it first meets a type
    rlimit usual{};
    REQUIRE(::getrlimit(RLIMIT_NOFILE, &usual) == 0);
    const rlimit none{0, usual.rlim_max};
    REQUIRE(::setrlimit(RLIMIT_NOFILE, &none) == 0);
    bool threw = false;
    try {
        server->serve(true, [this] { return report; });
    } catch (const Error&) {
        threw = true;
    }
    REQUIRE(::setrlimit(RLIMIT_NOFILE, &usual) == 0);
    CHECK(threw);
    CHECK(server->interest().fd < 0);
    CHECK(read_all(reader).size() == report.size());
}

TEST_CASE_METHOD(Watched, "another user gets no report") {
    const uid_t ours = ::geteuid();
    if (ours != 0 || ::seteuid(65534) != 0) SKIP_BECAUSE("only root can act as another user");
    const Descriptor stranger = local_socket::open(SOCK_STREAM);
    const int result = ::connect(stranger.get(), name.get(), name.length);
    REQUIRE(::seteuid(ours) == 0);
    REQUIRE(result == 0);
    CHECK(read_all(stranger).empty());
}

TEST_CASE("a report is read back whole, or refused with the reason") {
    const Snapshot snapshot{.address = "[::1]:7",
                            .counters = {{"errors", 12}},
                            .peers = {{.addr = FI_ADDR_NOTAVAIL, .device = "udp", .resends = 5}},
                            .unexpected = {9, {{.tag = UINT64_MAX, .waits_for = 123}}}};
    const std::string text = snapshot_format::encode({snapshot, snapshot});
    const std::vector<Snapshot> decoded = snapshot_format::decode(text);
    CHECK(decoded.at(1).unexpected.entries.at(0).tag == UINT64_MAX);
    CHECK(snapshot_format::encode(decoded) == text);

    for (std::size_t size = 0; size < text.size(); ++size)
        CHECK_THROWS_AS(snapshot_format::decode(text.substr(0, size)), Error);
    CHECK_THROWS_AS(
        snapshot_format::decode(concat("srd-stat ", snapshot_format::version, " 99999999999999\n")), Error);
    CHECK_THROWS_WITH(snapshot_format::decode("srd-stat 99 anything"),
                      concat("it reports in format 99 and this program reads format ",
                             snapshot_format::version, "; use the srd-stat that came with its provider"));
}

}  // namespace srd::rdm
