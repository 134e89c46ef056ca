// The gather send. Memory is made unreadable the moment that its loan ends, so a late read is a crash.
#include <sys/mman.h>

#include "device/udp/open.hpp"
#include "device/udp/pair.hpp"
#include "device/udp/socket.hpp"

namespace srd::test {
namespace {

std::byte byte_at(std::size_t offset) { return static_cast<std::byte>(scramble(offset)); }

// The bytes from `begin` on of a stream. Each packet starts with its offset in that.
class LentBuffer {
public:
    LentBuffer(std::size_t begin, std::size_t size) : pages_(size), begin_(begin), size_(size) {
        for (std::size_t offset = 0; offset < size; ++offset) slice().start[offset] = byte_at(begin + offset);
    }

    Slice slice() const { return Slice::of({pages_.as<std::byte>(), size_}); }

    // False if the link was full first.
    bool lend(Link& link) {
        constexpr std::size_t headers = sizeof(std::uint64_t);
        while (lent_ < size_) {
            MutableBytes room = link.reserve(headers + 1, headers + size_ - lent_);
            if (room.empty()) return false;
            put(room, std::uint64_t{begin_ + lent_});
            link.gather(headers, slice().from(lent_).first(room.size()));
            lent_ += room.size();
        }
        if (!ticket) ticket = link.take_ticket(Urgency::prompt);
        return true;
    }

    void forbid() const {
        if (::mprotect(slice().start, size_, PROT_NONE) != 0) FAIL("mprotect failed");
    }

    std::optional<Ticket> ticket;

private:
    Mapping pages_;
    std::size_t begin_;
    std::size_t size_;
    std::size_t lent_ = 0;
};

// Checks such packets in place of a node.
struct StreamSink final : LinkEvents {
    QueuePairContext context(Node& node) { return {*this, node.settings, node.stats, node.activity}; }

    bool on_accept(Link& link, const Address&) override { return (link.owner = this) != nullptr; }
    bool on_packet(Link&, Bytes packet) override {
        std::uint64_t offset = take<std::uint64_t>(packet).value_or(0);
        for (const std::byte byte : packet) ++(byte == byte_at(offset++) ? good_bytes : bad_bytes);
        return true;
    }
    void on_advance(Link&) override {}
    void on_rdma_done(Link&, PoolId, Status) override {}
    bool on_immediate(Link&, const Immediate&) override { return true; }
    void on_failure(Link&, Status status) override { failure = status; }

    std::size_t good_bytes = 0;
    std::size_t bad_bytes = 0;
    std::optional<Status> failure;
};

struct Lending : Pair {
    explicit Lending(std::uint64_t seed = 1, std::size_t datagram_size = 1472) : Pair(seed) {
        a.queue_pair = network.open(a.context(), loopback_address(1), datagram_size);
        b.queue_pair = network.open(sink.context(b), loopback_address(2), datagram_size);
        end = &a.connect(b.address());
        REQUIRE(run_until([&] { return end->advances > 0; }));
    }

    Link& link() const { return *end->link; }
    void roughen() { network.conditions = {.loss = 0.1, .duplication = 0.05, .reordering = 0.1}; }
    // Leaves datagrams in every state: acknowledged, lost, in flight, unsent and still open.
    void lend_under_loss(LentBuffer& buffer) {
        roughen();
        REQUIRE(run_until([&] { return buffer.lend(link()); }));
        REQUIRE(a.stats.udp_resends > 0);
        REQUIRE_FALSE(link().delivered(link().take_ticket(Urgency::relaxed)));
    }
    void check_arrival(std::size_t size) {
        REQUIRE(run_until([&] { return a.queue_pair->drained(); }));
        CHECK(sink.good_bytes == size);
        CHECK(sink.bad_bytes == 0);
    }

