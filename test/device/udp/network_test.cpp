// The UDP queue pair on a simulated network, and the real socket.
#include <netinet/ip.h>

#include <set>

#include "device/udp/pair.hpp"
#include "device/udp/socket.hpp"

namespace srd::test {
namespace {

TEST_CASE("every packet arrives exactly once, whatever the loss", "[udp]") {
    constexpr std::uint32_t count = 1500;
    const double loss = GENERATE(0.01, 0.05, 0.2);
    const int seed = GENERATE(range(1, 7));
    CAPTURE(loss, seed);
    Pair pair(seed);
    pair.network.conditions = {.loss = loss, .duplication = 0.05, .reordering = 0.1};
    End& forth = pair.a.connect(pair.b.address());
    End& back = pair.b.connect(pair.a.address());
    REQUIRE(pair.run_until([&] {
        const bool sent_forth = forth.send_up_to(count), sent_back = back.send_up_to(count);
        return sent_forth && sent_back && pair.a.queue_pair->drained() && pair.b.queue_pair->drained();
    }));
    CHECK(forth.got_exactly(count));
    CHECK(back.got_exactly(count));
    CHECK(pair.a.stats.udp_resends > 0);
    CHECK(pair.b.stats.udp_duplicates > 0);
    CHECK(pair.b.stats.udp_bad_datagrams == 0);
}

TEST_CASE_METHOD(Pair, "a clean path needs no resend, and goes quiet", "[udp]") {
    REQUIRE(deliver(establish(), 3000));
    run_for(1ms);
    CHECK(a.stats.udp_resends == 0);
    // Each wakes once more, to give memory back.
    for (Node* node : {&a, &b}) CHECK(node->queue_pair->arm() > network.now() + 900ms);
    run_for(1s);
    CHECK(a.queue_pair->arm() == never);
    CHECK(b.queue_pair->arm() == never);
}

TEST_CASE_METHOD(Pair, "a sender backs off from a slow port with a short queue", "[udp]") {
    network.conditions.queue_bytes = 64 * KiB;
    network.routes[0].time_per_byte = 8ns;
    REQUIRE(deliver(establish(), 10'000));
    CHECK(b.ends.at(0).got_exactly(10'000));
    CHECK(network.overflows > 0);
    CHECK(a.stats.udp_resends < 300);
}

TEST_CASE_METHOD(Pair, "random loss does not pin the window on a long path", "[udp]") {
    network.conditions.delay = 10ms;
    End& end = establish();
    network.conditions.loss = 0.03;
    const Time start = network.now();
    REQUIRE(deliver(end, 20'000));
    // The initial window would need 200 round trips.
    CHECK((network.now() - start) / 20ms < 70);
}

TEST_CASE_METHOD(Pair, "an endpoint that waits for many peers probes each more rarely", "[udp]") {
    std::size_t sent = 0;
    network.tap = [&](const Datagram&) { ++sent; };
    const auto probes_for_each = [&](std::uint16_t peers) {
        sent = 0;
        for (std::uint16_t peer = 0; peer < peers; ++peer) a.connect(loopback_address(100 + peer));
        run_for(2 * a.settings.timeout);
        return sent / peers;
    };
    const std::size_t alone = probes_for_each(1), in_a_crowd = probes_for_each(64);
    CHECK(in_a_crowd < alone / 2);
    CHECK(in_a_crowd >= 8);
}

TEST_CASE_METHOD(Pair, "knocks are not answered, and keep to a pace", "[udp]") {
    End& end = establish();
    run_for(1ms);
    std::size_t sent = 0;
    network.tap = [&](const Datagram&) { ++sent; };
    end.link->knock();
    run_for(1s);
    CHECK(sent == 1);
    for (int count = 0; count < 10'000; ++count) end.link->knock();
    CHECK(sent > 100);
    CHECK(sent < 300);
}

TEST_CASE_METHOD(Pair, "datagrams keep to the smaller of the two routes", "[udp]") {
    b.queue_pair = network.open(b.context(), loopback_address(2), 1300);
    std::size_t largest = 0;
    network.tap = [&](const Datagram& datagram) { largest = std::max(largest, datagram.size()); };
    REQUIRE(deliver(establish(), 100));
    CHECK(largest == 1300);
}

TEST_CASE_METHOD(Pair, "silence is status 15 from a stranger and 13 from a known peer", "[udp]") {
    const bool known = GENERATE(false, true);
    network.conditions.partitioned = !known;
    End& end = known ? establish() : a.connect(b.address());
    network.conditions.partitioned = true;
    end.send_up_to(2);
    run_for(a.settings.timeout - 1ms);
    CHECK_FALSE(end.failure);
    run_for(1s);
    CHECK(end.failure == (known ? Status::unresponsive : Status::unreachable));

    network.conditions.partitioned = false;
    establish();
    CHECK(b.ends.back().got_exactly(1));
}

TEST_CASE_METHOD(Pair, "a probe gets through to a socket that holds one datagram", "[udp]") {
    End& end = establish();
    run_for(1ms);
    Time full_until = network.now() + 10us;
    network.tap = [&](Datagram& datagram) {
        if (network.now() < std::exchange(full_until, network.now() + 1us)) datagram.clear();
    };
    CHECK(deliver(end, 2));
    CHECK_FALSE(end.failure);
    CHECK(b.ends.at(0).got_exactly(2));
}

TEST_CASE_METHOD(Pair, "with no time-out a link outlasts any partition", "[udp]") {
    a.settings.timeout = 0s;
    End& end = establish();
    network.conditions.partitioned = true;
    end.send_up_to(10);
    run_for(5min);
    network.conditions.partitioned = false;
    REQUIRE(deliver(end, 10));
    CHECK(b.ends.at(0).got_exactly(10));
}

TEST_CASE_METHOD(Pair, "a peer that restarts at the same place is a new peer", "[udp]") {
    End& old = establish();
    run_for(1ms);
    restart(b);
    SECTION("when we speak first") { old.send_up_to(2); }
    SECTION("when it speaks first") { b.connect(a.address()); }
    SECTION("when we reach its successor") { a.connect(b.address()); }
    run_for(10ms);
    CHECK(old.failure == Status::remote_abort);
    End& stale = a.connect(old.peer);
    run_for(10ms);
    CHECK(stale.failure == Status::no_destination);
    establish();
    CHECK(b.ends.back().got_exactly(1));
}

TEST_CASE_METHOD(Pair, "a late hello from before a restart leaves the new link alone", "[udp]") {
    Datagram hello;
    capture(hello);
    establish();
    restart(a);
    establish();
    const End& fresh = b.ends.back();
    network.inject(a.address().place(), b.address().place(), hello);
    run_for(10ms);
    CHECK_FALSE(fresh.failure);
}

TEST_CASE_METHOD(Pair, "short, corrupt and foreign datagrams are dropped and counted", "[udp]") {
    End& end = establish();
    Datagram bad;
    capture(bad);
    network.conditions.partitioned = true;
    end.send_up_to(2);
    a.poll();
    network.conditions.partitioned = false;
    REQUIRE(bad.size() > sizeof(udp::UdpHeader));

    const auto flip = [&](std::size_t offset) { bad[offset] ^= std::byte{0x40}; };
    const auto add = [&](std::size_t offset, std::uint32_t amount) {
        Bytes field = Bytes(bad).subspan(offset);
        MutableBytes output = MutableBytes(bad).subspan(offset);
        put(output, take<std::uint32_t>(field).value_or(0) + amount);
    };
    SECTION("half a header") { bad.resize(sizeof(udp::UdpHeader) / 2); }
    SECTION("a frame cut short") { bad.pop_back(); }
    SECTION("too long") { bad.resize(udp::max_datagram_size + 1); }
    SECTION("an ack of what was never sent") { add(offsetof(udp::UdpHeader, ack), 1); }
    SECTION("a piece of nothing") {
        bad[offsetof(udp::UdpHeader, kind)] = static_cast<std::byte>(udp::UdpKind::piece);
    }
    SECTION("another version") {
        flip(offsetof(udp::UdpHeader, version));
        flip(offsetof(udp::UdpHeader, from));
    }
    SECTION("an unknown kind") { flip(offsetof(udp::UdpHeader, kind)); }
    SECTION("to another link") { flip(offsetof(udp::UdpHeader, to)); }
    SECTION("from another link") { flip(offsetof(udp::UdpHeader, from)); }
    SECTION("far ahead") { add(offsetof(udp::UdpHeader, sequence), udp::max_span); }
    SECTION("a hello cut short") {
        bad[offsetof(udp::UdpHeader, kind)] = static_cast<std::byte>(udp::UdpKind::hello);
        bad.resize(sizeof(udp::UdpHeader) + 8);
    }
    network.inject(a.address().place(), b.address().place(), bad);
    b.poll();
    CHECK(b.stats.udp_bad_datagrams == 1);
    CHECK(b.ends.at(0).got_exactly(1));
    REQUIRE(deliver(end, 10));
    CHECK(b.ends.at(0).got_exactly(10));
}

// What is written to standard error meanwhile.
std::string told_during(const std::function<void()>& action) {
    const Descriptor file(::memfd_create("stderr", MFD_CLOEXEC)), saved(::dup(STDERR_FILENO));
    ::dup2(file.get(), STDERR_FILENO);
    action();
    ::dup2(saved.get(), STDERR_FILENO);
    std::string text(::lseek(file.get(), 0, SEEK_END), '\0');
    CHECK(::pread(file.get(), text.data(), text.size(), 0) == std::ssize(text));
    return text;
}

std::string mismatch_line(int port, int theirs, const char* what, int ours) {
    return concat("srd: the peer at 127.0.0.1:", port, " has version ", theirs, " of the ", what,
                  " and we have version ", ours, "; use the same srd release on both sides\n");
}

TEST_CASE_METHOD(Pair, "a hello of version 1 gets status 18, and the user hears both versions", "[udp]") {
    struct {
        udp::UdpHeader header{.version = 1, .kind = udp::UdpKind{1}, .from = udp::ConnectionId{5}};
        std::array<std::byte, 80> greeting{};
    } hello;
    const bool knows_us = GENERATE(true, false);
    MutableBytes greeting = hello.greeting;
    put(greeting, a.address());
    put(greeting, b.address().qkey + !knows_us);
    std::vector<Datagram> answers;
    network.tap = [&](const Datagram& datagram) { answers.push_back(datagram); };
    const std::string told = told_during([&] {
        for (int count = 0; count < 2; ++count)
            network.inject(a.address().place(), b.address().place(), bytes_of(hello));
        run_for(1ms);
    });
    CHECK(told == (knows_us ? mismatch_line(1, 1, "UDP format", 2) : ""));
    CHECK(b.ends.empty());

    // All that version 1 asks of a reset.
    REQUIRE(answers.size() == 2);
    const udp::UdpHeader reset = header_of(answers[0]);
    CHECK(answers[0].size() == 20);
    CHECK(reset.kind == udp::UdpKind{0});
    CHECK((reset.to == hello.header.from && reset.from == udp::ConnectionId::none));
    CHECK(reset.sequence == 18);
}

TEST_CASE_METHOD(Pair, "a refusal by version 1 is status 18, and the user hears both versions", "[udp]") {
    network.conditions.partitioned = true;
    Datagram hello;
    capture(hello);
    const End& end = a.connect(b.address());
    REQUIRE(header_of(hello).version != 1);
    const udp::UdpHeader reset{
        .version = 1, .kind = udp::UdpKind{0}, .to = header_of(hello).from, .sequence = 18};
    network.inject(b.address().place(), a.address().place(), bytes_of(reset));
    CHECK(told_during([&] { a.poll(); }) == mismatch_line(2, 1, "UDP format", 2));
    CHECK(end.failure == Status::feature_mismatch);
}

TEST_CASE_METHOD(Pair, "another version of the protocol is status 18, and both users hear", "[udp]") {
    QueuePairContext newer = b.context();
    newer.protocol_version = 9;
    b.queue_pair = network.open(newer, b.address());
    const End& end = a.connect(b.address());
    CHECK(told_during([&] { run_for(1ms); }) ==
          mismatch_line(1, 0, "protocol", 9) + mismatch_line(2, 9, "protocol", 0));
    CHECK(end.failure == Status::feature_mismatch);
    CHECK(b.ends.empty());
}

TEST_CASE_METHOD(Pair, "a link needs the same job key on both sides", "[udp]") {
    const auto key = [](std::string_view text) { return JobKey(std::as_bytes(std::span(text))); };
    const auto [ours, theirs] = GENERATE(table<std::string, std::string>(
        {{"sesame", "sesame"}, {"sesame", "barley"}, {"sesame", ""}, {"", "sesame"}}));
    a.settings.job_key = key(ours);
    b.settings.job_key = key(theirs);
    restart(a);
    restart(b);
    const End& end = a.connect(b.address());
    run_for(1ms);
    CHECK(end.failure == (ours == theirs ? std::nullopt : std::optional(Status::wrong_job_key)));
    CHECK(b.ends.size() == (ours == theirs ? 1 : 0));
    CHECK(b.stats.wrong_job_keys == (ours == theirs ? 0 : 1));
}

TEST_CASE_METHOD(Pair, "a refusal of a source port that has never got through does not end a link", "[udp]") {
    Datagram sent;
    End& end = establish();
    capture(sent);
    REQUIRE(deliver(end, 2));
    Bytes rest = sent;
    udp::UdpHeader header = take<udp::UdpHeader>(rest).value_or(udp::UdpHeader{});
    const auto refuse_path = [&](udp::PathIndex path) {
        header.set_path(path);
        network.refuse(a.address().place(), b.address().place(), bytes_of(header));
        run_for(10ms);
    };
    refuse_path(5);
    REQUIRE_FALSE(end.failure);
    CHECK(deliver(end, 3));
    refuse_path(0);
    CHECK(end.failure == Status::no_destination);
}

TEST_CASE_METHOD(Pair, "a welcome that does not prove the job key is refused", "[udp]") {
    network.tap = [](Datagram& datagram) {
        if (kind_of(datagram) == udp::UdpKind::welcome) datagram.back() ^= std::byte{1};
    };
    const End& end = a.connect(b.address());
    run_for(1ms);
    CHECK(end.failure == Status::wrong_job_key);
    CHECK(b.ends.empty());
}

TEST_CASE_METHOD(Pair, "a hello from elsewhere gets a short answer and no state", "[udp]") {
    std::vector<Datagram> sent;
    network.tap = [&](const Datagram& datagram) { sent.push_back(datagram); };
    establish();
    run_for(1ms);
    // The first answers no challenge, and the second one that was sent to another place.
    const Datagram hello = sent.at(GENERATE(0, 2));
    REQUIRE(kind_of(hello) == udp::UdpKind::hello);
    sent.clear();
    network.inject(loopback_address(3).place(), b.address().place(), hello);
    run_for(1s);
    REQUIRE(sent.size() == 1);
    CHECK(kind_of(sent[0]) == udp::UdpKind::challenge);
    CHECK(sent[0].size() < hello.size());
    CHECK(b.queue_pair->arm() == never);
}

TEST_CASE_METHOD(Pair, "replaying all that a closed link sent delivers nothing", "[udp]") {
    std::vector<Datagram> sent;
    network.tap = [&](const Datagram& datagram) { sent.push_back(datagram); };
    End& old = establish();
    old.link->close();
    run_for(1ms);
    network.tap = {};
    End& fresh = GENERATE(false, true) ? establish() : b.connect(a.address());
    for (const Datagram& datagram : sent) network.inject(a.address().place(), b.address().place(), datagram);
    REQUIRE(
        run_until([&] { return fresh.send_up_to(5) && a.queue_pair->drained() && b.queue_pair->drained(); }));
    run_for(1s);
    CHECK_FALSE(fresh.failure);
    CHECK(b.ends.size() == 2);
    CHECK(b.ends.at(0).got_exactly(1));
    CHECK(b.stats.udp_bad_datagrams > 0);
}

TEST_CASE_METHOD(Pair, "a peer that claims another's place does not unseat it", "[udp]") {
    End& end = establish();
    Node impostor;
    impostor.queue_pair = network.open(impostor.context(), loopback_address(3));
    const Greeter liar(impostor.context(), loopback_address(a.address().qpn, 99), "UDP", udp::wire_version);
    network.tap = [&](Datagram& datagram) {
        Bytes body = datagram;
        const auto header = take<udp::UdpHeader>(body).value_or(udp::UdpHeader{});
        if (header.kind != udp::UdpKind::hello) return;
        const udp::Terms terms =
            udp::UdpGreeting::parse(header, body).value_or(udp::UdpGreeting{}).parameters;
        MutableBytes output = MutableBytes(datagram).subspan(sizeof header);
        put(output, liar.sign(GreetingKind::hello, b.address(), terms, bytes_of(header.from)));
    };
    impostor.connect(b.address());
    REQUIRE(run_until([&] { return impostor.poll(), b.ends.size() == 2; }, 1s));
    CHECK_FALSE(b.ends.at(0).failure);
    CHECK(deliver(end, 10));
}

TEST_CASE_METHOD(Pair, "a link narrows for a black hole, and widens when it has gone", "[udp]") {
    a.queue_pair = network.open(a.context(), loopback_address(1), udp::max_datagram_size);
    b.queue_pair = network.open(b.context(), loopback_address(2), udp::max_datagram_size);
    End& end = establish();
    const auto [hole, narrowed] = GENERATE(table<std::size_t, std::size_t>({{1472, 1452}, {1252, 1222}}));
    network.tap = [hole = hole](Datagram& datagram) {
        if (datagram.size() > hole) datagram.clear();
    };
    REQUIRE(deliver(end, 3000));
    CHECK(end.link->abilities().packet_size == narrowed - udp::packet_overhead);
    CHECK(a.stats.udp_mtu_reductions == 1);

    network.tap = {};
    run_for(1s);
    REQUIRE(deliver(end, 4000));
    CHECK(end.link->abilities().packet_size == udp::max_datagram_size - udp::packet_overhead);
    CHECK(b.ends.at(0).got_exactly(4000));
}

struct Sizes final : udp::DatagramEvents {
    void on_datagram(const udp::Route&, Bytes datagram, udp::Congestion) override {
        seen.push_back(datagram.size());
    }
    void on_trouble(const udp::Route&, Bytes, Trouble) override {}
    std::vector<std::size_t> seen;
};

// The kernel refuses a batch of too many segments as it does one that a shrunken MTU no longer takes.
TEST_CASE("a socket keeps datagrams apart, with offload, without it, and when it is refused", "[udp]") {
    using udp::Socket;
    const Socket::Offload offload =
        GENERATE(as<bool>{}, 0, 1) ? Socket::working_offload() : Socket::Offload::off;
    const std::size_t whole = GENERATE(3, 140);
    Socket from(Place{ipv4_loopback}, {}, offload), to(Place{ipv4_loopback}, {}, offload);
    std::vector<std::size_t> expected(whole, 100);
    expected.push_back(30);
    REQUIRE(from.send(to.place(), 0, {Datagram(whole * 100 + 30), 100}) != Socket::Sent::not_now);

    Sizes sizes;
    for (const Time deadline = Clock::now() + 10s; sizes.seen.size() <= whole && Clock::now() < deadline;) {
        wait_readable(to.descriptor(), deadline);
        to.receive(sizes, true);
    }
    std::sort(sizes.seen.rbegin(), sizes.seen.rend());
    CHECK(sizes.seen == expected);
}

TEST_CASE("a socket reports congestion marks, and sends each path from a port of its own", "[udp]") {
    struct Arrivals final : udp::DatagramEvents {
        void on_datagram(const udp::Route& from, Bytes, udp::Congestion congestion) override {
            ports.insert(from.qpn);
            marked += congestion == udp::Congestion::marked;
            ++count;
        }
        void on_trouble(const udp::Route&, Bytes, Trouble) override {}
        std::set<std::uint16_t> ports;
        int marked = 0, count = 0;
    } arrivals;
    udp::Socket from(Place{ipv4_loopback}, {}, udp::Socket::Offload::off);
    udp::Socket to(Place{ipv4_loopback}, {}, udp::Socket::working_offload());
    int sent = 0;
    const auto send = [&](udp::PathIndex path) {
        from.send(to.place(), path, {Datagram(30)});
        ++sent;
        for (const Time deadline = Clock::now() + 10s; arrivals.count < sent && Clock::now() < deadline;)
            to.receive(arrivals, true);
    };
    // Enough on one path for its socket to be connected.
    for (int count = 0; count < 40; ++count) send(1);
    for (udp::PathIndex path = 0; path < 4; ++path) send(path);
    CHECK(arrivals.ports.size() == 4);
    CHECK(arrivals.marked == 0);

    const int mark = IPTOS_ECN_CE;
    REQUIRE(::setsockopt(from.descriptor(), SOL_IP, IP_TOS, &mark, sizeof mark) == 0);
    send(0);
    CHECK(arrivals.marked == 1);
    CHECK(arrivals.count == sent);
}

}  // namespace
}  // namespace srd::test
