// The part of the contract that keeps a packet which its sender takes for delivered: refusals, and seal().
#include <random>

#include "device/devices.hpp"

namespace srd::test {
namespace {

// Sends an End's numbered packets, and keeps track of those that its link has said are delivered.
class Ledger {
public:
    explicit Ledger(End& end) : end_(end) {}

    // False if the link has no room.
    bool begin_packet() {
        const std::size_t size = End::size_of(end_.sent);
        room_ = end_.failure ? MutableBytes() : end_.link->reserve(size, size);
        return !room_.empty();
    }
    void end_packet() {
        const std::size_t size = room_.size();
        put(room_, end_.sent);
        std::memset(room_.data(), static_cast<int>(end_.sent), room_.size());
        if (end_.link->commit(size) == Handover::done)
            delivered_.push_back(end_.sent);
        else
            staged_.emplace_back(end_.sent, end_.link->take_ticket(Urgency::prompt));
        ++end_.sent;
        end_.link->ring_doorbell();
    }
    void send(unsigned count) {
        for (; count > 0 && begin_packet(); --count) end_packet();
    }

    const Numbers& delivered() {
        for (; !end_.failure && !staged_.empty() && end_.link->delivered(staged_.front().second);
             staged_.pop_front())
            delivered_.push_back(staged_.front().first);
        return delivered_;
    }
    Numbers lost_on_the_way_to(const End& receiver) const {
        Numbers lost = delivered_;
        std::erase_if(lost, [&](auto number) { return std::ranges::count(receiver.received, number) == 1; });
        return lost;
    }

private:
    End& end_;
    MutableBytes room_;
    Numbers delivered_;
    std::deque<std::pair<std::uint32_t, Ticket>> staged_;
};

// As a session does: once in each poll of that node alone.
bool try_to_seal(Node& node, End& end, Duration limit) {
    for (const Time deadline = Clock::now() + limit; Clock::now() < deadline; node.poll()) {
        if (end.failure || end.link->seal()) return true;
        wait_readable(node.queue_pair->descriptor(), Clock::now() + 200us);
    }
    return false;
}

TEST_CASE("packets that are refused now and then all arrive, once", "[contract][no loss]") {
    TWO_NODES_ON_EACH_DEVICE;
    const auto [near, far] = cluster.link(a, b);
    std::mt19937 random(1);
    b.refuses = [&] { return random() % 16 == 0; };
    CHECK(cluster.carry(*near, *far, 300));
    cluster.settle();
    CHECK(far->got_exactly(300));
    CHECK_FALSE(near->failure);
    b.refuses = [] { return false; };
}

TEST_CASE("a sleeping queue pair offers a refused packet again, calmly, and serves its other links",
          "[contract][no loss]") {
    TWO_NODES_ON_EACH_DEVICE;
    End& far = *cluster.link(a, b).second;
    const auto [other, others_far] = cluster.link(cluster.add(), b);
    unsigned offers = 0, turns = 0;
    b.refuses = [&] { return ++offers == 0; };
    far.refusing = true;
    REQUIRE(a.ends[0].send_up_to(1));
    const Time start = Clock::now();
    REQUIRE(cluster.run_until([&] { return ++turns > 0 && offers >= 20; }, 5s));
    CHECK(turns < 20 + (Clock::now() - start) / 100us);
    CHECK(Clock::now() - start > 1ms);

    CHECK(cluster.carry(*other, *others_far, 300));
    CHECK(far.received.empty());
    far.refusing = false;
    CHECK(cluster.carry(a.ends[0], far, 1));
    b.refuses = [] { return false; };
}

TEST_CASE("a link does not fail while it has refused packets that its peer took for delivered",
          "[contract][no loss]") {
    TWO_NODES_ON_EACH_DEVICE;
    End& far = *cluster.link(a, b).second;
    Ledger sender(a.ends[0]);
    far.refusing = true;
    sender.send(10);
    cluster.run_until([&] { return sender.delivered().size() == 10; }, 20ms);
    if (GENERATE(false, true))
        a.queue_pair->say_goodbye();
    else
        a.ends[0].link->close();
    unsigned turns = 0;
    const Time start = Clock::now();
    cluster.run_until([&] { return ++turns == 0; }, 20ms);
    CHECK(turns < 20 + (Clock::now() - start) / 100us);

    far.refusing = false;
    REQUIRE(cluster.run_until([&] { return far.failure.has_value(); }));
    CHECK(sender.lost_on_the_way_to(far).empty());
}

TEST_CASE("a sender that was stopped takes nothing for delivered that a sealed link did not raise",
          "[contract][no loss]") {
    TWO_NODES_ON_EACH_DEVICE;
    if (on_efa()) b.settings.timeout = 200ms;  // a seal takes half of it
    const bool stops_inside_a_packet = GENERATE(false, true), closes_at_once = GENERATE(false, true);
    CAPTURE(stops_inside_a_packet, closes_at_once);
    End &far = *cluster.link(a, b).second, &near = a.ends[0];
    Ledger sender(near);
    sender.send(5);
    REQUIRE(cluster.run_until([&] { return sender.delivered().size() == 5; }));
    sender.send(5);
    if (stops_inside_a_packet) REQUIRE(sender.begin_packet());

    REQUIRE(try_to_seal(b, far, 20s));
    REQUIRE_FALSE(far.failure);
    const End sealed = far;  // the protocol drops what comes later
    if (closes_at_once) far.link->close();

    if (stops_inside_a_packet) sender.end_packet();
    sender.send(5);
    const auto ended = [&] { return sender.delivered().size() == near.sent || near.failure; };
    if (!closes_at_once) {
        cluster.run_until(ended, 10ms);
        far.link->close();
    }
    REQUIRE(cluster.run_until(ended));
    CHECK(sender.lost_on_the_way_to(sealed).empty());
}

TEST_CASE("a seal waits for refused packets that the peer takes for delivered", "[contract][no loss]") {
    TWO_NODES_ON_EACH_DEVICE;
    if (on_efa()) b.settings.timeout = 200ms;  // a seal takes half of it
    End& far = *cluster.link(a, b).second;
    Ledger sender(a.ends[0]);
    far.refusing = true;
    sender.send(10);
    cluster.run_until([&] { return sender.delivered().size() == 10; }, 20ms);
    if (!try_to_seal(b, far, 30ms)) {
        far.refusing = false;
        REQUIRE(try_to_seal(b, far, 20s));
    }
    const End sealed = far;
    far.link->close();
    REQUIRE(cluster.run_until([&] { return sender.delivered().size() > 10 || a.ends[0].failure; }));
    CHECK(sender.lost_on_the_way_to(sealed).empty());
}

}  // namespace
}  // namespace srd::test
