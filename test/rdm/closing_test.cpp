// A closing endpoint, and peers that do not do their part.
#include "rdm/host.hpp"

namespace srd::rdm {
namespace {

struct ClosingRig : Crowd {
    ClosingRig() : Crowd(1) {}

    // Gives how many timeouts it took for the endpoint to owe nothing, or at most 5. The peer answers pings.
    double close() {
        endpoint.begin_closing();
        Duration waited{};
        for (; endpoint.owes_delivery() && waited < 5 * host.settings.timeout;
             waited += endpoint.tick_interval()) {
            events->on_packet(link, packet(Header{Kind::pong, pong_flags}));
            if (pong_flags == 0) link.acknowledge_all();
            events->on_advance(link);
            endpoint.tick();
            host.poll();
        }
        return std::chrono::duration<double>(waited) / host.settings.timeout;
    }
    long count_sent(Kind kind, std::uint8_t flags = 0) const {
        return std::ranges::count_if(link.sent, [&](const Packet& sent) {
            return header_of(sent).kind == kind && (header_of(sent).flags & flags) == flags;
        });
    }

    std::uint8_t pong_flags = 0;
    Endpoint& endpoint = host.endpoint;
    FakeLink& link = links[0];
};

TEST_CASE_METHOD(ClosingRig, "a peer that lives and ignores a farewell is given up after two timeouts",
                 "[rdm]") {
    const Packet payload = counting(1000);
    events->on_packet(link, packet(Header{Kind::throttle, 0, std::uint16_t(wire::Throttle::keep_payloads)}));
    REQUIRE(endpoint.send({.kind = FI_MSG | FI_SEND,
                           .flags = FI_INJECT,
                           .peer = 0,
                           .buffers = {payload.data(), payload.size()}}));
    const double timeouts = close();
    CHECK((timeouts > 2 && timeouts < 2.5));
    CHECK(count_sent(Kind::farewell) == 1);
    CHECK(count_sent(Kind::message, wire::belated) == 1);
}

TEST_CASE_METHOD(ClosingRig, "a peer with no memory is waited for, if the program takes its message for sent",
                 "[rdm]") {
    const auto flags =
        GENERATE(as<std::uint64_t>{}, FI_INJECT, FI_INJECT_COMPLETE | FI_COMPLETION, FI_COMPLETION);
    REQUIRE(endpoint.send({.kind = FI_MSG | FI_SEND, .flags = flags, .peer = 0}));
    pong_flags = wire::no_memory;
    CHECK((close() >= 5) == (flags != FI_COMPLETION));
}

TEST_CASE_METHOD(ClosingRig, "an endpoint that has sent all that it owes serves no more requests", "[rdm]") {
    endpoint.begin_closing();
    endpoint.tick();
    wire::Access read(Kind::read, 0, 0);
    read.ranges.push_back({0, 8, 1});
    events->on_packet(link, encode(read));
    host.poll();
    CHECK(count_sent(Kind::answer) == 0);
}

TEST_CASE_METHOD(ClosingRig, "a belated payload is dropped if a receive has taken its message", "[rdm]") {
    const bool taken_first = GENERATE(false, true);
    const Packet payload = counting(100);
    Packet in(100);
    const auto receive = [&] { endpoint.receive(Rig::request(FI_MSG | FI_RECV, in)); };
    wire::Message announced{.length = payload.size()};
    announced.announce(PoolId{9}, {});
    events->on_packet(link, encode(announced));
    events->on_packet(link, packet(Header{Kind::farewell, 0, 0, 1}));
    if (taken_first) receive();
    const wire::Message belated{wire::extended | wire::belated, 2, 0, 0, payload.size(), PoolId{9}};
    events->on_packet(link, encode(belated, Bytes(payload).first(60)));
    events->on_packet(link, encode(wire::Segment{3}, Bytes(payload).subspan(60)));
    if (!taken_first) receive();
    CHECK(count_sent(taken_first ? Kind::pull : Kind::done) == 1);
    CHECK((in == payload) == !taken_first);
    CHECK(endpoint.stats().protocol_violations == 0);
}

}  // namespace
}  // namespace srd::rdm
