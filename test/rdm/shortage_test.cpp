// An endpoint whose allocations fail, or that closes, must cost its peers no link and no wait.
#include "rdm/host.hpp"
#include "support/host_memory.hpp"

namespace srd::rdm {
namespace {

using test::HostMemory;

// Whether it threw.
bool without_memory(const std::function<void()>& action) try {
    HostMemory memory;
    memory.fail(1, 0);
    const HostMemory::Use use(&memory);
    action();
    return false;
} catch (const std::bad_alloc&) {
    return true;
}

std::ptrdiff_t count_sent(const FakeLink& link, Kind kind) {
    return std::ranges::count(link.sent, kind, [](const Packet& sent) { return header_of(sent).kind; });
}

struct TwoPeers : Crowd {
    TwoPeers() : Crowd(2) {}

    // The first link's pong then waits in the only room that is kept for replies.
    void fill_links() {
        links[0].full = links[1].full = true;
        REQUIRE(events->on_packet(links[0], packet(Header{Kind::ping})));
    }
    void announce(PoolId source) {
        wire::Message head{0, numbers[1]++, 0, 0, buffer.size()};
        head.announce(source, {});
        REQUIRE(events->on_packet(links[1], encode(head)));
    }
    void receive() { host.endpoint.receive(Rig::request(FI_MSG | FI_RECV, buffer)); }
    void tick() {
        host.endpoint.tick();
        host.poll();
    }
    // The peer has asked us to keep its payload.
    void inject_throttled() {
        const auto level = static_cast<std::uint16_t>(wire::Throttle::keep_payloads);
        REQUIRE(events->on_packet(links[1], packet(Header{Kind::throttle, 0, level, numbers[1]++})));
        REQUIRE(host.endpoint.send(
            {.kind = FI_MSG | FI_SEND, .flags = FI_INJECT, .peer = 1, .buffers = {buffer.data(), 100}}));
    }
    // For a timeout and a little more, in which the peer answers pings and does nothing else.
    void outwait(bool with_memory = true) {
        for (auto left = host.settings.timeout / host.endpoint.tick_interval() + 3; left > 0; --left) {
            links[1].acknowledge_all();
            events->on_advance(links[1]);
            REQUIRE(events->on_packet(links[1], packet(Header{Kind::pong})));
            if (with_memory)
                tick();
            else
                REQUIRE(!without_memory([&] { tick(); }));
        }
    }

    Packet buffer = Packet(100 * KiB);
};

TEST_CASE("with no memory for a session, a link is neither turned away nor closed") {
    Crowd crowd(0);
    FakeLink link;
    CHECK(without_memory([&] { crowd.events->on_accept(link, Crowd::address_of(0)); }));

    Host host([&](const QueuePairContext& context) {
        return std::make_unique<FakeQueuePair>(context.events, std::span(&link, 1));
    });
    const fi_addr_t peer = host.addresses.insert(Crowd::address_of(0));
    host.endpoint.receive({.kind = FI_MSG | FI_RECV, .peer = peer});  // which allocates all else
    CHECK(
        without_memory([&] { std::ignore = host.endpoint.send({.kind = FI_MSG | FI_SEND, .peer = peer}); }));
    CHECK(!link.closed);
}

TEST_CASE_METHOD(TwoPeers, "a request whose answer could not be kept comes again") {
    fill_links();
    wire::Access read(Kind::read, 0, 0);
    read.ranges.push_back({0, 8, 1});
    const Packet request = encode(read);
    bool taken = true;
    REQUIRE(!without_memory([&] { taken = events->on_packet(links[1], request); }));
    REQUIRE(!taken);

    links[1].full = false;
    CHECK(events->on_packet(links[1], request));
    CHECK(count_sent(links[1], Kind::answer) == 1);
}

TEST_CASE_METHOD(TwoPeers, "a pull that could not be kept is sent at a later tick") {
    announce(PoolId{1});
    announce(PoolId{2});
    receive();
    fill_links();
    REQUIRE(!without_memory([&] { receive(); }));
    REQUIRE(!without_memory([&] { tick(); }));
    CHECK(!links[1].closed);

    links[1].full = false;
    tick();
    CHECK(count_sent(links[1], Kind::pull) == 2);
}

TEST_CASE_METHOD(TwoPeers, "a peer that has no memory for a ping is answered unasked") {
    events->on_alive(links[1]);
    tick();
    CHECK(count_sent(links[1], Kind::pong) == 1);
}

TEST_CASE_METHOD(TwoPeers, "a closing endpoint tells the source of what it was fetching") {
    announce(PoolId{1});
    receive();
    host.endpoint.begin_closing();
    REQUIRE(count_sent(links[1], Kind::done) == 1);
    CHECK(Status{header_of(links[1].sent.back()).detail} == Status::no_destination);
}

TEST_CASE_METHOD(TwoPeers, "a kept inject that there was no memory to send at a close goes later, once") {
    inject_throttled();
    host.endpoint.begin_closing();
    links[1].full = true;
    outwait(false);
    links[1].full = false;
    tick();
    tick();
    CHECK(count_sent(links[1], Kind::farewell) == 1);
    CHECK(count_sent(links[1], Kind::message) == 2);  // its announcement, and its payload
}

TEST_CASE_METHOD(TwoPeers, "a peer that takes nothing but pings does not hold up a close for ever") {
    inject_throttled();
    host.endpoint.begin_closing();
    outwait();
    CHECK(host.endpoint.owes_delivery());
    outwait();
    CHECK(!host.endpoint.owes_delivery());
}

}  // namespace
}  // namespace srd::rdm
