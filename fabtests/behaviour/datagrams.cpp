// FI_EP_DGRAM.
#include "harness/harness.hpp"

namespace {

const Options datagrams{.caps = FI_MSG | FI_SOURCE, .type = FI_EP_DGRAM, .order = 0};

// A datagram may be lost, so this sends until one gets through.
Completion send_until_received(Pair& pair, Buffer& out, Buffer& in) {
    POST(fi_recv(pair.b.ep, in.data(), in.size(), nullptr, FI_ADDR_UNSPEC, &in));
    until([&] {
        POST(fi_send(pair.a.ep, out.data(), out.size(), nullptr, pair.to_b, &out));
        pair.a.done(&out);
        settle(5ms);
        return pair.b.finished(&in);
    });
    return pair.b.result(&in);
}

void send_datagrams(Node& from, fi_addr_t to, int count) {
    Buffer out = pattern(KiB);
    for (int sent = 0; sent < count; sent += 50) {
        for (int index = 0; index < 50; ++index)
            POST(fi_send(from.ep, out.data(), out.size(), nullptr, to, &out));
        for (int index = 0; index < 50; ++index) from.done(&out);
    }
}

}  // namespace

TEST_CASE("a datagram arrives whole, up to the largest size", "[dgram]") {
    Pair pair(datagrams);
    const size_t largest = pair.a.info->ep_attr->max_msg_size;
    CHECK(largest >= KiB);
    CHECK(pair.a.info->mode == 0);
    const size_t size = GENERATE_COPY(as<size_t>(), 0, small, largest);
    Buffer out = pattern(size), in(largest);
    const Completion entry = send_until_received(pair, out, in);
    CHECK(entry == succeeded);
    CHECK(entry.flags == (FI_MSG | FI_RECV));
    CHECK(entry.source == pair.to_a);
    CHECK(in.slice(0, entry.len) == out);
}

TEST_CASE("a datagram longer than its receive is truncated", "[dgram]") {
    Pair pair(datagrams);
    Buffer out = pattern(small), in(10);
    const Completion entry = send_until_received(pair, out, in);
    CHECK(entry.err == FI_ETRUNC);
    CHECK(entry.olen == small - 10);
    CHECK(in == out.slice(0, 10));
}

TEST_CASE("a datagram endpoint refuses long messages and RMA", "[dgram][bad input]") {
    Pair pair(datagrams);
    Buffer out(pair.a.info->ep_attr->max_msg_size + 1);
    CHECK(fi_send(pair.a.ep, out.data(), out.size(), nullptr, pair.to_b, nullptr) == -FI_EMSGSIZE);
    CHECK(fi_write(pair.a.ep, out.data(), 8, nullptr, pair.to_b, 0, 0, nullptr) == -FI_ENOSYS);
    CHECK(pair.a.quiet());
}

TEST_CASE("datagrams that no receive takes are dropped past the budget, and hold nobody up", "[dgram]") {
    const Setting budget("FI_SRD_UNEXPECTED_BYTES", "64K");
    Pair pair(datagrams);
    send_datagrams(pair.a, pair.to_b, 500);
    until([&] { return pair.b.stat("datagrams_dropped") > 0; });
    CHECK(pair.b.stat("unexpected_bytes") <= 64 * KiB);
    Buffer in(KiB);
    OK(fi_recv(pair.b.ep, in.data(), in.size(), nullptr, FI_ADDR_UNSPEC, &in));
    pair.b.done(&in);
    CHECK(in == pattern(KiB));
}

TEST_CASE("datagrams to a stopped receiver complete, and reach it again once it resumes", "[dgram][long]") {
    Process peer(datagrams);
    Node node(datagrams);
    const fi_addr_t address = node.insert(peer.name());
    const auto received = [&] { return peer.stat("messages_received"); };
    until([&] { return send_datagrams(node, address, 50), received() > 0; });
    peer.stop();
    send_datagrams(node, address, 10'000);
    CHECK(node.stat("errors") == 0);
    peer.resume();
    settle(200ms);
    const uint64_t before = received();
    until([&] { return send_datagrams(node, address, 50), received() > before; });
}
