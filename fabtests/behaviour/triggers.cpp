// Triggered operations, the deferred work queue, and fences.
#include "harness/accelerator.hpp"
#include "harness/harness.hpp"

namespace {

const Options triggering{.caps = usual_caps | FI_TRIGGER, .counted = FI_SEND | FI_RECV};

fi_triggered_context when(fid_cntr* counter, size_t threshold) {
    return {FI_TRIGGER_THRESHOLD, {.threshold = {counter, threshold}}};
}

// An empty message whose tag says which it was.
ssize_t send_when(Node& node, fi_triggered_context& trigger, fi_addr_t to, uint64_t tag) {
    const fi_msg_tagged message{.addr = to, .tag = tag, .context = &trigger};
    return fi_tsendmsg(node.ep, &message, FI_TRIGGER);
}

uint64_t next_tag(Node& node) {
    POST(fi_trecv(node.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, ~uint64_t{0}, context(1)));
    return node.done(context(1)).tag;
}

int queue(Node& node, fi_deferred_work& work) {
    if (node.disguise) node.disguise->cover(work);
    return fi_control(node.domain.id(), FI_QUEUE_WORK, &work);
}

// Deferred work that changes a counter.
struct CounterWork {
    CounterWork(fid_cntr* trigger, uint64_t threshold, fi_op_type type, fid_cntr* target, uint64_t value)
        : op{target, value}, work{{}, threshold, trigger, nullptr, type, {.cntr = &op}} {}
    CounterWork(const CounterWork&) = delete;
    fi_op_cntr op;
    fi_deferred_work work;
};

// One word each for `a` to send, receive or fetch into, and one in `b`'s region, described for every kind
// of operation. So both ways of deferring are tested on the same list.
struct EveryOperation : Pair {
    static constexpr uint64_t ours = 5, theirs = 30;

    EveryOperation() : Pair(triggering) {}

    void set_context(void* context) {
        plain.context = tagged.context = rma.context = atomic.context = context;
    }

    // Supplies the other half of a message.
    void prepare_peer(fi_op_type type) {
        if (type == FI_OP_SEND) POST(fi_recv(b.ep, &remote, 8, nullptr, to_a, nullptr));
        if (type == FI_OP_TSEND) POST(fi_trecv(b.ep, &remote, 8, nullptr, to_a, 0, 0, nullptr));
        if (type == FI_OP_RECV) POST(fi_inject(b.ep, &remote, 8, to_a));
        if (type == FI_OP_TRECV) POST(fi_tinject(b.ep, &remote, 8, to_a, 0));
        if (type == FI_OP_COMPARE_ATOMIC) atomic.op = FI_CSWAP;
    }

    // The operand is filled in last of all, since a deferred operation must not read it early.
    void check_waits_for_gate() {
        OK(fi_cntr_add(gate, 1));
        CHECK(a.quiet());
        CHECK(std::array{local, remote, fetched} == std::array<uint64_t, 3>{0, theirs, 0});
        local = ours;
        OK(fi_cntr_add(gate, 1));
    }

    void check_effect(fi_op_type type) {
        if (type == FI_OP_SEND || type == FI_OP_TSEND) b.done(nullptr);
        const bool inbound = type == FI_OP_RECV || type == FI_OP_TRECV || type == FI_OP_READ;
        const bool sums = type == FI_OP_ATOMIC || type == FI_OP_FETCH_ATOMIC;
        CHECK(local == (inbound ? theirs : ours));
        CHECK(remote == (inbound ? theirs : sums ? theirs + ours : ours));
        CHECK(fetched == (type >= FI_OP_FETCH_ATOMIC ? theirs : 0));
    }

    fid_cntr* gate = a.open_counter();
    uint64_t local = 0, remote = theirs, fetched = 0, expected = theirs;
    Region region{b, &remote, 8};
    Remote to = region.at(to_b);
    iovec iov{&local, 8};
    fi_ioc operand{&local, 1}, result{&fetched, 1}, compare{&expected, 1};
    fi_rma_iov bytes{to.addr, 8, to.key};
    fi_rma_ioc words{to.addr, 1, to.key};
    fi_msg plain{&iov, nullptr, 1, to_b};
    fi_msg_tagged tagged{&iov, nullptr, 1, to_b};
    fi_msg_rma rma{&iov, nullptr, 1, to_b, &bytes, 1};
    fi_msg_atomic atomic{&operand, nullptr, 1, to_b, &words, 1, FI_UINT64, FI_SUM};
};

fi_op_type each_deferred_op() {
    return GENERATE(FI_OP_RECV, FI_OP_SEND, FI_OP_TRECV, FI_OP_TSEND, FI_OP_READ, FI_OP_WRITE, FI_OP_ATOMIC,
                    FI_OP_FETCH_ATOMIC, FI_OP_COMPARE_ATOMIC);
}

struct Gated : Pair {
    Gated() : Pair(triggering) {}
    fid_cntr* gate = a.open_counter();
};

}  // namespace

