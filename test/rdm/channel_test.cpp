// The codec, the channel and liveness.
#include "rdm/liveness.hpp"
#include "rdm/rig.hpp"

namespace srd::rdm {
namespace {

TEST_CASE("a message's head is read as it was written", "[rdm]") {
    wire::Message head{wire::tagged | wire::has_data, 9, 11, 13, 3};
    Packet payload = counting(3);
    SECTION("whole") {}
    SECTION("in segments") {
        head.flags |= wire::extended;
        head.length = 5000;
    }
    SECTION("by rendezvous") {
        head.announce(PoolId{5}, {17, 19});
        payload.clear();
    }
    const Packet bytes = encode(head, payload);
    Bytes body = body_of(bytes);
    const auto read = wire::Message::read(header_of(bytes), body);
    CHECK(encode(read, body) == bytes);
    CHECK(std::tie(read.number, read.tag, read.data, read.length, read.id, read.window.key) ==
          std::tie(head.number, head.tag, head.data, head.length, head.id, head.window.key));
}

TEST_CASE("an access's head is read as it was written", "[rdm]") {
    const bool announced = GENERATE(false, true);
    wire::Access head(announced ? Kind::write : Kind::atomic, wire::has_data, 9);
    head.atomic = {FI_UINT128, FI_MSWAP};
    head.data = 13;
    for (std::uint64_t index = 1; index <= wire::max_ranges; ++index)
        head.ranges.push_back({index, index, ~index});
    if (announced) head.announce(PoolId{5}, {17, 19});
    const Packet bytes = encode(head);
    Bytes body = body_of(bytes);
    const auto read = wire::Access::read(header_of(bytes), body);
    CHECK(encode(read) == bytes);
    CHECK(body.empty());
    CHECK(std::tuple(read.length, read.atomic.op, read.ranges[3].key, read.initiator) ==
          std::tuple(10U, FI_MSWAP, ~4ULL, head.initiator));
}

TEST_CASE_METHOD(ChannelRig, "a channel gives numbered packets in their order, and others at once", "[rdm]") {
    const auto admit = [&](Kind kind, std::uint32_t number) {
        const Header header{kind, 0, 0, number};
        return channel.admit(header, packet(header));
    };
    CHECK_FALSE(admit(Kind::credit, 2));
    CHECK_FALSE(admit(Kind::message, 1));
    CHECK(admit(Kind::ping, 0));
    CHECK(channel.next_early().empty());
    CHECK_FALSE(channel.takes_quickly());
    CHECK(admit(Kind::message, 0));
    CHECK(header_of(channel.next_early()).number == 1);
    CHECK(header_of(channel.next_early()).number == 2);
    CHECK(channel.next_early().empty());
    CHECK_FALSE(channel.needs_draining());
    CHECK(admit(Kind::message, 3));
}

TEST_CASE_METHOD(ChannelRig, "replies wait for room, in order, and requests wait behind them", "[rdm]") {
    link.full = true;
    channel.reply(wire::Answer{5});
    link.full = false;
    channel.reply(wire::Done{PoolId{6}}, Status::remote_access);
    CHECK(link.sent.empty());
    CHECK_FALSE(channel.can_send());
    CHECK(channel.flush());
    CHECK(link.sent == Packets{packet(Header{Kind::answer}, wire::Answer{5}),
                               packet(Header{Kind::done, 0, FI_SRD_STATUS_REMOTE_ACCESS}, PoolId{6})});
    CHECK(channel.can_send());
    CHECK(channel.next_number() == 1);
}

TEST_CASE_METHOD(ChannelRig, "credit goes back in steps, but not while it is held", "[rdm]") {
    channel.hold_credit();
    channel.take_next(Credit::step - Credit::cost(0));
    CHECK(channel.flush());
    CHECK(link.sent.empty());
    channel.release_credit();
    CHECK_FALSE(context.awake.empty());
    CHECK(channel.flush());
    CHECK(link.sent == Packets{packet(Header{Kind::credit})});
}

TEST_CASE_METHOD(Rig, "a window widens to fill its path, within the limits for a peer and for all", "[rdm]") {
    // In steps, after the peer has used a great deal.
    const auto window_of = [&](Channel& channel) {
        link.sent.clear();
        for (int step = 0; step < 200; ++step) {
            channel.take_next(Credit::step - Credit::cost(0));
            REQUIRE(channel.flush());
        }
        return Credit::limit + (link.sent.size() - 200) * Credit::step;
    };
    std::deque<Channel> channels;
    const auto next_window = [&] { return window_of(channels.emplace_back(context, peer, link)); };
    CHECK(next_window() == Credit::limit);
    link.capacity_of_path = 10 * MiB;
    CHECK(next_window() == 10 * MiB);
    link.capacity_of_path = SIZE_MAX;
    for (int count = 0; count < 4; ++count) CHECK(next_window() == Credit::widest);
    CHECK(next_window() == 14 * MiB);
    CHECK(next_window() == Credit::limit);
    channels.clear();
    CHECK(next_window() == Credit::widest);
}

TEST_CASE("a peer cannot widen our window without end", "[rdm]") {
    Credit credit;
    for (std::size_t window = Credit::limit; window < Credit::widest; window += Credit::step)
        credit.on_widened();
    CHECK_THROWS_AS(credit.on_widened(), wire::Violation);
    CHECK_THROWS_AS(credit.refund(), wire::Violation);
}

TEST_CASE_METHOD(ChannelRig, "a peer lives by its own packets, not by what its device takes", "[rdm]") {
    Liveness liveness;
    bool depend = true, dies = false;
    std::function<void()> meanwhile = [] {};
    Status expected = Status::unresponsive;
    SECTION("it was never reached") {
        dies = true;
        expected = Status::unreachable;
    }
    SECTION("nothing waits for it") { depend = false; }
    SECTION("it answers pings") {
        liveness.on_advance();
        meanwhile = [&] {
            if (link.acknowledged < link.sent.size()) liveness.on_heard();
            link.acknowledge_all();
        };
    }
    SECTION("its device acknowledges while it is stopped") {
        dies = true;
        meanwhile = [&] {
            link.acknowledge_all();
            liveness.on_advance();
        };
    }
    SECTION("the ping waits behind packets that are moving") {
        link.full = GENERATE(false, true);
        meanwhile = [&] { liveness.on_advance(); };
    }
    Duration waited{};
    for (; waited < 3 * settings.timeout && !channel.failed(); waited += Liveness::tick_interval(settings)) {
        meanwhile();
        liveness.tick(channel, depend);
    }
    CHECK(channel.failure() == (dies ? expected : Status::ok));
    CHECK((dies ? waited - settings.timeout : 0s) <= 2 * Liveness::tick_interval(settings));
}

}  // namespace
}  // namespace srd::rdm
