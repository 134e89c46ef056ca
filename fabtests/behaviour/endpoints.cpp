// Endpoint features: multi-receive, unknown sources, options, aliases and raw keys.

#include "harness/harness.hpp"

namespace {

struct MultiReceive : Pair {
    explicit MultiReceive(bool selective = false)
        : Pair({.caps = usual_caps | FI_MULTI_RECV, .selective = selective}) {}

    void set_minimum(size_t minimum) {
        OK(fi_setopt(b.ep.id(), FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
    }

    void offer(Buffer& pool) {
        const iovec iov = pool.whole();
        const fi_msg message{&iov, nullptr, 1, FI_ADDR_UNSPEC, &pool};
        POST(fi_recvmsg(b.ep, &message, FI_MULTI_RECV));
    }

    void send(Buffer& out) { POST(fi_send(a.ep, out.data(), out.size(), nullptr, to_b, &out)); }
};

uint64_t default_flags(fid* ep, uint64_t direction) {
    OK(fi_control(ep, FI_GETOPSFLAG, &direction));
    return direction;
}

}  // namespace

TEST_CASE_METHOD(MultiReceive, "a buffer takes messages until too little is left", "[multi-receive]") {
    const size_t size = GENERATE(as<size_t>(), 128, medium, MiB);
    const bool expected = GENERATE(true, false);
    CAPTURE(size, expected);
    constexpr size_t per_pool = 3, pool_count = 2;
    set_minimum(size);
    std::vector<Buffer> pools(pool_count, Buffer(per_pool * size + size / 2));
    std::deque<Buffer> out;
    for (size_t i = 0; expected && i < pool_count; ++i) offer(pools[i]);
    for (size_t i = 0; i < per_pool * pool_count; ++i) send(out.emplace_back(pattern(size, i)));
    deliver(a, to_b, b);
    for (size_t i = 0; !expected && i < pool_count; ++i) offer(pools[i]);

    for (size_t p = 0; p < pool_count; ++p) {
        // The release may come with the last message or after it, but never before.
        std::map<const void*, size_t> placed;
        for (bool released = false; !released;) {
            const Completion entry = b.done(&pools[p]);
            released = has(entry.flags, FI_MULTI_RECV);
            if (has(entry.flags, FI_RECV | FI_MSG)) placed[entry.buf] = entry.len;
        }
        REQUIRE(placed.size() == per_pool);
        CHECK(placed.begin()->first == pools[p].data());
        size_t i = p * per_pool;
        for (const auto& [start, length] : placed) CHECK(Buffer(start, length) == out[i++]);
    }
    for (Buffer& sent : out) a.done(&sent);
    CHECK(b.quiet());
}

TEST_CASE_METHOD(MultiReceive, "a buffer is not released while a message is landing in it",
                 "[multi-receive]") {
    set_minimum(small);
    Buffer pool(MiB + small + 8), slow = pattern(MiB, 1), quick = pattern(small, 2);
    offer(pool);
    send(slow);
    send(quick);
    while (!has(b.done(&pool).flags, FI_MULTI_RECV)) continue;
    CHECK(pool.slice(0, MiB) == slow);
    CHECK(pool.slice(MiB, small) == quick);
    CHECK(b.quiet());
}

TEST_CASE("a buffer's release is reported under selective completion too", "[multi-receive]") {
    MultiReceive pair(true);
    pair.set_minimum(64);
    Buffer pool(150), out = pattern(64);
    pair.offer(pool);
    pair.send(out);
    pair.send(out);
    CHECK(has(pair.b.done(&pool).flags, FI_MULTI_RECV));
    CHECK(pair.b.quiet());
}

TEST_CASE_METHOD(MultiReceive, "a partly used buffer can be cancelled", "[multi-receive]") {
    set_minimum(8);
    Buffer pool(medium), out = pattern(small);
    offer(pool);
    send(out);
    CHECK_FALSE(has(b.done(&pool).flags, FI_MULTI_RECV));
    OK(fi_cancel(b.ep.id(), &pool));
    CHECK(b.result(&pool).err == FI_ECANCELED);
    send(out);
    CHECK(b.quiet());
}

TEST_CASE("FI_SOURCE_ERR hands over the address of an unknown sender", "[source]") {
    const uint32_t format = GENERATE(as<uint32_t>(), FI_FORMAT_UNSPEC, FI_SOCKADDR_IN);
    if (format == FI_SOCKADDR_IN) SKIP_ON_EFA_WITHOUT_IP();
    Node a({.addr_format = format}), b({.caps = usual_caps | FI_SOURCE_ERR, .addr_format = format});
    const fi_addr_t to_b = a.insert(b);
    Buffer out = pattern(GENERATE(+small, +large)), in(out.size());
    b.receive(in, 7);
    a.send(out, to_b, 7);
    const Completion entry = b.result(&in);
    CHECK(entry.err == FI_EADDRNOTAVAIL);
    CHECK(entry.len == out.size());
    CHECK(entry.tag == 7);
    CHECK(in == out);
    a.done(&out);

    REQUIRE(entry.details == Buffer(a.name().bytes.data(), a.name().size));
    fi_addr_t to_a = FI_ADDR_NOTAVAIL;
    REQUIRE(fi_av_insert(b.av, entry.details.data(), 1, &to_a, 0, nullptr) == 1);
    CHECK(works(b, to_a, a));
    const Completion known = deliver(a, to_b, b);
    CHECK(known == succeeded);
    CHECK(known.source == to_a);
}

TEST_CASE("FI_AV_USER_ID replaces the source in completions and nowhere else", "[source]") {
    constexpr fi_addr_t id = 0xABCDEF012345;
    Node a, b;
    fi_addr_t to_a = id;
    REQUIRE(fi_av_insert(b.av, a.name().bytes.data(), 1, &to_a, FI_AV_USER_ID, nullptr) == 1);
    CHECK(to_a == 0);
    Buffer out = pattern(small), in(small);
    b.receive(in, 0, to_a);
    a.send(out, a.insert(b));
    CHECK(b.done(&in).source == id);
    CHECK(works(b, to_a, a));
}

TEST_CASE_METHOD(Pair, "a batch posted with FI_MORE goes out with its last operation", "[endpoints]") {
    constexpr size_t count = 100;
    Buffer memory(small), written = pattern(small);
    const Region region(b, memory);
    std::deque<Buffer> out, in;
    for (size_t i = 0; i < count; ++i) {
        const iovec iov = in.emplace_back(small).whole();
        const fi_msg_tagged message{&iov, nullptr, 1, FI_ADDR_UNSPEC, 0, 0, &in[i]};
        POST(fi_trecvmsg(b.ep, &message, i + 1 < count ? FI_MORE : 0));
    }
    a.write(written, region.at(to_b), FI_MORE);
    for (size_t i = 0; i < count; ++i) {
        a.send(out.emplace_back(pattern(small, i)), to_b, 0, i + 1 < count ? FI_MORE : 0);
    }
    for (Buffer& buffer : in) b.done(&buffer);
    a.done(&written);
    CHECK(in == out);
    CHECK(memory == written);
}

TEST_CASE_METHOD(Pair, "a refused call flushes the batch before it", "[endpoints][bad input]") {
    deliver(a, to_b, b);
    Buffer out = pattern(small), in(small);
    b.receive(in);
    a.polled = false;
    a.send(out, to_b, 0, FI_MORE);
    CHECK(fi_send(a.ep, nullptr, 0, nullptr, to_b + 100, nullptr) == -FI_EINVAL);
    b.done(&in);
    CHECK(in == out);
}

TEST_CASE("endpoint options are read back, and unknown ones say so", "[endpoints][bad input]") {
    Node node({.caps = FI_MSG | FI_MULTI_RECV});
    fid* ep = node.ep.id();
    size_t value = 16 * KiB, size = sizeof value;
    OK(fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, size));
    value = 0;
    OK(fi_getopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, &size));
    CHECK(value == 16 * KiB);
    CHECK(size == sizeof value);