    StreamSink sink;
    End* end = nullptr;
};

TEST_CASE("a link borrows long payloads, and shorter ones on a jumbo path", "[udp]") {
    const bool jumbo = GENERATE(false, true);
    const Lending pair(1, jumbo ? udp::max_datagram_size : 1472);
    const LentBuffer buffer(0, 4 * MiB);
    CHECK(pair.link().borrows(buffer.slice()));
    CHECK(pair.link().borrows(buffer.slice().first(2 * MiB)) == jumbo);
    CHECK(pair.link().borrows(buffer.slice().first(16 * KiB)) == jumbo);
    CHECK_FALSE(pair.link().borrows(buffer.slice().first(4 * KiB)));
}

TEST_CASE("a loan is not read once its ticket is delivered, whatever the path", "[udp]") {
    const int seed = GENERATE(range(1, 4));
    const bool narrows = GENERATE(false, true);
    CAPTURE(seed, narrows);
    Lending pair(seed, narrows ? udp::max_datagram_size : 1472);
    pair.roughen();
    std::size_t pieces = 0;
    pair.network.tap = [&](Datagram& datagram) {
        pieces += kind_of(datagram) == udp::UdpKind::piece;
        if (datagram.size() > 1472) datagram.clear();
    };

    std::deque<LentBuffer> buffers;
    std::size_t total = 0;
    for (std::size_t index = 0; index < 24; ++index) {
        const std::size_t size = std::array<std::size_t, 4>{40'000, 1, 700, 9'000}[index % 4] + index;
        buffers.emplace_back(std::exchange(total, total + size), size);
    }
    std::size_t lent = 0, returned = 0;
    REQUIRE(pair.run_until([&] {
        while (returned < lent && pair.link().delivered(buffers[returned].ticket.value()))
            buffers[returned++].forbid();
        while (lent < buffers.size() && buffers[lent].lend(pair.link())) ++lent;
        return returned == buffers.size();
    }));
    pair.run_for(10ms);
    pair.check_arrival(total);
    CHECK(pair.a.stats.udp_resends > 0);
    if (narrows) CHECK(pieces > 0);
}

TEST_CASE_METHOD(Lending, "a resend reads the lender's memory, and not a copy", "[udp]") {
    LentBuffer buffer(0, 20'000);
    network.conditions.partitioned = true;
    REQUIRE(buffer.lend(link()));
    run_for(1ms);
    buffer.slice().start[10'000] ^= std::byte{1};
    network.conditions.partitioned = false;
    REQUIRE(run_until([&] { return a.queue_pair->drained(); }));
    CHECK(sink.bad_bytes == 1);
}

TEST_CASE("a recalled loan is not read, and still arrives", "[udp]") {
    Lending pair(GENERATE(range(1, 4)));
    LentBuffer buffer(0, 300'000);
    pair.lend_under_loss(buffer);
    CHECK(pair.link().recall(buffer.ticket.value()));
    buffer.forbid();
    pair.check_arrival(300'000);
}

TEST_CASE_METHOD(Lending, "a recall reads nothing that has arrived, nor what was lent later", "[udp]") {
    const std::size_t payload = link().abilities().packet_size - sizeof(std::uint64_t);
    LentBuffer lost(0, payload), arrived(payload, 8 * payload), later(9 * payload, payload);
    run_for(1ms);
    bool first = true;
    network.tap = [&](Datagram& datagram) {
        if (std::exchange(first, false) || (header_of(datagram).flags & udp::UdpHeader::resent))
            datagram.clear();
    };
    REQUIRE((lost.lend(link()) && arrived.lend(link())));
    run_for(1ms);
    REQUIRE(sink.good_bytes == 8 * payload);
    REQUIRE(later.lend(link()));

    arrived.forbid();
    CHECK(link().recall(arrived.ticket.value()));
    lost.forbid();
    later.slice().start[0] ^= std::byte{1};
    network.tap = {};
    REQUIRE(run_until([&] { return a.queue_pair->drained(); }));
    CHECK(sink.good_bytes == 10 * payload - 1);
    CHECK(sink.bad_bytes == 1);
}

TEST_CASE_METHOD(Lending, "a link that has ended reads no loan", "[udp]") {
    LentBuffer buffer(0, 300'000);
    lend_under_loss(buffer);
    const auto await_failure = [&] { REQUIRE(run_until([&] { return end->failure.has_value(); })); };
    SECTION("closed") { link().close(); }
    SECTION("after a goodbye") { a.queue_pair->say_goodbye(); }
    SECTION("the peer has left") {
        b.queue_pair->say_goodbye();
        await_failure();
    }
    SECTION("the peer is silent") {
        network.conditions.partitioned = true;
        await_failure();
        network.conditions.partitioned = false;
    }
    buffer.forbid();
    run_for(1s);
    CHECK(sink.good_bytes < 300'000);
    CHECK(sink.bad_bytes == 0);
}

TEST_CASE("a socket gathers loans, and one that is not mapped fails the link at both ends", "[udp]") {
    // A lone datagram, a train that a doorbell sends, and one that leaves as soon as it is full.
    const std::size_t size = GENERATE(5'000, 30'000, 200'000);
    const bool one_by_one = GENERATE(false, true);
    CAPTURE(size, one_by_one);
    StreamSink sink;
    Node a, b;
    if (one_by_one) a.settings.faults.duplication = 0.5;
    a.queue_pair = udp::open_queue_pair(a.context(), {ipv4_loopback}, ipv4_loopback);
    b.queue_pair = udp::open_queue_pair(sink.context(b), {ipv4_loopback}, ipv4_loopback);
    const auto poll_until = [&](auto done) {
        for (const Time deadline = Clock::now() + 10s; !done(); a.poll(), b.poll()) {
            if (Clock::now() > deadline) return false;
        }
        return true;
    };
    const End& end = a.connect(b.address());
    LentBuffer good(0, size), bad(size, size);
    REQUIRE(poll_until([&] { return good.lend(*end.link) && end.link->delivered(good.ticket.value()); }));
    CHECK(sink.good_bytes == size);

    bad.forbid();
    bad.lend(*end.link);
    end.link->ring_doorbell();
    CHECK_FALSE(end.failure);  // events come only from a poll
    REQUIRE(poll_until([&] { return end.failure && sink.failure; }));
    CHECK(end.failure == Status::local_access);
    CHECK(sink.failure == Status::remote_abort);
    CHECK(sink.good_bytes == size);
    CHECK(sink.bad_bytes == 0);
}

}  // namespace
}  // namespace srd::test
