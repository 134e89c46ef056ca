// Which receive gets which message: tags, sources, probes, cancelling and truncation.
#include <random>

#include "harness/harness.hpp"

namespace {

constexpr uint64_t any_tag = ~uint64_t{0};

// A receive with no buffer, as probes are made.
Completion probe(Node& node, fi_context& context, uint64_t flags, uint64_t tag, uint64_t ignore = 0,
                 fi_addr_t from = FI_ADDR_UNSPEC) {
    const fi_msg_tagged message{.addr = from, .tag = tag, .ignore = ignore, .context = &context};
    POST(fi_trecvmsg(node.ep, &message, flags | FI_COMPLETION));
    return node.result(&context);
}

void receive_masked(Node& node, Buffer& in, uint64_t tag, uint64_t ignore) {
    POST(fi_trecv(node.ep, in.data(), in.size(), nullptr, FI_ADDR_UNSPEC, tag, ignore, &in));
}

}  // namespace

TEST_CASE_METHOD(Pair, "each of the 64 tag bits counts", "[matching]") {
    std::vector<Buffer> in(64, Buffer(0));
    for (int bit = 0; bit < 64; ++bit) b.receive(in[bit], 1ULL << bit);
    for (int bit = 63; bit >= 0; --bit) POST(fi_tinject(a.ep, nullptr, 0, to_b, 1ULL << bit));
    for (int bit = 0; bit < 64; ++bit) CHECK(b.done(&in[bit]).tag == 1ULL << bit);
}

TEST_CASE_METHOD(Pair, "exact and masked receives match oldest first", "[matching]") {
    const bool receives_first = GENERATE(true, false);
    const unsigned seed = GENERATE(1, 2, 3);
    CAPTURE(receives_first, seed);
    constexpr size_t count = 100;
    std::mt19937 random(seed);
    struct Wanted {
        uint64_t tag, ignore;
        Buffer in{8};
    };
    std::vector<uint64_t> tags;
    std::vector<Wanted> receives;
    for (size_t i = 0; i < count; ++i) {
        tags.push_back(random() % 8);
        receives.push_back({random() % 8, random() % 2 ? 0 : random() % 8});
    }

    const auto post_receives = [&] {
        for (Wanted& wanted : receives) receive_masked(b, wanted.in, wanted.tag, wanted.ignore);
    };
    if (receives_first) post_receives();
    for (uint64_t i = 0; i < count; ++i) POST(fi_tinject(a.ep, &i, sizeof i, to_b, tags[i]));
    deliver(a, to_b, b);
    if (!receives_first) post_receives();

    // Whichever side comes first, each receive in turn gets the oldest message that is left for it.
    std::vector<bool> taken(count);
    for (Wanted& wanted : receives) {
        uint64_t i = 0;
        while (i < count && (taken[i] || ((tags[i] ^ wanted.tag) & ~wanted.ignore))) ++i;
        if (i == count) continue;
        taken[i] = true;
        REQUIRE(b.done(&wanted.in).tag == tags[i]);
        REQUIRE(wanted.in == Buffer(&i, sizeof i));
    }
    CHECK(b.quiet());
}

TEST_CASE_METHOD(Pair, "tagged and untagged messages never match each other", "[matching]") {
    Buffer out = pattern(8), tagged(8), untagged(8);
    receive_masked(b, tagged, 0, any_tag);
    POST(fi_inject(a.ep, out.data(), 4, to_b));
    POST(fi_tinject(a.ep, out.data(), 5, to_b, 0));
    POST(fi_tinject(a.ep, out.data(), 6, to_b, 0));
    POST(fi_inject(a.ep, out.data(), 7, to_b));
    CHECK(b.done(&tagged).len == 5);
    for (const size_t size : {4, 7}) {
        POST(fi_recv(b.ep, untagged.data(), 8, nullptr, FI_ADDR_UNSPEC, &untagged));
        CHECK(b.done(&untagged).len == size);
    }
}