    CHECK(fi_setopt(ep, FI_OPT_ENDPOINT, 9999, &value, size) == -FI_ENOPROTOOPT);
    CHECK(fi_getopt(ep, FI_OPT_ENDPOINT, 9999, &value, &size) == -FI_ENOPROTOOPT);
    CHECK(fi_getopt(ep, 9999, FI_OPT_MIN_MULTI_RECV, &value, &size) == -FI_ENOPROTOOPT);
    CHECK(fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, 1) == -FI_EINVAL);
    size = 1;
    CHECK(fi_getopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, &size) == -FI_ETOOSMALL);
}

TEST_CASE("an endpoint's default flags can be read and changed", "[endpoints]") {
    Node a({.selective = true}), b;
    const fi_addr_t to_b = a.insert(b);
    CHECK_FALSE(has(default_flags(a.ep.id(), FI_TRANSMIT), FI_COMPLETION));
    POST(fi_send(a.ep, nullptr, 0, nullptr, to_b, context(1)));

    uint64_t flags = FI_TRANSMIT | FI_RECV | FI_COMPLETION;
    CHECK(fi_control(a.ep.id(), FI_SETOPSFLAG, &flags) == -FI_EINVAL);
    flags = FI_TRANSMIT | FI_COMPLETION;
    OK(fi_control(a.ep.id(), FI_SETOPSFLAG, &flags));
    CHECK(has(default_flags(a.ep.id(), FI_TRANSMIT), FI_COMPLETION));
    CHECK_FALSE(has(default_flags(a.ep.id(), FI_RECV), FI_COMPLETION));
    POST(fi_send(a.ep, nullptr, 0, nullptr, to_b, context(2)));
    CHECK(a.next().op_context == context(2));
    CHECK(a.quiet());
}

