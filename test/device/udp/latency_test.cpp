// What shortens the way from a datagram to its reply, and that none of it loses anything.
#include "device/udp/pair.hpp"
#include "device/udp/reply_habit.hpp"
#include "device/udp/socket.hpp"

namespace srd::test {
namespace {

// Real sockets, of which `peer` has been in a ping-pong with `socket` for long enough to get an inlet.
struct BusyPeer final : udp::DatagramEvents {
    BusyPeer() {
        while (sent < 200) {
            send(peer, 30);
            receive_all();
        }
    }
    void on_datagram(const udp::Route&, Bytes datagram, udp::Congestion) override {
        received.push_back(take<std::uint32_t>(datagram).value_or(UINT32_MAX));
    }
    void on_trouble(const udp::Route&, Bytes, Trouble) override {}

    void send(udp::Socket& from, std::size_t size) {
        Datagram datagram(size);
        MutableBytes room = datagram;
        put(room, sent++);
        REQUIRE(from.send(socket.place(), 0, {datagram}) != udp::Socket::Sent::not_now);
    }
    void receive_all() {
        for (const Time deadline = Clock::now() + 10s; received.size() < sent; socket.receive(*this, false))
            REQUIRE(Clock::now() < deadline);
        socket.receive(*this, true);
    }
    bool has_each_once() {
        std::ranges::sort(received);
        return received == first_numbers(sent);
    }

    udp::Socket socket{Place{ipv4_loopback}, {}, udp::Socket::working_offload()};
    udp::Socket peer{Place{ipv4_loopback}, {}, udp::Socket::Offload::off};
    std::uint32_t sent = 0;
    Numbers received;
};

TEST_CASE("a socket that is about to sleep first takes what its inlet holds", "[udp]") {
    BusyPeer rig;
    rig.send(rig.peer, 30);
    REQUIRE_FALSE(rig.socket.use_only_descriptor());
    for (int reads = 0; !rig.socket.use_only_descriptor(); rig.socket.receive(rig, false))
        REQUIRE(++reads < 100);
    rig.send(rig.peer, 30);
    pollfd readable{rig.socket.descriptor(), POLLIN, 0};
    CHECK(::poll(&readable, 1, 10'000) == 1);
    rig.receive_all();
    CHECK(rig.has_each_once());
}

TEST_CASE("an inlet loses neither other peers' datagrams nor long ones", "[udp]") {
    BusyPeer rig;
    udp::Socket other(Place{ipv4_loopback}, {}, udp::Socket::Offload::off);
    const bool from_other = GENERATE(false, true);
    for (int round = 0; round < 500; ++round) {
        rig.send(rig.peer, 30);
        if (round % 100 < 20) from_other ? rig.send(other, 30) : rig.send(rig.peer, 9000);
        rig.receive_all();
    }
    CHECK(rig.has_each_once());
}

TEST_CASE("an inlet lets nobody else have the port", "[udp]") {
    const BusyPeer rig;
    const SocketAddress address(rig.socket.place());
    const Descriptor rival(::socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
    CHECK(::bind(rival.get(), address.get(), address.size()) != 0);
}

TEST_CASE("an ack waits for an answer only from a program that has been giving them at once", "[udp]") {
    udp::ReplyHabit habit;
    Time now{};
    // Says whether the ack waited.
    const auto exchange = [&](Duration thought) {
        const bool waits = habit.on_asked(now += 10us);
        if (!waits || thought > udp::ack_delay) habit.on_ack_sent(waits ? now + thought : now);
        habit.on_data_sent(now += thought);
        return waits;
    };
    const auto waits_in = [&](int exchanges, auto thought) {
        int waits = 0;
        for (int count = 0; count < exchanges; ++count) waits += exchange(thought(count));
        return waits;
    };
    CHECK(waits_in(100, [](int) { return 5ms; }) == 0);
    CHECK(waits_in(100, [](int) { return 1us; }) > 90);
    // Runs that end in a long computation are too short to pay for it.
    CHECK(waits_in(800, [](int count) { return count % 8 == 7 ? 5000us : 1us; }) < 20);
}

TEST_CASE("datagrams wait longer for a poll only while polls keep coming", "[udp]") {
    udp::HoldLimit limit;
    Time now{};
    const auto hold_until_poll_after = [&](Duration time) {
        const Duration allowed = limit.on_held(now) - now;
        limit.on_poll(now += time);
        return allowed;
    };
    CHECK(hold_until_poll_after(100us) == 250us);
    now += 1s;
    CHECK(hold_until_poll_after(100us) < 300us);
    for (int count = 0; count < 1000; ++count) hold_until_poll_after(100us);
    CHECK(hold_until_poll_after(1ms) == 8ms);
    CHECK(hold_until_poll_after(1ms) == 250us);
    CHECK(hold_until_poll_after(1ms) == 250us);
}

TEST_CASE_METHOD(Pair, "while packets flow within the host, the socket is read less often, but is read",
                 "[udp]") {
    network.conditions.delay = 1us;
    End& end = establish();
    run_for(1ms);
    const bool flowing = GENERATE(false, true);
    const auto is_received_after = [&](Duration time) {
        for (const Time then = network.now() + time; network.now() < then;) network.advance(then);
        b.stats.shm_packets_received += flowing;
        b.queue_pair->poll(QueuePair::Depth::quick);
        return b.ends.at(0).received.size() == 2;
    };
    b.poll();
    REQUIRE(end.send_up_to(2));
    a.poll();
    CHECK(is_received_after(3us) == !flowing);
    CHECK(is_received_after(3us));
}

}  // namespace
}  // namespace srd::test