TEST_CASE_METHOD(EveryOperation, "every kind of operation can wait for a trigger", "[triggers]") {
    const fi_op_type type = each_deferred_op();
    CAPTURE(type);
    fi_triggered_context trigger = when(gate, 2);
    set_context(&trigger);
    prepare_peer(type);
    switch (type) {
    case FI_OP_RECV: OK(fi_recvmsg(a.ep, &plain, FI_TRIGGER)); break;
    case FI_OP_SEND: OK(fi_sendmsg(a.ep, &plain, FI_TRIGGER)); break;
    case FI_OP_TRECV: OK(fi_trecvmsg(a.ep, &tagged, FI_TRIGGER)); break;
    case FI_OP_TSEND: OK(fi_tsendmsg(a.ep, &tagged, FI_TRIGGER)); break;
    case FI_OP_READ: OK(fi_readmsg(a.ep, &rma, FI_TRIGGER)); break;
    case FI_OP_WRITE: OK(fi_writemsg(a.ep, &rma, FI_TRIGGER)); break;
    case FI_OP_ATOMIC: OK(fi_atomicmsg(a.ep, &atomic, FI_TRIGGER)); break;
    case FI_OP_FETCH_ATOMIC: OK(fi_fetch_atomicmsg(a.ep, &atomic, &result, nullptr, 1, FI_TRIGGER)); break;
    default: OK(fi_compare_atomicmsg(a.ep, &atomic, &compare, nullptr, 1, &result, nullptr, 1, FI_TRIGGER));
    }
    // The lists are the caller's again once the call returns.
    iov = {};
    operand = result = compare = {};
    bytes = {};
    words = {};
    check_waits_for_gate();
    a.done(&trigger);
    check_effect(type);
}

TEST_CASE_METHOD(EveryOperation, "every kind of operation can be deferred work", "[triggers]") {
    const fi_op_type type = each_deferred_op();
    const uint64_t flags = GENERATE(as<uint64_t>(), 0, FI_COMPLETION);
    CAPTURE(type, flags);
    fid_cntr* completed = a.open_counter();
    fi_deferred_work work{{}, 2, gate, completed, type};
    set_context(&work.context);
    prepare_peer(type);
    fi_op_msg as_plain{a.ep, plain, flags};
    fi_op_tagged as_tagged{a.ep, tagged, flags};
    fi_op_rma as_rma{a.ep, rma, flags};
    fi_op_atomic as_atomic{a.ep, atomic, flags};
    fi_op_fetch_atomic as_fetch{a.ep, atomic, {&result, nullptr, 1}, flags};
    fi_op_compare_atomic as_compare{a.ep, atomic, {&result, nullptr, 1}, {&compare, nullptr, 1}, flags};
    if (type == FI_OP_RECV || type == FI_OP_SEND) work.op.msg = &as_plain;
    if (type == FI_OP_TRECV || type == FI_OP_TSEND) work.op.tagged = &as_tagged;
    if (type == FI_OP_READ || type == FI_OP_WRITE) work.op.rma = &as_rma;
    if (type == FI_OP_ATOMIC) work.op.atomic = &as_atomic;
    if (type == FI_OP_FETCH_ATOMIC) work.op.fetch_atomic = &as_fetch;
    if (type == FI_OP_COMPARE_ATOMIC) work.op.compare_atomic = &as_compare;
    OK(queue(a, work));

    check_waits_for_gate();
    until([&] { return fi_cntr_read(completed) == 1; });
    check_effect(type);
    if (flags) {
        a.done(&work.context);
    } else {
        CHECK(a.quiet());
        CHECK(fi_cntr_read(a.counter(FI_SEND)) + fi_cntr_read(a.counter(FI_RECV)) == 0);
    }
}

