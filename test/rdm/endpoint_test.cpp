#include "rdm/endpoint.hpp"

#include "rdm/host.hpp"
#include "support/simulation.hpp"

namespace srd::rdm {
namespace {

// An endpoint that has announced a large message to each of two peers.
struct Announced {
    Announced() {
        for (const std::uint16_t qpn : {std::uint16_t{1}, std::uint16_t{2}}) {
            FakeLink& link = links[qpn - 1];
            REQUIRE(host.endpoint.send({.kind = FI_MSG | FI_SEND,
                                        .flags = FI_COMPLETION,
                                        .peer = host.addresses.insert(loopback_address(qpn)),
                                        .context = &link,
                                        .buffers = {payload.data(), payload.size()}}));
            Bytes body = body_of(link.sent.at(0));
            ids[qpn - 1] = wire::Message::read(header_of(link.sent[0]), body).id;
        }
    }
    void feed(FakeLink& link, std::vector<Packet> packets) {
        link.incoming = std::move(packets);
        host.poll();
        host.poll();
    }

    Packet payload = Packet(MiB);
    std::array<FakeLink, 2> links;
    std::array<PoolId, 2> ids{};
    Host host{[this](const QueuePairContext& context) {
        return std::make_unique<FakeQueuePair>(context.events, links);
    }};
};

struct Malformed {
    const char* what;
    std::vector<Packet> packets;
};

std::vector<Malformed> malformed(PoolId own, PoolId foreign) {
    const std::array<std::uint64_t, 2> envelope{};
    const std::uint64_t word = 0;
    const PoolId id{1};
    const auto part = [](std::uint64_t length) { return wire::Message{wire::extended, 0, 0, 0, length}; };
    const Packet half = encode(part(12), bytes_of(word));
    const Packet early = packet(Header{Kind::message, 0, 0, 5}, envelope);
    const RemoteRange range{0, 8, 1}, endless{0, UINT64_MAX, 1};
    const auto access = [](Kind kind, unsigned ranges, Atomic atomic = {}, std::uint8_t flags = 0) {
        return Header{kind, flags, wire::Access::detail(ranges, atomic)};
    };
    return {
        {"half a header", {packet(std::uint32_t{0})}},
        {"an unknown kind", {packet(Header{Kind{99}})}},
        {"no envelope", {packet(Header{Kind::message}, word)}},
        {"a number from the past", {packet(Header{Kind::message, 0, 0, UINT32_MAX}, envelope)}},
        {"a number twice", {early, early}},
        {"more payload than length", {encode(part(4), bytes_of(word))}},
        {"a huge eager message", {encode(part(UINT64_MAX))}},
        {"an announcement from nobody",
         {packet(Header{Kind::message, wire::rendezvous}, envelope, word, PoolId::none, Window{})}},
        {"a stray segment", {packet(Header{Kind::segment}, word)}},
        {"a segment too long", {half, packet(Header{Kind::segment, 0, 0, 1}, word)}},
        {"a request inside another", {half, packet(Header{Kind::message, 0, 0, 1}, envelope)}},
        {"an unknown throttle", {packet(Header{Kind::throttle, 0, 99})}},
        {"credit that was not spent", {packet(Header{Kind::credit})}},
        {"a throttle with a payload", {packet(Header{Kind::throttle, 0, 0, 5}, word)}},
        {"too many ranges", {packet(access(Kind::read, 5), range, range, range, range, range)}},
        {"a missing range", {packet(access(Kind::read, 2), range)}},
        {"lengths that wrap", {packet(access(Kind::read, 2), range, endless)}},
        {"a read too long for an answer", {packet(access(Kind::read, 1), endless)}},
        {"a read too short for a transfer",
         {packet(access(Kind::read, 1, {}, wire::rendezvous), range, id, Window{})}},
        {"a huge eager write", {packet(access(Kind::write, 1), endless)}},
        {"a write longer than its range", {packet(access(Kind::write, 1), range, word, word)}},
        {"an unknown datatype", {packet(access(Kind::atomic, 1, {63, FI_SUM}), range, word)}},
        {"an unknown operation", {packet(access(Kind::atomic, 1, {FI_UINT64, 63}), range, word)}},
        {"no operand", {packet(access(Kind::atomic, 1, {FI_UINT64, FI_SUM}), range)}},
        {"an answer to no request", {packet(Header{Kind::answer}, wire::Answer{0})}},
        {"a receipt for a rendezvous", {packet(Header{Kind::receipt}, own)}},
        {"a pull past the end", {packet(Header{Kind::pull}, wire::Pull{own, id, 0, MiB + 1})}},
        {"a pull backwards", {packet(Header{Kind::pull}, wire::Pull{own, id, 2, 1})}},
        {"a pull of another peer's message", {packet(Header{Kind::pull}, wire::Pull{foreign, id, 0, 8})}},
        {"the end of another peer's message", {packet(Header{Kind::done}, foreign)}},
        {"data for a send", {packet(Header{Kind::data}, wire::Data{own, 0}, word)}},
        {"a write into a send", {packet(Header{Kind::written}, wire::Written{own, 8})}},
        {"an offer for a send", {packet(Header{Kind::offer}, wire::Offer{own, id, {}})}},
    };
}

TEST_CASE_METHOD(Announced, "a malformed packet ends its own link alone, with status 12", "[rdm]") {
    const std::vector<Malformed> cases = malformed(ids[0], ids[1]);
    const Malformed& bad = cases[GENERATE_COPY(range(std::size_t{0}, cases.size()))];
    INFO(bad.what);
    feed(links[0], bad.packets);
    CHECK(links[0].closed);
    CHECK(host.endpoint.stats().protocol_violations == 1);
    const auto [completion, failure] = host.queue.pop_failure().value_or(std::pair<Completion, Failure>());
    CHECK(completion.entry.op_context == &links[0]);
    CHECK(failure.status == Status::bad_response);
    CHECK(failure.error == FI_EREMOTEIO);
    CHECK(host.queue.empty());

    feed(links[1], {packet(Header{Kind::done}, ids[1])});
    CHECK_FALSE(links[1].closed);
    CHECK_FALSE(host.queue.has_failures());
    CHECK(host.queue.size() == 1);
}

TEST_CASE_METHOD(Announced,
                 "packets for an operation that has ended change nothing, and a pull is turned down",
                 "[rdm]") {
    const Packet done = packet(Header{Kind::done}, ids[0]);
    feed(links[0], {done, done, packet(Header{Kind::pull}, wire::Pull{ids[0], PoolId{1}, 0, 8})});
    CHECK_FALSE(links[0].closed);
    CHECK(links[0].sent.size() == 2);
    CHECK(links[0].sent.back() == packet(Header{Kind::done, 0, FI_SRD_STATUS_REMOTE_ACCESS}, PoolId{1}));
    CHECK(host.queue.size() == 1);
}

TEST_CASE_METHOD(Announced, "a peer cannot complete a read by claiming to have written it", "[rdm]") {
    RemoteRequest read{
        {.kind = FI_RMA | FI_READ, .flags = FI_COMPLETION, .peer = 0, .buffers = {payload.data(), KiB}}};
    read.ranges.push_back({0, KiB, 1});
    REQUIRE(host.endpoint.access(read));
    Bytes body = body_of(links[0].sent.back());
    const PoolId sink = wire::Access::read(header_of(links[0].sent.back()), body).initiator;
    feed(links[0], {packet(Header{Kind::written}, wire::Written{sink, KiB})});
    CHECK(links[0].closed);
    CHECK(host.endpoint.stats().errors == 2);
}

TEST_CASE_METHOD(Announced, "a device that acknowledges for a stopped peer does not keep it alive", "[rdm]") {
    for (Duration waited{}; waited < 2 * host.settings.timeout; waited += host.endpoint.tick_interval()) {
        for (FakeLink& link : links) link.advanced = !link.closed;
        links[0].acknowledge_all();
        host.endpoint.tick();
        host.poll();
    }
    CHECK(links[0].closed);
    CHECK(host.queue.pop_failure().value_or(std::pair<Completion, Failure>()).second.status ==
          Status::unresponsive);
    CHECK_FALSE(links[1].closed);
}

TEST_CASE("a spare link that is declined opens none over the network, but the last does", "[rdm]") {
    std::array<FakeLink, 1> local, network;
    FakeLink spare;
    LinkEvents* events = nullptr;
    const QueuePair* first = nullptr;
    Host host([&](const QueuePairContext& context) {
        events = &context.events;
        QueuePairs pairs(std::make_unique<FakeQueuePair>(context.events, network));
        pairs.prefer(std::make_unique<FakeQueuePair>(context.events, local));
        first = pairs.begin()->get();
        return pairs;
    });
    host.endpoint.receive({.kind = FI_MSG | FI_RECV, .peer = host.addresses.insert(loopback_address(1))});
    for (FakeLink* link : {local.data(), &spare}) REQUIRE(events->on_accept(*link, loopback_address(1)));
    host.endpoint.tick();
    events->on_declined(*first, spare);
    CHECK_FALSE(network[0].owner);
    events->on_declined(*first, local[0]);
    CHECK(network[0].owner);
    CHECK(host.queue.empty());
}

TEST_CASE_METHOD(Announced, "a sender stops at its credit, and goes on when some comes back", "[rdm]") {
    const Request message{.kind = FI_MSG | FI_SEND, .peer = 0, .buffers = {payload.data(), KiB}};
    for (std::size_t posted = 0; posted < 2 * Credit::limit; posted += KiB)
        std::ignore = host.endpoint.send(message);
    const std::size_t cost = Credit::cost(links[0].sent.back().size());
    const std::size_t at_first = links[0].sent.size();
    CHECK(at_first * cost >= Credit::limit);
    CHECK(at_first * cost <= Credit::limit + 2 * cost);
    feed(links[0], {packet(Header{Kind::credit})});
    CHECK(links[0].sent.size() - at_first - Credit::step / cost <= 1);
}

TEST_CASE_METHOD(Announced, "a peer that would make us hold ever more loses its link", "[rdm]") {
    std::function<Packet(std::uint32_t)> numbered;
    const auto message = [](std::uint32_t number) { return encode(wire::Message{0, number}, Packet(KiB)); };
    const RemoteRange range{0, KiB, host.regions.add({payload, 0, FI_REMOTE_READ}, std::nullopt)};
    const auto read = [](RemoteRange range) {
        return [=](std::uint32_t number) {
            return packet(Header{Kind::read, wire::rendezvous, wire::Access::detail(1), number}, range,
                          PoolId{1}, Window{});
        };
    };
    SECTION("it leaves a gap in its requests") {
        numbered = [&](std::uint32_t number) { return message(number + 1); };
    }
    SECTION("it ignores a throttle") {
        host.settings.unexpected_bytes = MiB;
        numbered = message;
    }
    SECTION("it takes no replies") {
        links[0].full = true;
        numbered = read({0, KiB, range.key + 1});
    }
    SECTION("it takes nothing of what it reads") {
        links[0].full = true;
        numbered = read(range);
    }
    for (std::uint32_t number = 0; number < 20'000 && !links[0].closed; ++number)
        feed(links[0], {numbered(number)});
    CHECK(links[0].closed);
    CHECK(host.endpoint.stats().protocol_violations == 1);
    CHECK(host.endpoint.stats().unexpected_bytes <= MiB + Credit().most_in_use());
    CHECK_FALSE(links[1].closed);
}

// A sender that has flooded a receiver until it was told to pause, and until its own backlog was full.
struct Flooded {
    Flooded() {
        REQUIRE(run_until([&] {
            while (sent < 300'000 &&
                   sender.endpoint.send({.kind = FI_TAGGED | FI_SEND, .peer = peer, .tag = sent}))
                ++sent;
            return receiver.endpoint.stats().peers_paused > 0 && ++rounds_paused > 100;
        }));
    }
    bool run_until(const std::function<bool()>& done) {
        for (const Time deadline = network.now() + 1s; !done(); network.advance(network.now() + 50us)) {
            if (network.now() > deadline) return false;
            sender.poll();
            receiver.poll();
        }
        return true;
    }
    Host host_at(std::uint16_t qpn) {
        return Host([=, this](const auto& context) { return network.open(context, loopback_address(qpn)); });
    }

    test::Simulation network;
    Host sender = host_at(1), receiver = host_at(2);
    fi_addr_t peer = sender.addresses.insert(receiver.endpoint.address());
    std::uint64_t sent = 0;
    int rounds_paused = 0;
};

TEST_CASE_METHOD(Flooded, "a flood of envelopes pauses its sender, and all arrive in order", "[rdm]") {
    const Stats& stats = receiver.endpoint.stats();
    CHECK(stats.unexpected_messages > 200'000);
    CHECK(stats.unexpected_messages < sent);
    CHECK(sent < 300'000);

    for (std::uint64_t count = 0; count < sent; ++count)
        receiver.endpoint.receive(
            {.kind = FI_TAGGED | FI_RECV, .flags = FI_COMPLETION, .ignore = UINT64_MAX});
    REQUIRE(run_until([&] { return receiver.queue.size() == sent; }));
    std::uint64_t in_order = 0;
    for (; !receiver.queue.empty() && receiver.queue.front().entry.tag == in_order; receiver.queue.pop())
        ++in_order;
    CHECK(in_order == sent);
    CHECK_FALSE(receiver.queue.has_failures());
    CHECK_FALSE(sender.queue.has_failures());
}

TEST_CASE("endpoints that close at once still serve each other's injects", "[rdm]") {
    test::Simulation network;
    const auto host_at = [&](std::uint16_t qpn) {
        return Host([&, qpn](const auto& context) { return network.open(context, loopback_address(qpn)); });
    };
    Host hosts[] = {host_at(1), host_at(2)};
    std::uint64_t source = 42, targets[2] = {};
    for (const int self : {0, 1}) {
        Host& other = hosts[1 - self];
        const Region region{std::as_writable_bytes(std::span(&targets[1 - self], 1)), 0, FI_REMOTE_WRITE};
        RemoteRequest write{{.kind = FI_RMA | FI_WRITE,
                             .flags = FI_INJECT,
                             .peer = hosts[self].addresses.insert(other.endpoint.address()),
                             .buffers = {&source, sizeof source}}};
        write.ranges.push_back({0, sizeof source, other.regions.add(region, std::nullopt)});
        REQUIRE(hosts[self].endpoint.access(write));
        hosts[self].endpoint.begin_closing();
    }
    for (int step = 0; step < 100; ++step, network.advance(network.now() + 50us)) {
        for (Host& host : hosts) host.poll();
    }
    CHECK((targets[0] == source && targets[1] == source));
    CHECK_FALSE((hosts[0].endpoint.owes_delivery() || hosts[1].endpoint.owes_delivery()));
}

TEST_CASE_METHOD(Flooded, "RMA passes a sender's paused messages", "[rdm]") {
    std::uint64_t source = 42, target = 0;
    const Region region{std::as_writable_bytes(std::span(&target, 1)), 0, FI_REMOTE_WRITE};
    RemoteRequest write{{.kind = FI_RMA | FI_WRITE, .peer = peer, .buffers = {&source, sizeof source}}};
    write.ranges.push_back({0, sizeof target, receiver.regions.add(region, std::nullopt)});
    REQUIRE(sender.endpoint.access(write));
    CHECK(run_until([&] { return target == source; }));
}

}  // namespace
}  // namespace srd::rdm