TEST_CASE_METHOD(Pair, "a directed receive takes only its own source", "[matching]") {
    const bool tagged = GENERATE(true, false);
    const bool receive_first = GENERATE(true, false);
    Node c;
    const fi_addr_t to_c = b.insert(c), c_to_b = c.insert(b);
    Buffer from_c(0), from_anyone(0);
    const auto receive = [&](Buffer& in, fi_addr_t source) {
        POST(tagged ? fi_trecv(b.ep, nullptr, 0, nullptr, source, 0, 0, &in)
                    : fi_recv(b.ep, nullptr, 0, nullptr, source, &in));
    };
    const auto send = [&](Node& from, fi_addr_t to) {
        POST(tagged ? fi_tinject(from.ep, nullptr, 0, to, 0) : fi_inject(from.ep, nullptr, 0, to));
        deliver(from, to, b);
    };
    if (receive_first) receive(from_c, to_c);
    send(a, to_b);
    send(c, c_to_b);
    if (!receive_first) receive(from_c, to_c);
    CHECK(b.done(&from_c).source == to_c);
    receive(from_anyone, FI_ADDR_UNSPEC);
    CHECK(b.done(&from_anyone).source == to_a);
}

TEST_CASE("without FI_DIRECTED_RECV the source of a receive is ignored", "[matching]") {
    Node a, b({.caps = FI_TAGGED});
    Buffer out = pattern(small), in(small);
    b.receive(in, 0, b.insert(b));
    a.send(out, a.insert(b));
    b.done(&in);
    CHECK(in == out);
}

TEST_CASE("a message that came before its sender was inserted matches a directed receive", "[matching]") {
    const size_t size = GENERATE(+small, +large);
    Node a, b;
    const fi_addr_t to_b = a.insert(b);
    Buffer out = pattern(size), in(size);
    a.send(out, to_b);
    CHECK(deliver(a, to_b, b).source == FI_ADDR_NOTAVAIL);
    const fi_addr_t to_a = b.insert(a);
    b.receive(in, 0, to_a);
    CHECK(b.done(&in).source == to_a);
    CHECK(in == out);
    a.done(&out);
}

TEST_CASE_METHOD(Pair, "a peek that misses is an error entry and leaves no receive behind", "[probe]") {
    fi_context context{};
    CHECK(probe(b, context, FI_PEEK, 7).err == FI_ENOMSG);
    CHECK(probe(b, context, FI_PEEK | FI_CLAIM, 7).err == FI_ENOMSG);
    POST(fi_tinject(a.ep, nullptr, 0, to_b, 7));
    deliver(a, to_b, b);
    CHECK(b.quiet());
    CHECK(probe(b, context, FI_PEEK, 8).err == FI_ENOMSG);
    CHECK(probe(b, context, FI_PEEK, 7, 0, b.insert(b)).err == FI_ENOMSG);
    CHECK(probe(b, context, FI_PEEK, 7, 0, to_a) == succeeded);
}

TEST_CASE_METHOD(Pair, "a peek describes a message and leaves it in place", "[probe]") {
    const size_t size = GENERATE(as<size_t>(), 0, small, medium, large);
    Buffer out = pattern(size), in(size);
    POST(fi_tsenddata(a.ep, out.data(), size, nullptr, 42, to_b, 7, &out));
    deliver(a, to_b, b);
    fi_context context{};
    for (const uint64_t ignore : {uint64_t{0}, any_tag}) {
        const Completion entry = probe(b, context, FI_PEEK, 7 & ~ignore, ignore);
        CHECK(entry == succeeded);
        CHECK(has(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA));
        CHECK(entry.len == size);
        CHECK(entry.tag == 7);
        CHECK(entry.data == 42);
        CHECK(entry.source == to_a);
    }
    b.receive(in, 7);
    b.done(&in);
    a.done(&out);
    CHECK(in == out);
}

TEST_CASE_METHOD(Pair, "a claimed message goes only to its claimant", "[probe]") {
    const size_t size = GENERATE(+small, +medium, +large);
    Buffer first = pattern(size, 1), second = pattern(size, 2), claimed(size), other(size);
    a.send(first, to_b, 7);
    a.send(second, to_b, 7);
    deliver(a, to_b, b);
    fi_context claim{};
    CHECK(probe(b, claim, FI_PEEK | FI_CLAIM, 7).len == size);
    b.receive(other, 7);
    b.done(&other);
    CHECK(other == second);

    const iovec iov = claimed.whole();
    const fi_msg_tagged message{&iov, nullptr, 1, FI_ADDR_UNSPEC, 7, 0, &claim};
    POST(fi_trecvmsg(b.ep, &message, FI_CLAIM));
    CHECK(b.done(&claim).len == size);
    CHECK(claimed == first);
    a.done(&first);
    a.done(&second);
}