TEST_CASE_METHOD(Gated, "an alias can make FI_TRIGGER the default", "[triggers]") {
    Handle<fid_ep> alias;
    OK(fi_ep_alias(a.ep, alias.out(), FI_TRANSMIT | FI_TRIGGER));
    fi_triggered_context trigger = when(gate, 1);
    OK(fi_tsend(alias, nullptr, 0, nullptr, to_b, 7, &trigger));
    CHECK(a.quiet());
    OK(fi_cntr_add(gate, 1));
    CHECK(next_tag(b) == 7);
    a.done(&trigger);
}

TEST_CASE_METHOD(Gated, "triggers fire by threshold, and equal ones in the order posted", "[triggers]") {
    const size_t thresholds[] = {5, 1, 3, 3, 9, 2, 3};
    std::deque<fi_triggered_context> triggers;
    for (const size_t threshold : thresholds) {
        triggers.push_back(when(gate, threshold));
        OK(send_when(a, triggers.back(), to_b, triggers.size() - 1));
    }
    const bool by_setting = GENERATE(false, true);
    OK(by_setting ? fi_cntr_set(gate, 8) : fi_cntr_add(gate, 8));
    for (const uint64_t index : {1, 5, 2, 3, 6, 0}) CHECK(next_tag(b) == index);
    settle();
    CHECK_FALSE(a.finished(&triggers[4]));
    OK(fi_cntr_add(gate, 1));
    CHECK(next_tag(b) == 4);
}

TEST_CASE_METHOD(Gated, "a trigger whose threshold is already met fires at once", "[triggers]") {
    OK(fi_cntr_set(gate, 3));
    fi_triggered_context trigger = when(gate, GENERATE(0, 3));
    OK(send_when(a, trigger, to_b, 7));
    CHECK(next_tag(b) == 7);
}

TEST_CASE_METHOD(Gated, "a triggered send forwards what a receive brought in", "[triggers]") {
    Buffer out = pattern(large), relayed(large), back(large);
    fi_triggered_context trigger = when(b.counter(FI_RECV), 1);
    const iovec iov = relayed.whole();
    const fi_msg_tagged message{&iov, nullptr, 1, to_a, 0, 0, &trigger};
    OK(fi_tsendmsg(b.ep, &message, FI_TRIGGER));
    b.receive(relayed);
    a.receive(back);
    a.send(out, to_b);
    a.done(&back);
    b.done(&trigger);
    CHECK(back == out);
}

TEST_CASE_METHOD(Gated, "an armed trigger can be cancelled", "[triggers]") {
    fi_triggered_context cancelled = when(gate, 1), kept = when(gate, 1);
    OK(send_when(a, cancelled, to_b, 1));
    OK(send_when(a, kept, to_b, 2));
    OK(fi_cancel(a.ep.id(), &cancelled));
    CHECK(a.result(&cancelled).err == FI_ECANCELED);
    OK(fi_cntr_add(gate, 1));
    CHECK(next_tag(b) == 2);
}

TEST_CASE_METHOD(Gated, "a trigger that cannot work is refused", "[triggers][bad input]") {
    fid_cntr* foreign = b.open_counter();
    fi_triggered_context on_foreign = when(foreign, 1), on_nothing = when(nullptr, 1);
    CHECK(send_when(a, on_foreign, to_b, 0) == -FI_EINVAL);
    CHECK(send_when(a, on_nothing, to_b, 0) == -FI_EINVAL);
    const fi_msg no_context{.addr = to_b};
    CHECK(fi_sendmsg(a.ep, &no_context, FI_TRIGGER) == -FI_EINVAL);

    CounterWork from_foreign(foreign, 1, FI_OP_CNTR_ADD, gate, 1),
        to_foreign(gate, 0, FI_OP_CNTR_ADD, foreign, 1);
    CHECK(queue(a, from_foreign.work) == -FI_EINVAL);
    CHECK(queue(a, to_foreign.work) == -FI_EINVAL);
    CounterWork with_completion(gate, 0, FI_OP_CNTR_ADD, gate, 1);
    with_completion.work.completion_cntr = gate;
    CHECK(queue(a, with_completion.work) == -FI_EINVAL);

    OK(fi_cntr_add(foreign, 1));
    CHECK(a.quiet());
    CHECK(fi_cntr_read(gate) == 0);
    CHECK(fi_cntr_read(foreign) == 1);
    CHECK(works(a, to_b, b));
}

