// Moving messages: call forms, sizes, order and flow control.
#include <random>

#include "harness/harness.hpp"

namespace {

enum class Form { plain, vector, msg, with_data, msg_with_data, msg_inject, inject, inject_with_data };

constexpr uint64_t tag = 0xFEDCBA9876543210;
constexpr uint64_t cq_data = 0x89ABCDEF;

ssize_t send_untagged(Form form, Node& node, Buffer& out, fi_addr_t to) {
    const auto iov = out.split(node.info->tx_attr->iov_limit);
    const fi_msg message{iov.data(), nullptr, iov.size(), to, &out, cq_data};
    switch (form) {
    case Form::plain: return fi_send(node.ep, out.data(), out.size(), nullptr, to, &out);
    case Form::vector: return fi_sendv(node.ep, iov.data(), nullptr, iov.size(), to, &out);
    case Form::msg: return fi_sendmsg(node.ep, &message, 0);
    case Form::with_data: return fi_senddata(node.ep, out.data(), out.size(), nullptr, cq_data, to, &out);
    case Form::msg_with_data: return fi_sendmsg(node.ep, &message, FI_REMOTE_CQ_DATA);
    case Form::msg_inject: return fi_sendmsg(node.ep, &message, FI_INJECT);
    case Form::inject: return fi_inject(node.ep, out.data(), out.size(), to);
    default: return fi_injectdata(node.ep, out.data(), out.size(), cq_data, to);
    }
}

ssize_t send_tagged(Form form, Node& node, Buffer& out, fi_addr_t to) {
    const auto iov = out.split(node.info->tx_attr->iov_limit);
    const fi_msg_tagged message{iov.data(), nullptr, iov.size(), to, tag, 0, &out, cq_data};
    switch (form) {
    case Form::plain: return fi_tsend(node.ep, out.data(), out.size(), nullptr, to, tag, &out);
    case Form::vector: return fi_tsendv(node.ep, iov.data(), nullptr, iov.size(), to, tag, &out);
    case Form::msg: return fi_tsendmsg(node.ep, &message, 0);
    case Form::with_data:
        return fi_tsenddata(node.ep, out.data(), out.size(), nullptr, cq_data, to, tag, &out);
    case Form::msg_with_data: return fi_tsendmsg(node.ep, &message, FI_REMOTE_CQ_DATA);
    case Form::msg_inject: return fi_tsendmsg(node.ep, &message, FI_INJECT);
    case Form::inject: return fi_tinject(node.ep, out.data(), out.size(), to, tag);
    default: return fi_tinjectdata(node.ep, out.data(), out.size(), cq_data, to, tag);
    }
}

ssize_t receive(uint64_t kind, Form form, Node& node, Buffer& in) {
    const auto iov = in.split(node.info->rx_attr->iov_limit);
    const fi_addr_t any = FI_ADDR_UNSPEC;
    if (kind == FI_MSG) {
        const fi_msg message{iov.data(), nullptr, iov.size(), any, &in};
        if (form == Form::plain) return fi_recv(node.ep, in.data(), in.size(), nullptr, any, &in);
        if (form == Form::vector) return fi_recvv(node.ep, iov.data(), nullptr, iov.size(), any, &in);
        return fi_recvmsg(node.ep, &message, 0);
    }
    const fi_msg_tagged message{iov.data(), nullptr, iov.size(), any, tag, 0, &in};
    if (form == Form::plain) return fi_trecv(node.ep, in.data(), in.size(), nullptr, any, tag, 0, &in);
    if (form == Form::vector) return fi_trecvv(node.ep, iov.data(), nullptr, iov.size(), any, tag, 0, &in);
    return fi_trecvmsg(node.ep, &message, 0);
}

void check_transfer(Pair& pair, uint64_t kind, Form send_form, Form receive_form, size_t size) {
    CAPTURE(kind, send_form, receive_form, size);
    const bool injected = send_form >= Form::msg_inject;
    const bool silent = send_form >= Form::inject;
    const bool with_data = send_form == Form::with_data || send_form == Form::msg_with_data ||
                           send_form == Form::inject_with_data;
    constexpr size_t spare = 32;
    Buffer out = pattern(size, size), in(size + spare);

    POST(receive(kind, receive_form, pair.b, in));
    POST((kind == FI_MSG ? send_untagged : send_tagged)(send_form, pair.a, out, pair.to_b));
    if (injected) out.scribble();
    if (!silent) CHECK(pair.a.done(&out).flags == (kind | FI_SEND));

    const Completion entry = pair.b.done(&in);
    CHECK(entry.flags == (kind | FI_RECV | (with_data ? FI_REMOTE_CQ_DATA : 0)));
    CHECK(entry.len == size);
    CHECK(entry.source == pair.to_a);
    if (kind == FI_TAGGED) CHECK(entry.tag == tag);
    if (with_data) CHECK(entry.data == cq_data);
    CHECK(in.slice(0, size) == pattern(size, size));
    CHECK(in.slice(size, spare).untouched());
}

}  // namespace

