#include "device/udp/receive_window.hpp"
#include "device/udp/send_window.hpp"
#include "support/catch.hpp"

namespace srd::udp {
namespace {

using Arrival = ReceiveWindow::Arrival;
using Ack = SendWindow::AckResult;
using Offsets = std::vector<std::uint32_t>;

// Every test crosses the point where the wire's 32 bits wrap.
constexpr std::uint32_t first = UINT32_MAX - 1;

ReceiveWindow window_at_first() {
    ReceiveWindow window;
    while (window.next() < first) window.record(static_cast<std::uint32_t>(window.next()));
    return window;
}

struct Sending {
    // Stages up to `count` full datagrams.
    void stage(std::size_t count) {
        for (; count > 0 && !window.reserve(guaranteed_packet_size, guaranteed_packet_size).empty(); --count)
            window.commit(guaranteed_packet_size);
    }
    // What leaves, counted from `first`.
    Offsets transmit() {
        Offsets sent;
        while (window.has_output()) {
            std::array<Loan, max_batch_datagrams> loans;
            const SendWindow::Batch batch = window.next_batch({}, loans);
            for (Train train = batch.train; !train.empty();) {
                Bytes datagram = train.pop().bytes;
                sent.push_back(take<UdpHeader>(datagram).value_or(UdpHeader{}).sequence - first);
            }
            window.mark_sent(batch, now);
        }
        return sent;
    }
    Ack ack(std::uint32_t next, std::uint8_t bitmap = 0) {
        return window.on_ack({.flags = UdpHeader::saw_resend, .ack = first + next},
                             bitmap ? bytes_of(bitmap) : Bytes(), now);
    }

    SpareBlocks blocks;
    SendHistory history{.acknowledged = first, .receive_window = 4 * MiB};
    SendWindow window{history, blocks, 1};
    Time now{1h};
};

TEST_CASE("a receive window reports gaps and duplicates", "[udp]") {
    ReceiveWindow window = window_at_first();
    CHECK(window.record(first) == Arrival::in_order);
    CHECK(window.record(first) == Arrival::duplicate);
    CHECK(window.record(first + 2) == Arrival::out_of_order);
    CHECK(window.record(first + 4) == Arrival::out_of_order);
    CHECK(window.record(first + 4) == Arrival::duplicate);

    std::array<std::byte, ReceiveWindow::max_bitmap_size> bitmap{};
    CHECK(window.write_bitmap(bitmap) == 1);
    CHECK(std::to_integer<int>(bitmap[0]) == 0b101);

    window.record(first + 1);
    window.record(first + 3);
    CHECK(window.next() == Sequence{first} + 5);
    CHECK_FALSE(window.has_gaps());
}

TEST_CASE("a receive window takes nothing beyond the span", "[udp]") {
    ReceiveWindow window = window_at_first();
    CHECK(window.record(first + std::uint32_t{max_span}) == Arrival::impossible);
    CHECK(window.record(first + std::uint32_t{max_span - 1}) == Arrival::out_of_order);
    std::array<std::byte, ReceiveWindow::max_bitmap_size> bitmap{};
    CHECK(window.write_bitmap(bitmap) == bitmap.size());
}

TEST_CASE_METHOD(Sending, "only the gaps of a selective ack are resent, once overdue", "[udp]") {
    stage(5);
    REQUIRE(transmit() == Offsets{0, 1, 2, 3, 4});
    now += 100us;
    CHECK(ack(1, 0b101) == Ack::progress);
    CHECK(transmit().empty());

    REQUIRE(window.loss_deadline() != never);
    now = window.loss_deadline();
    window.detect_losses(now);
    CHECK(transmit() == Offsets{1, 3});
    now += 100us;
    CHECK(ack(5) == Ack::progress);
    CHECK(window.empty());
    CHECK(history.acknowledged == Sequence{first} + 5);
}

TEST_CASE_METHOD(Sending, "a probe resends the newest datagram, and its ack exposes the rest", "[udp]") {
    stage(3);
    transmit();
    now += 2ms;
    window.probe();
    CHECK(transmit() == Offsets{2});
    now += 100us;
    CHECK(ack(0, 0b10) == Ack::progress);
    CHECK(transmit() == Offsets{0, 1});
}

TEST_CASE_METHOD(Sending, "stale and impossible acks change nothing", "[udp]") {
    stage(2);
    transmit();
    stage(2);
    CHECK(ack(1) == Ack::progress);
    CHECK(ack(0, 0xff) == Ack::nothing_new);
    CHECK(ack(1, 0xff) == Ack::nothing_new);
    CHECK(ack(3) == Ack::impossible);
    CHECK(history.acknowledged == Sequence{first} + 1);
    CHECK(transmit() == Offsets{2, 3});
}

TEST_CASE_METHOD(Sending, "the congestion window grows when used, and loses at most half for a flight",
                 "[udp]") {
    const std::size_t initial = window.congestion_window();
    stage(1);
    transmit();
    now += 100us;
    ack(1);
    CHECK(window.congestion_window() == initial);

    stage(max_span);
    const Offsets flight = transmit();
    CHECK(flight.size() == initial / min_datagram_size + 1);
    now += 100us;
    ack(flight.back() + 1);
    const std::size_t grown = window.congestion_window();
    CHECK(grown >= 2 * initial);

    stage(4);
    transmit();
    now += 100us;
    ack(flight.back() + 1, 0b100);
    window.detect_losses(now + 1ms);
    CHECK(transmit().size() == 3);
    CHECK(window.congestion_window() <= grown * 7 / 10);
    CHECK(window.congestion_window() >= grown / 2);
}

}  // namespace
}  // namespace srd::udp