TEST_CASE_METHOD(Gated, "counter work runs in threshold order, and can set off more", "[triggers]") {
    fid_cntr *middle = a.open_counter(), *last = a.open_counter();
    CounterWork add(gate, 2, FI_OP_CNTR_ADD, middle, 5), set(gate, 1, FI_OP_CNTR_SET, middle, 100);
    CounterWork follow(middle, 105, FI_OP_CNTR_SET, last, 7);
    for (CounterWork* each : {&follow, &add, &set}) OK(queue(a, each->work));
    OK(fi_cntr_add(gate, 2));
    until([&] { return fi_cntr_read(last) == 7; });
    CHECK(fi_cntr_read(middle) == 105);
}

TEST_CASE_METHOD(Gated, "a long chain of work runs to its end", "[triggers]") {
    // Long enough to overflow the stack if each link were fired from inside the one before.
    constexpr uint64_t length = 50'000;
    std::deque<CounterWork> chain;
    for (uint64_t i = 1; i <= length; ++i)
        OK(queue(a, chain.emplace_back(gate, i, FI_OP_CNTR_ADD, gate, 1).work));
    OK(fi_cntr_add(gate, 1));
    until([&] { return fi_cntr_read(gate) > length; });
    CHECK(fi_cntr_read(gate) == length + 1);
}

TEST_CASE_METHOD(Gated, "errors count towards the threshold of deferred work", "[triggers]") {
    fid_cntr* fired = a.open_counter();
    CounterWork add(gate, 2, FI_OP_CNTR_ADD, fired, 1);
    OK(queue(a, add.work));
    OK(fi_cntr_add(gate, 1));
    CHECK(fi_cntr_read(fired) == 0);
    OK(fi_cntr_adderr(gate, 1));
    until([&] { return fi_cntr_read(fired) == 1; });
}

TEST_CASE_METHOD(EveryOperation, "deferred work that fails counts as an error", "[triggers]") {
    fid_cntr* completed = a.open_counter();
    bytes.key ^= 1;
    fi_op_rma write{a.ep, rma, 0};
    fi_deferred_work work{{}, 0, gate, completed, FI_OP_WRITE, {.rma = &write}};
    write.msg.context = &work.context;
    OK(queue(a, work));
    CHECK(a.next() == access_refused);
    CHECK(fi_cntr_readerr(completed) == 1);
    CHECK(fi_cntr_read(completed) == 0);
}

TEST_CASE_METHOD(Gated, "deferred work can be cancelled and flushed", "[triggers]") {
    fid_cntr *other_gate = a.open_counter(), *sum = a.open_counter();
    CounterWork one(gate, 1, FI_OP_CNTR_ADD, sum, 1), two(gate, 1, FI_OP_CNTR_ADD, sum, 2);
    CounterWork four(other_gate, 1, FI_OP_CNTR_ADD, sum, 4);
    for (CounterWork* each : {&one, &two, &four}) OK(queue(a, each->work));
    const auto survivors = [&] {
        OK(fi_cntr_add(gate, 1));
        OK(fi_cntr_add(other_gate, 1));
        settle();
        return fi_cntr_read(sum);
    };
    SECTION("one request") {
        OK(fi_control(a.domain.id(), FI_CANCEL_WORK, &one.work));
        CHECK(survivors() == 2 + 4);
        CHECK(fi_control(a.domain.id(), FI_CANCEL_WORK, &two.work) == -FI_ENOENT);
    }
    SECTION("all that wait on one counter") {
        fi_deferred_work selector{.triggering_cntr = gate};
        OK(fi_control(a.domain.id(), FI_FLUSH_WORK, &selector));
        CHECK(survivors() == 4);
    }
    SECTION("everything") {
        OK(fi_control(a.domain.id(), FI_FLUSH_WORK, nullptr));
        CHECK(survivors() == 0);
    }
}