TEST_CASE_METHOD(Pair, "every form of send meets every form of receive", "[messages]") {
    const uint64_t kind = GENERATE(FI_MSG, FI_TAGGED);
    for (const Form receive_form : {Form::plain, Form::vector, Form::msg}) {
        for (const Form form : {Form::plain, Form::vector, Form::msg, Form::with_data, Form::msg_with_data}) {
            for (const size_t size : {size_t{0}, small, medium, large}) {
                check_transfer(*this, kind, form, receive_form, size);
            }
        }
        for (const Form form : {Form::msg_inject, Form::inject, Form::inject_with_data}) {
            for (const size_t size : {size_t{0}, size_t{1}, a.info->tx_attr->inject_size}) {
                check_transfer(*this, kind, form, receive_form, size);
            }
        }
    }
    CHECK(a.quiet());
    CHECK(b.quiet());
}

TEST_CASE_METHOD(Pair, "messages on either side of each power of two arrive, expected or not", "[messages]") {
    const bool expected = GENERATE(true, false);
    for (size_t power = 1; power <= 2 * MiB; power *= 2) {
        for (const size_t size : {power - 1, power, power + 1}) {
            CAPTURE(expected, size);
            Buffer out = pattern(size, size), in(size);
            if (expected) b.receive(in);
            a.send(out, to_b);
            if (!expected) {
                deliver(a, to_b, b);
                b.receive(in);
            }
            a.done(&out);
            CHECK(b.done(&in).len == size);
            CHECK(in == out);
        }
    }
}

TEST_CASE_METHOD(Pair, "no size is lost at the edge of a packet", "[messages]") {
    // Wherever the headers end, one of these fills a packet exactly.
    const size_t edge = GENERATE(as<size_t>(), 1500, 4 * KiB, 8 * KiB, 9000, 64 * KiB);
    std::deque<Buffer> out, in;
    for (size_t size = edge - 160; size <= edge; ++size) {
        b.receive(in.emplace_back(size));
        a.send(out.emplace_back(pattern(size, size)), to_b);
    }
    for (size_t i = 0; i < out.size(); ++i) {
        a.done(&out[i]);
        b.done(&in[i]);
        REQUIRE(in[i] == out[i]);
    }
}

TEST_CASE_METHOD(Pair, "the pieces of an iovec may lie anywhere, and may be absent", "[messages]") {
    for (const size_t half : {small, medium, large}) {
        Buffer first = pattern(half, 1), second = pattern(half, 2), head(half + 7), tail(half - 7);
        const iovec out[] = {first.whole(), second.whole()};
        const iovec in[] = {head.whole(), tail.whole()};
        POST(fi_recvv(b.ep, in, nullptr, 2, FI_ADDR_UNSPEC, context(1)));
        POST(fi_sendv(a.ep, out, nullptr, 2, to_b, context(1)));
        a.done(context(1));
        b.done(context(1));
        CHECK(head.slice(0, half) == first);
        CHECK(head.slice(half, 7) == second.slice(0, 7));
        CHECK(tail == second.slice(7, half - 7));
    }
    POST(fi_recvv(b.ep, nullptr, nullptr, 0, FI_ADDR_UNSPEC, context(2)));
    POST(fi_sendv(a.ep, nullptr, nullptr, 0, to_b, context(2)));
    CHECK(b.done(context(2)).len == 0);
}

TEST_CASE_METHOD(Pair, "remote CQ data keeps all the bytes that the domain promises", "[messages]") {
    const uint64_t data = 0xF1E2D3C4B5A69788 >> (64 - 8 * a.info->domain_attr->cq_data_size);
    POST(fi_injectdata(a.ep, nullptr, 0, data, to_b));
    deliver(a, to_b, b);
    POST(fi_recv(b.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, context(1)));
    CHECK(b.done(context(1)).data == data);
}

TEST_CASE("a node can send to itself", "[messages]") {
    Node node;
    const fi_addr_t self = node.insert(node);
    for (const size_t size : {size_t{0}, small, medium, large}) {
        Buffer out = pattern(size), in(size);
        node.send(out, self);
        node.receive(in, 0, self);
        node.done(&out);
        CHECK(node.done(&in).source == self);
        CHECK(in == out);
    }
}

TEST_CASE_METHOD(Pair, "messages of mixed sizes match in the order sent, both ways at once", "[messages]") {
    constexpr size_t count = 150;
    const unsigned seed = GENERATE(1, 2, 3);
    CAPTURE(seed);
    std::mt19937 random(seed);
    std::vector<Buffer> out, at_b;
    for (size_t i = 0; i < count; ++i) {
        const size_t limit = size_t{2} << random() % 17;
        out.push_back(pattern(i % 50 == 7 ? large : random() % limit, i));
        at_b.emplace_back(out[i].size());
    }
    std::vector<Buffer> at_a = at_b;

    // One side's receives run now behind the messages and now ahead; the other's all come late.
    size_t posted = 0;
    for (Buffer& message : out) {
        a.send(message, to_b);
        b.send(message, to_a);
        while (posted < count && random() % 2) b.receive(at_b[posted++]);
        if (random() % 4 == 0) Node::poll_all();
    }
    while (posted < count) b.receive(at_b[posted++]);
    for (Buffer& in : at_a) a.receive(in);
    for (size_t i = 0; i < count; ++i) {
        a.done(&out[i]);
        b.done(&out[i]);
        a.done(&at_a[i]);
        b.done(&at_b[i]);
    }
    CHECK(at_a == out);
    CHECK(at_b == out);
}

