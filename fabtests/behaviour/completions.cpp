// Completion queues, and what a completion promises.
#include <cstring>

#include "harness/harness.hpp"

namespace {

// Has `node` write to a key that does not exist, and leaves the error entry unread.
void provoke_error(Node& node, fi_addr_t peer, Buffer& out) {
    node.polled = false;
    node.write(out, {peer, 0, 12345});
    fi_cq_tagged_entry entry;
    until([&] { return fi_cq_read(node.cq, &entry, 1) == -FI_EAVAIL; });
}

}  // namespace

TEST_CASE("each CQ format fills its own fields and no more", "[cq]") {
    const auto [format, stride] = GENERATE(table<fi_cq_format, size_t>({
        {FI_CQ_FORMAT_CONTEXT, sizeof(fi_cq_entry)},
        {FI_CQ_FORMAT_MSG, sizeof(fi_cq_msg_entry)},
        {FI_CQ_FORMAT_DATA, sizeof(fi_cq_data_entry)},
        {FI_CQ_FORMAT_TAGGED, sizeof(fi_cq_tagged_entry)},
    }));
    constexpr size_t count = 3;
    Node a, b({.cq_format = format, .polled = false});
    const fi_addr_t to_b = a.insert(b);
    Buffer out = pattern(small), entries((count + 1) * stride);
    std::vector<Buffer> in(count, Buffer(small));
    for (size_t i = 0; i < count; ++i) {
        b.receive(in[i], i);
        POST(fi_tsenddata(a.ep, out.data(), 10 + i, nullptr, 20 + i, to_b, i, nullptr));
    }
    size_t seen = 0;
    until([&, stride = stride] {
        const ssize_t got = fi_cq_read(b.cq, &entries[seen * stride], count - seen);
        if (got > 0) seen += got;
        return seen == count;
    });

    for (size_t i = 0; i < count; ++i) {
        fi_cq_tagged_entry entry{};
        memcpy(&entry, &entries[i * stride], stride);
        CHECK(entry.op_context == &in[i]);
        if (format >= FI_CQ_FORMAT_MSG) CHECK(entry.flags == (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA));
        if (format >= FI_CQ_FORMAT_MSG) CHECK(entry.len == 10 + i);
        if (format >= FI_CQ_FORMAT_DATA) CHECK(entry.data == 20 + i);
        if (format >= FI_CQ_FORMAT_TAGGED) CHECK(entry.tag == i);
    }
    CHECK(entries.slice(count * stride, stride).untouched());
}

TEST_CASE("a CQ of unspecified format works, and one of an unknown format is refused", "[cq][bad input]") {
    Pair pair({.cq_format = FI_CQ_FORMAT_UNSPEC});
    Handle<fid_cq> cq;
    fi_cq_attr attr{.format = static_cast<fi_cq_format>(7)};
    CHECK(fi_cq_open(pair.a.domain, &attr, cq.out(), nullptr) < 0);
    CHECK(works(pair.a, pair.to_b, pair.b));
}

TEST_CASE("an empty CQ says to try again", "[cq]") {
    Node node;
    fi_cq_err_entry entry{};
    fi_addr_t source = 0;
    CHECK(fi_cq_read(node.cq, &entry, 1) == -FI_EAGAIN);
    CHECK(fi_cq_readfrom(node.cq, &entry, 1, &source) == -FI_EAGAIN);
    CHECK(fi_cq_readerr(node.cq, &entry, 0) == -FI_EAGAIN);
}

TEST_CASE_METHOD(Pair, "reading no entries still makes progress", "[cq]") {
    Buffer out = pattern(large), in(large);
    b.polled = false;
    b.receive(in);
    a.send(out, to_b, 0, FI_DELIVERY_COMPLETE);
    until([&] {
        fi_cq_read(b.cq, nullptr, 0);
        return a.finished(&out);
    });
    b.polled = true;
    CHECK(b.done(&in).len == large);
}