TEST_CASE_METHOD(EveryOperation, "an endpoint can close with triggers armed", "[triggers][bad input]") {
    fi_triggered_context trigger = when(gate, 1);
    set_context(&trigger);
    OK(fi_writemsg(a.ep, &rma, FI_TRIGGER));
    fi_op_rma write{a.ep, rma, 0};
    fi_deferred_work work{{}, 1, gate, nullptr, FI_OP_WRITE, {.rma = &write}};
    write.msg.context = &work.context;
    OK(queue(a, work));
    CHECK(a.ep.close() == 0);
    OK(fi_cntr_add(gate, 1));
    settle();
    CHECK(remote == theirs);
}

TEST_CASE("an endpoint can close with operations in flight", "[triggers][bad input]") {
    // With no timeout, a close that waited for these would never return.
    const Setting timeout("FI_SRD_TIMEOUT_MS", "0");
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    peer.run([](Child& child) { child.node.polled = false; });
    Buffer out = pattern(large), posted(small), copy(large);
    uint64_t fetched = 42;
    node.send(out, remote.peer);
    node.receive(posted);
    node.read(copy, remote + 64);
    node.fetch_add(fetched, remote);
    CHECK(node.ep.close() == 0);

    // The buffers are ours again: nothing more is written to them, or sent from them.
    out.scribble();
    copy = out;
    fetched = 42;
    CHECK(peer.run([](Child& child) {
        child.node.polled = true;
        child.node.receive(child.message = Buffer(large));
        settle(100ms);
        if (!child.node.finished(&child.message)) return true;
        return child.node.result(&child.message).err != 0 || child.message == pattern(large);
    }));
    CHECK(copy == out);
    CHECK(fetched == 42);
}

TEST_CASE("a fenced operation, and those after it, see what came before", "[fence]") {
    Pair pair({.caps = usual_caps | FI_FENCE});
    Node &a = pair.a, &b = pair.b;
    Buffer memory(large);
    const Region region(b, memory);
    const Remote to = region.at(pair.to_b);
    for (int round = 0; round < 5; ++round) {
        Buffer bulk = pattern(large, round), notice(0), noticed(0), tail(small);
        b.receive(noticed);
        a.write(bulk, to, FI_INJECT_COMPLETE);
        a.send(notice, pair.to_b, 0, FI_FENCE);
        a.read(tail, to + (large - small));
        b.done(&noticed);
        CHECK(memory == bulk);
        a.done(&tail);
        CHECK(tail == bulk.slice(large - small, small));
        a.done(&bulk);
        a.done(&notice);

        Buffer before(large), overwrite = pattern(small, 99);
        a.read(before, to);
        a.write(overwrite, to + (large - small), FI_FENCE);
        a.done(&overwrite);
        CHECK(a.finished(&before));
        a.done(&before);
        CHECK(before == bulk);
    }
}

TEST_CASE("closing a region cancels all its work, even what the first cancellation makes due", "[triggers]") {
    if (on_accelerator()) SKIP_BECAUSE("the harness chooses the descriptors");
    Pair pair(triggering);
    Node& a = pair.a;
    fid_cntr *first = a.open_counter(), *second = a.open_counter();
    uint64_t word = 0;
    Region region(a, &word, sizeof word);
    void* descriptor = fi_mr_desc(region.mr);
    const iovec part{&word, sizeof word};
    fi_op_msg one{a.ep, {&part, &descriptor, 1, pair.to_b, context(1)}, FI_COMPLETION}, two = one;
    two.msg.context = context(2);
    fi_deferred_work head{{}, 1, first, second, FI_OP_SEND, {.msg = &one}};
    fi_deferred_work tail{{}, 1, second, nullptr, FI_OP_SEND, {.msg = &two}};
    OK(queue(a, head));
    OK(queue(a, tail));
    OK(region.mr.close());
    for (const int work : {1, 2}) CHECK(a.result(context(work)) == Outcome(FI_ECANCELED, 0));
    CHECK(a.stat("messages_sent") == 0);
}

TEST_CASE("a fence holds up only its own peer", "[fence]") {
    Pair pair({.caps = usual_caps | FI_FENCE});
    Node other;
    Buffer unmatched = pattern(large), fenced(0), first(large), second(0);
    pair.b.receive(second, 2);
    pair.a.send(unmatched, pair.to_b, 1);
    pair.a.send(fenced, pair.to_b, 2, FI_FENCE);
    CHECK(works(pair.a, pair.a.insert(other), other));
    CHECK(pair.b.quiet());
    pair.b.receive(first, 1);
    pair.b.done(&second);
    CHECK(first == unmatched);
}
