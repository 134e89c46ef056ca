// UDP links whose receiver lacks memory, or has stopped taking packets.
#include "device/udp/pair.hpp"

namespace srd::test {
namespace {

// Tells which packets of a stream their sender may take for delivered.
class Tickets {
public:
    explicit Tickets(End& end) : end_(end) {}

    bool send_up_to(std::uint32_t total) {
        const bool all = end_.send_up_to(total);
        if (pending_.empty() || pending_.back().second != end_.sent)
            pending_.emplace_back(end_.link->take_ticket(Urgency::relaxed), end_.sent);
        return all;
    }
    std::uint32_t delivered() {
        for (; !pending_.empty() && end_.link->delivered(pending_.front().first); pending_.pop_front())
            delivered_ = pending_.front().second;
        return delivered_;
    }

private:
    End& end_;
    std::deque<std::pair<Ticket, std::uint32_t>> pending_;
    std::uint32_t delivered_ = 0;
};

TEST_CASE("refused packets arrive exactly once, from shared datagrams and from pieces", "[udp]") {
    constexpr std::uint32_t count = 600;
    const bool in_pieces = GENERATE(false, true);
    const double loss = GENERATE(0.0, 0.1);
    const double refusals = GENERATE(0.05, 0.5);
    CAPTURE(in_pieces, loss, refusals);
    Pair pair;
    for (Node* node : {&pair.a, &pair.b})
        node->queue_pair = pair.network.open(node->context(), node->address(), udp::max_datagram_size);
    End& end = pair.establish();
    const End& far = pair.b.ends.at(0);
    pair.network.conditions = {.loss = loss, .duplication = loss, .reordering = loss};
    std::size_t pieces = 0;
    pair.network.tap = [&](Datagram& datagram) {
        pieces += kind_of(datagram) == udp::UdpKind::piece;
        if (in_pieces && datagram.size() > udp::min_datagram_size) datagram.clear();
    };
    Dice dice(1);
    pair.b.refuses = [&] { return dice.chance(refusals); };

    Tickets tickets(end);
    REQUIRE(pair.run_until([&] {
        return end.failure || (tickets.send_up_to(count) && tickets.delivered() == count) ||
               tickets.delivered() > far.received.size();
    }));
    CHECK_FALSE(end.failure);
    CHECK(far.got_exactly(count));
    CHECK(pair.b.stats.udp_packets_received == count);
    if (in_pieces) CHECK(pieces > 0);
}

TEST_CASE_METHOD(Pair, "a sender is held back for as long as its peer lives and has no memory", "[udp]") {
    a.settings.timeout = 100ms;
    End& end = establish();
    std::size_t sent = 0, pieces = 0;
    network.tap = [&](const Datagram& datagram) {
        ++sent;
        pieces += kind_of(datagram) == udp::UdpKind::piece;
    };
    b.refuses = [] { return true; };
    end.send_up_to(50);
    const Ticket ticket = end.link->take_ticket(Urgency::prompt);
    run_for(1s);
    REQUIRE_FALSE(end.failure);
    CHECK_FALSE(end.link->delivered(ticket));
    CHECK(end.signs_of_life > 100);
    CHECK(sent < 2000);
    CHECK(pieces == 0);  // they would take more memory

    SECTION("and goes on soon after it has some") {
        b.refuses = [] { return false; };
        run_for(5ms);
        CHECK(end.link->delivered(ticket));
        CHECK(b.ends.at(0).got_exactly(50));
    }
    SECTION("and no longer") {
        network.conditions.partitioned = true;
        run_for(2 * a.settings.timeout);
        CHECK(end.failure == Status::unresponsive);
    }
}

// The protocol needs memory to keep a packet that is early, and often none for the one that is next.
TEST_CASE_METHOD(Pair, "a datagram that was half taken does not keep out an earlier one", "[udp]") {
    End& end = establish();
    const End& far = b.ends.at(0);
    const auto send_pair = [&] {
        for (int count = 0; count < 2; ++count) {
            MutableBytes room = end.link->reserve(1, 1);
            put(room, std::byte{});
            end.link->commit(1);
        }
        a.poll();
    };
    network.conditions.partitioned = true;
    send_pair();
    network.conditions.partitioned = false;
    send_pair();

    const auto second = static_cast<std::uint32_t>(udp::first_sequence + 2);
    bool early = true;
    network.tap = [&](const Datagram& datagram) {
        if (kind_of(datagram) == udp::UdpKind::data) early = header_of(datagram).sequence == second;
    };
    b.refuses = [&] { return early && far.received.size() >= 2 && far.received.size() < 4; };
    CHECK(run_until([&] { return a.queue_pair->drained(); }, 1s));
    CHECK(far.received.size() == 5);
}

TEST_CASE_METHOD(Pair, "a sealed link acknowledges nothing more, and still sends", "[udp]") {
    End& end = establish();
    End& far = b.ends.at(0);
    REQUIRE(far.link->seal());
    end.send_up_to(5);
    const Ticket ticket = end.link->take_ticket(Urgency::prompt);
    far.send_up_to(5);
    run_for(10ms);
    CHECK(far.got_exactly(1));
    CHECK(end.got_exactly(5));
    CHECK_FALSE(end.link->delivered(ticket));
    far.link->close();
    run_for(1ms);
    CHECK(end.failure == Status::remote_abort);
}

}  // namespace
}  // namespace srd::test