TEST_CASE("a full CQ loses nothing and keeps the order", "[cq]") {
    constexpr size_t count = 200;
    Node a, b({.cq_size = 4, .polled = false});
    const fi_addr_t to_b = a.insert(b);
    std::vector<Buffer> in(count, Buffer(8));
    Buffer out = pattern(8);
    for (Buffer& buffer : in) b.receive(buffer);
    for (size_t i = 0; i < count; ++i) a.send(out, to_b);
    until([&] {
        fi_cq_read(b.cq, nullptr, 0);
        return in.back() == out;
    });
    b.polled = true;
    for (Buffer& buffer : in) REQUIRE(b.next().op_context == &buffer);
}

TEST_CASE("sends and receives can complete on different CQs", "[cq]") {
    Node node;
    Handle<fid_cq> receives;
    fi_cq_attr attr{.format = FI_CQ_FORMAT_MSG};
    OK(fi_cq_open(node.domain, &attr, receives.out(), nullptr));
    Handle<fid_ep> ep;
    OK(fi_endpoint(node.domain, node.info.get(), ep.out(), nullptr));
    OK(fi_ep_bind(ep, node.av.id(), 0));
    OK(fi_ep_bind(ep, node.cq.id(), FI_TRANSMIT));
    OK(fi_ep_bind(ep, receives.id(), FI_RECV));
    OK(fi_enable(ep));

    Buffer out = pattern(small), in(small);
    const fi_addr_t self = node.insert(name_of(ep));
    POST(fi_recv(ep, in.data(), small, nullptr, FI_ADDR_UNSPEC, &in));
    POST(fi_send(ep, out.data(), small, nullptr, self, &out));
    CHECK(node.next().op_context == &out);
    fi_cq_msg_entry entry{};
    until([&] { return fi_cq_read(receives, &entry, 1) == 1; });
    CHECK(entry.op_context == &in);
    CHECK(node.quiet());
}

TEST_CASE("under selective completion only those who ask get an entry", "[cq]") {
    Pair pair({.selective = true});
    Buffer out = pattern(small), in(small), memory(small);
    const Region region(pair.b, memory);
    const Remote to = region.at(pair.to_b);
    POST(fi_recv(pair.b.ep, in.data(), small, nullptr, FI_ADDR_UNSPEC, context(1)));
    POST(fi_send(pair.a.ep, out.data(), small, nullptr, pair.to_b, context(2)));
    POST(fi_write(pair.a.ep, out.data(), small, nullptr, to.peer, to.addr, to.key, context(3)));
    until([&] { return in == out && memory == out; });
    CHECK(works(pair.a, pair.to_b, pair.b));
    CHECK(pair.a.quiet());
    CHECK(pair.b.quiet());
}

TEST_CASE("FI_COMPLETION as a default flag applies to calls that take no flags", "[cq]") {
    Node a({.op_flags = FI_COMPLETION, .selective = true}), b;
    const fi_addr_t to_b = a.insert(b);
    Buffer out = pattern(8);
    const iovec iov = out.whole();
    const fi_msg message{&iov, nullptr, 1, to_b, context(1)};
    POST(fi_sendmsg(a.ep, &message, 0));
    POST(fi_inject(a.ep, out.data(), 8, to_b));
    POST(fi_send(a.ep, out.data(), 8, nullptr, to_b, context(2)));
    CHECK(a.next().op_context == context(2));
    CHECK(a.quiet());
}

TEST_CASE("an operation that asked for no completion still reports its error", "[cq]") {
    Node a({.selective = true}), b;
    const fi_addr_t to_b = a.insert(b);
    const uint64_t word = 0;
    POST(fi_write(a.ep, &word, 8, nullptr, to_b, 0, 12345, context(1)));
    CHECK(a.result(context(1)) == access_refused);
    POST(fi_inject_write(a.ep, &word, 8, to_b, 0, 12345));
    CHECK(a.result(nullptr) == access_refused);
    CHECK(a.stat("errors") == 2);
}