TEST_CASE_METHOD(Pair, "a discarded message is gone, and its sender completes", "[probe]") {
    const size_t size = GENERATE(+small, +medium, +large);
    Buffer out = pattern(size);
    a.send(out, to_b, 7);
    deliver(a, to_b, b);
    fi_context context{};
    SECTION("while peeking") { CHECK(probe(b, context, FI_PEEK | FI_DISCARD, 7) == succeeded); }
    SECTION("after claiming") {
        CHECK(probe(b, context, FI_PEEK | FI_CLAIM, 7) == succeeded);
        CHECK(probe(b, context, FI_CLAIM | FI_DISCARD, 7) == succeeded);
    }
    CHECK(a.result(&out) == succeeded);
    CHECK(probe(b, context, FI_PEEK, 7).err == FI_ENOMSG);
    CHECK(works(a, to_b, b));
}

TEST_CASE_METHOD(Pair, "claiming or discarding out of the blue is refused", "[probe][bad input]") {
    fi_context never_peeked{};
    const fi_msg_tagged message{.addr = FI_ADDR_UNSPEC, .context = &never_peeked};
    CHECK(fi_trecvmsg(b.ep, &message, FI_CLAIM) == -FI_EINVAL);
    CHECK(fi_trecvmsg(b.ep, &message, FI_DISCARD) < 0);
    CHECK(works(a, to_b, b));
}

TEST_CASE_METHOD(Pair, "a cancelled receive reports so, and the next one gets the message", "[cancel]") {
    const auto [kind, ignore] =
        GENERATE(table<uint64_t, uint64_t>({{FI_MSG, 0}, {FI_TAGGED, 0}, {FI_TAGGED, any_tag}}));
    Buffer out = pattern(8), cancelled(8), kept(8);
    for (Buffer* in : {&cancelled, &kept}) {
        OK(kind == FI_MSG ? fi_recv(b.ep, in->data(), 8, nullptr, FI_ADDR_UNSPEC, in)
                          : fi_trecv(b.ep, in->data(), 8, nullptr, FI_ADDR_UNSPEC, 7, ignore, in));
    }
    CHECK(fi_cancel(b.ep.id(), &cancelled) == 0);
    const Completion entry = b.result(&cancelled);
    CHECK(entry.err == FI_ECANCELED);
    CHECK(has(entry.flags, kind | FI_RECV));

    OK(kind == FI_MSG ? fi_inject(a.ep, out.data(), 8, to_b) : fi_tinject(a.ep, out.data(), 8, to_b, 7));
    b.done(&kept);
    CHECK(kept == out);
    CHECK(cancelled.untouched());
}

TEST_CASE_METHOD(Pair, "cancelling a receive that has matched gives exactly one completion", "[cancel]") {
    Buffer out = pattern(large), in(large);
    a.send(out, to_b);
    deliver(a, to_b, b);
    b.receive(in);
    fi_cancel(b.ep.id(), &in);
    const Completion entry = b.result(&in);
    const Buffer handed_back = in;
    CHECK((entry.err == FI_ECANCELED || (entry.err == 0 && in == out)));
    fi_cancel(b.ep.id(), &in);
    CHECK(b.quiet());
    CHECK(in == handed_back);
}

TEST_CASE_METHOD(Pair, "a message longer than its receive is truncated", "[truncation]") {
    const bool expected = GENERATE(true, false);
    for (const size_t size : {small, medium, 300 * KiB, large}) {
        for (const size_t room : {size_t{0}, size_t{10}, size - 1}) {
            CAPTURE(expected, size, room);
            Buffer out = pattern(size), in(size);
            const auto receive = [&] { POST(fi_trecv(b.ep, in.data(), room, nullptr, to_a, 0, 0xFF, &in)); };
            if (expected) receive();
            POST(fi_tsenddata(a.ep, out.data(), size, nullptr, 42, to_b, 7, &out));
            deliver(a, to_b, b);
            if (!expected) receive();

            const Completion entry = b.result(&in);
            CHECK(entry == Outcome(FI_ETRUNC, 0));
            CHECK(has(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA));
            CHECK(entry.len == room);
            CHECK(entry.olen == size - room);
            CHECK(entry.tag == 7);
            CHECK(entry.data == 42);
            CHECK(in.slice(0, room) == out.slice(0, room));
            CHECK(in.slice(room, size - room).untouched());
            CHECK(a.result(&out) == succeeded);
        }
    }
}