TEST_CASE_METHOD(Pair, "a long burst of injects arrives once each and in order", "[messages]") {
    constexpr uint64_t count = 10'000;
    for (uint64_t i = 0; i < count; ++i) POST(fi_inject(a.ep, &i, sizeof i, to_b));
    uint64_t in_order = 0;
    for (uint64_t i = 0, got = 0; i < count; ++i) {
        POST(fi_recv(b.ep, &got, sizeof got, nullptr, FI_ADDR_UNSPEC, &got));
        b.done(&got);
        in_order += got == i;
    }
    CHECK(in_order == count);
    CHECK(b.stat("messages_received") == count);
}

TEST_CASE_METHOD(Pair, "the queues take as many operations as they advertise", "[messages]") {
    const size_t sends = a.info->tx_attr->size, receives = b.info->rx_attr->size;
    const uint64_t word = 1;
    uint64_t sink = 0;
    size_t refused = 0;
    for (size_t i = 0; i < sends; ++i) refused += fi_send(a.ep, &word, 8, nullptr, to_b, nullptr) != 0;
    for (size_t i = 0; i < receives; ++i) refused += fi_recv(b.ep, &sink, 8, nullptr, to_a, nullptr) != 0;
    REQUIRE(refused == 0);
    for (size_t i = 0; i < sends; ++i) a.done(nullptr);
    for (size_t i = 0; i < std::min(sends, receives); ++i) b.done(nullptr);
    CHECK(sink == word);
}

TEST_CASE_METHOD(Pair, "a message waits for its receive from 64 KiB on, but over UDP from 256",
                 "[messages]") {
    deliver(a, to_b, b);
    const size_t longest = (a.stat("udp_packets_sent") > 0 ? 256 : 64) * KiB;
    for (const size_t more : {0, 1}) {
        Buffer out = pattern(longest + more), in(out.size());
        a.send(out, to_b);
        deliver(a, to_b, b);
        CHECK(a.stat("rendezvous_sent") == more);
        b.receive(in);
        b.done(&in);
        a.done(&out);
        CHECK(in == out);
    }
}

TEST_CASE_METHOD(Pair, "unexpected messages are held at their real size", "[messages]") {
    Buffer eager = pattern(small), rendezvous = pattern(large), first(small), second(large);
    a.send(eager, to_b);
    a.send(rendezvous, to_b);
    deliver(a, to_b, b);
    CHECK(a.stat("rendezvous_sent") == 1);
    CHECK(b.stat("unexpected_messages") == 2);
    CHECK(b.stat("unexpected_bytes") >= small);
    CHECK(b.stat("unexpected_bytes") < large / 4);
    b.receive(first);
    b.receive(second);
    b.done(&first);
    b.done(&second);
    a.done(&rendezvous);
    CHECK(b.stat("unexpected_bytes") == 0);
}

TEST_CASE("past the budget for unexpected messages nothing is lost or blocked", "[messages]") {
    const Setting budget("FI_SRD_UNEXPECTED_BYTES", "128K");
    Node a, b, other;
    const fi_addr_t to_b = a.insert(b), to_a = b.insert(a);
    const size_t count = std::min<size_t>(400, a.info->tx_attr->size - 8);
    std::deque<Buffer> out;
    for (size_t i = 0; i < count; ++i) {
        a.send(out.emplace_back(pattern(medium, i)), to_b);
        if (i % 8 != 7) continue;
        deliver(a, to_b, b);
        deliver(b, to_a, a);  // or the sender might never poll, and so not hear of the budget
    }
    // What was in flight when the budget ran out may overshoot it.
    CHECK(b.stat("unexpected_bytes") <= count * medium / 2);

    Buffer memory = pattern(small), copy(small);
    const Region region(b, memory);
    a.read(copy, region.at(to_b));
    CHECK(a.result(&copy) == succeeded);
    CHECK(works(other, other.insert(b), b));

    for (Buffer& sent : out) {
        Buffer in(medium);
        b.receive(in);
        b.done(&in);
        a.done(&sent);
        REQUIRE(in == sent);
    }
}

TEST_CASE("closing an endpoint delivers what it reported as sent", "[messages]") {
    Pair pair;
    deliver(pair.a, pair.to_b, pair.b);
    std::deque<Buffer> out;
    for (int i = 0; i < 20; ++i) pair.a.send(out.emplace_back(pattern(small, i)), pair.to_b);
    for (Buffer& sent : out) pair.a.done(&sent);
    OK(pair.a.ep.close());
    for (const Buffer& sent : out) {
        Buffer in(small);
        pair.b.receive(in);
        pair.b.done(&in);
        CHECK(in == sent);
    }
}
