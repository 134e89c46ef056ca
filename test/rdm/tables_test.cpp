// Matching, the address table and the peers.
#include <list>
#include <random>

#include "rdm/posted_receives.hpp"
#include "rdm/unexpected_messages.hpp"
#include "support/catch.hpp"
#include "support/node.hpp"

namespace srd::rdm {
namespace {

using test::loopback_address;

bool takes(const Request& receive, std::uint64_t tag, const Peer& from) {
    return (receive.tag | receive.ignore) == (tag | receive.ignore) &&
           (receive.peer == FI_ADDR_UNSPEC || receive.peer == from.index);
}

// The model is two plain lists, searched from the front.
TEST_CASE("matching pairs each side with the earliest of the other", "[rdm]") {
    const int seed = GENERATE(1, 2, 3);
    CAPTURE(seed);
    std::mt19937 random(seed);
    std::array<Peer, 3> peers{Peer{.index = 0}, Peer{.index = 1}, Peer{}};
    PostedReceives posted;
    UnexpectedMessages held;
    // With many shapes, some have no index of their own.
    const unsigned masks = GENERATE(2, 64);
    std::list<Receive> receives;
    std::list<Unexpected> messages;

    for (int step = 0; step < 4000; ++step) {
        if (step % 700 == 0) posted.tick([](fi_addr_t) { return true; });
        const std::uint64_t tag = random() % 64;
        Peer& peer = peers[random() % peers.size()];
        // Each side leads in turn, so that both queues grow deep.
        if (random() % 10 < (step / 500 % 2 ? 8U : 2U)) {
            const Request request{
                .peer = peer.index, .tag = tag, .ignore = random() % 4 ? 0 : random() % masks};
            const auto expected = std::find_if(
                messages.begin(), messages.end(),
                [&](const Unexpected& message) { return takes(request, message.head.tag, message.peer); });
            REQUIRE(held.find(Pattern::of(request), std::array<const Peer*, 1>{&peer}) ==
                    (expected == messages.end() ? nullptr : &*expected));
            if (expected == messages.end()) {
                posted.add(receives.emplace_back(request));
            } else {
                held.remove(*expected);
                messages.erase(expected);
            }
        } else {
            const auto expected = std::find_if(receives.begin(), receives.end(), [&](const Receive& receive) {
                return takes(receive.request, tag, peer);
            });
            REQUIRE(posted.find(tag, peer) == (expected == receives.end() ? nullptr : &*expected));
            if (expected == receives.end()) {
                held.add(messages.emplace_back(wire::Message{.tag = tag}, peer));
            } else {
                PostedReceives::remove(*expected);
                receives.erase(expected);
            }
        }
    }
}

TEST_CASE("receives of different shapes keep their order when an index shrinks", "[rdm]") {
    const Peer peer{.index = 0};
    for (std::uint64_t tag = 0; tag < 64; ++tag) {
        PostedReceives posted;
        std::list<Receive> receives;
        posted.add(receives.emplace_back(Request{.peer = 0, .tag = tag}));
        posted.add(receives.emplace_back(Request{.ignore = UINT64_MAX}));
        for (std::uint64_t other = 0; other < 1500; ++other)
            posted.add(receives.emplace_back(Request{.tag = other}));
        posted.tick([](fi_addr_t) { return true; });
        REQUIRE(posted.find(tag, peer) == &receives.front());
        for (; receives.size() > 2; receives.pop_back()) PostedReceives::remove(receives.back());
        posted.trim();
        REQUIRE(posted.find(tag, peer) == &receives.front());
    }
}

struct Tables {
    Tables() { peers.attach(addresses); }

    AddressTable addresses;
    PeerTable peers;
    Address one = loopback_address(1), two = loopback_address(2);
};

TEST_CASE_METHOD(Tables, "an address keeps its index until removed as often as inserted", "[rdm]") {
    CHECK(addresses.insert(one) == 0);
    CHECK(addresses.insert(two) == 1);
    CHECK(addresses.insert(one) == 0);
    addresses.remove(0);
    CHECK(addresses.index_of(one) == 0);
    addresses.remove(0);
    CHECK(addresses.index_of(one) == FI_ADDR_NOTAVAIL);
    CHECK_THROWS_AS(addresses.remove(0), Error);
    CHECK_THROWS_AS(peers.at(0), Error);
    CHECK_THROWS_AS(peers.at(FI_ADDR_UNSPEC), Error);
    CHECK(addresses.insert(loopback_address(2, 8)) == 0);
    CHECK(addresses.index_of(two) == 1);
}

TEST_CASE_METHOD(Tables, "an insert adopts an implicit peer, and one in use survives removal", "[rdm]") {
    Peer* const peer = peers.meet(one);
    REQUIRE(peer);
    peer->links = 1;
    CHECK_FALSE(peer->inserted());
    CHECK(peers.meet(one) == peer);
    CHECK(&peers.at(addresses.insert(one)) == peer);

    addresses.remove(0);
    CHECK_FALSE(peer->inserted());
    CHECK(peers.at(addresses.insert(two)).address == two);
    CHECK(&peers.at(addresses.insert(one)) == peer);
    CHECK(peer->index == 1);
}

TEST_CASE_METHOD(Tables, "implicit peers are bounded, and inserted ones are not turned away", "[rdm]") {
    Peer* last = nullptr;
    for (std::size_t count = 0; count < PeerTable::max_implicit_peers; ++count)
        last = peers.meet(loopback_address(static_cast<std::uint16_t>(count), 100));
    REQUIRE(last);
    CHECK_FALSE(peers.meet(one));
    addresses.insert(one);
    CHECK(peers.meet(one));
    peers.forget_if_unused(*last);
    CHECK(peers.meet(two));
}

}  // namespace
}  // namespace srd::rdm