TEST_CASE_METHOD(Pair, "err_data goes to the caller's buffer if there is one", "[cq]") {
    Buffer out(small), room(512);
    provoke_error(a, to_b, out);
    const size_t offered = GENERATE(0, 1, 64, 256);
    fi_cq_err_entry entry{};
    entry.err_data = room.data();
    entry.err_data_size = offered;
    REQUIRE(fi_cq_readerr(a.cq, &entry, 0) == 1);
    CHECK(entry.op_context == &out);
    CHECK((entry.err_data == room.data()) == (offered > 0));
    if (offered > 0) CHECK(entry.err_data_size <= offered);
    CHECK(room.slice(offered, room.size() - offered).untouched());
    CHECK(fi_cq_readerr(a.cq, &entry, 0) == -FI_EAGAIN);
}

TEST_CASE_METHOD(Pair, "fi_cq_strerror names the cause and the peer", "[cq]") {
    Buffer out(small);
    provoke_error(a, to_b, out);
    // MPICH offers 64 bytes.
    char details[64];
    fi_cq_err_entry entry{};
    entry.err_data = details;
    entry.err_data_size = GENERATE(0, 64);
    REQUIRE(fi_cq_readerr(a.cq, &entry, 0) == 1);

    char text[1024] = {};
    const std::string returned = fi_cq_strerror(a.cq, entry.prov_errno, entry.err_data, text, sizeof text);
    INFO(returned);
    CHECK(returned == text);
    CHECK(contains(returned, "key"));
    CHECK(contains(returned, b.host()));

    memset(text, 'x', 16);
    fi_cq_strerror(a.cq, entry.prov_errno, entry.err_data, text, 8);
    CHECK(text == returned.substr(0, 7));
    CHECK(text[8] == 'x');
}

TEST_CASE("fi_cq_strerror has words for any status, with no err_data", "[cq]") {
    Node node;
    for (int status = -1; status < 32; ++status) {
        const char* text = fi_cq_strerror(node.cq, status, nullptr, nullptr, 0);
        CHECK((text && *text));
    }
}

TEST_CASE_METHOD(Pair, "at every completion level the buffer is the sender's again", "[cq][levels]") {
    const uint64_t level =
        GENERATE(as<uint64_t>(), 0, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE);
    for (const size_t size : {small, medium, 300 * KiB, large}) {
        CAPTURE(level, size);
        Buffer out = pattern(size), in(size);
        b.receive(in);
        a.send(out, to_b, 0, level);
        a.done(&out);
        out.scribble();
        b.done(&in);
        CHECK(in == pattern(size));
    }
}

TEST_CASE("delivery-complete means that the data is in the posted buffer", "[cq][levels]") {
    const size_t size = GENERATE(+small, +medium, +large);
    const bool by_default = GENERATE(false, true);
    Node a({.op_flags = by_default ? FI_DELIVERY_COMPLETE : 0}), b;
    const fi_addr_t to_b = a.insert(b);
    deliver(a, to_b, b);
    Buffer out = pattern(size), in(size);
    b.receive(in);
    b.polled = false;
    if (by_default) {
        POST(fi_tsend(a.ep, out.data(), size, nullptr, to_b, 0, &out));
    } else {
        a.send(out, to_b, 0, FI_DELIVERY_COMPLETE);
    }
    settle();
    CHECK((!a.finished(&out) || in == out));
    b.polled = true;
    a.done(&out);
    CHECK(in == out);
}

TEST_CASE_METHOD(Pair, "a small send completes without a matching receive", "[cq][levels]") {
    const uint64_t level = GENERATE(as<uint64_t>(), 0, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE);
    Buffer out = pattern(medium), in(medium);
    a.send(out, to_b, 0, level);
    a.done(&out);
    b.receive(in);
    b.done(&in);
    CHECK(in == out);
}

TEST_CASE_METHOD(Pair, "a small send completes while the receiver makes no call", "[cq][levels]") {
    deliver(a, to_b, b);
    b.polled = false;
    Buffer out = pattern(small);
    a.send(out, to_b);
    CHECK(a.result(&out) == succeeded);
    b.polled = true;
}