TEST_CASE("an alias is the same endpoint with other default flags", "[endpoints]") {
    Node a({.selective = true}), b;
    const fi_addr_t to_b = a.insert(b), to_a = b.insert(a);
    Handle<fid_ep> alias;
    CHECK(fi_ep_alias(a.ep, alias.out(), FI_TRANSMIT | FI_RECV | FI_COMPLETION) == -FI_EINVAL);
    OK(fi_ep_alias(a.ep, alias.out(), FI_TRANSMIT | FI_COMPLETION));
    CHECK(name_of(alias) == a.name());

    POST(fi_tsend(a.ep, nullptr, 0, nullptr, to_b, 1, context(1)));
    POST(fi_tsend(alias, nullptr, 0, nullptr, to_b, 2, context(2)));
    CHECK(a.next().op_context == context(2));
    for (const uint64_t tag : {1, 2}) {
        POST(fi_trecv(b.ep, nullptr, 0, nullptr, to_a, 0, 0xFF, context(3)));
        CHECK(b.done(context(3)).tag == tag);
    }
    CHECK(a.quiet());

    CHECK(a.ep.close() == -FI_EBUSY);
    CHECK(alias.close() == 0);
    CHECK(works(a, to_b, b));
}

TEST_CASE("endpoints of one domain share its regions, an AV, a CQ and counters", "[endpoints]") {
    Node a, b({.counted = FI_RECV});
    Handle<fid_ep> second = b.open_endpoint();
    const fi_addr_t to_a = b.insert(a), to_first = a.insert(b), to_second = a.insert(name_of(second));
    CHECK(to_first != to_second);

    Buffer out = pattern(small), at_first(small), at_second(small), memory(small);
    b.receive(at_first);
    POST(fi_trecv(second, at_second.data(), small, nullptr, to_a, 0, 0, &at_second));
    a.send(out, to_second);
    CHECK(b.next().op_context == &at_second);
    a.send(out, to_first);
    CHECK(b.next().op_context == &at_first);
    CHECK(fi_cntr_read(b.counter(FI_RECV)) == 2);

    const Region region(b, memory);
    for (const fi_addr_t address : {to_first, to_second}) {
        Buffer written = pattern(small, address);
        a.write(written, region.at(address));
        a.done(&written);
        CHECK(memory == written);
    }
    OK(second.close());
    CHECK(works(a, to_first, b));
}

TEST_CASE("a raw key maps to a key that works", "[mr]") {
    Pair pair({.mr_mode = GENERATE(0, +basic_mr_mode)});
    Buffer memory(small), out = pattern(small), raw(64);
    const Region region(pair.b, memory);
    uint64_t base = 1, key = 0;
    size_t size = 0;
    CHECK(fi_mr_raw_attr(region.mr, &base, raw.data(), &size, 0) == -FI_ETOOSMALL);
    CHECK(size == pair.b.info->domain_attr->mr_key_size);
    OK(fi_mr_raw_attr(region.mr, &base, raw.data(), &size, 0));
    OK(fi_mr_map_raw(pair.a.domain, base, raw.data(), size, &key, 0));
    pair.a.write(out, {pair.to_b, base, key});
    pair.a.done(&out);
    CHECK(memory == out);
    CHECK(fi_mr_unmap_key(pair.a.domain, key) == 0);
}
