// Memory regions, and reading and writing them.
#include <set>

#include "harness/harness.hpp"

namespace {

enum class RmaForm { plain, vector, msg, with_data, msg_with_data, msg_inject, inject, inject_with_data };

constexpr uint64_t write_data = 0x89ABCDEF;
constexpr size_t margin = 33;

struct PairInEachMode : Pair {
    PairInEachMode() : Pair({.mr_mode = EACH_MR_MODE}) {}
};

ssize_t write(RmaForm form, Node& node, Buffer& out, Remote to) {
    fid_ep* ep = node.ep;
    const void* data = out.data();
    const size_t size = out.size();
    const auto iov = out.split(node.info->tx_attr->iov_limit);
    const fi_rma_iov target{to.addr, size, to.key};
    const fi_msg_rma message{iov.data(), nullptr, iov.size(), to.peer, &target, 1, &out, write_data};
    switch (form) {
    case RmaForm::plain: return fi_write(ep, data, size, nullptr, to.peer, to.addr, to.key, &out);
    case RmaForm::vector:
        return fi_writev(ep, iov.data(), nullptr, iov.size(), to.peer, to.addr, to.key, &out);
    case RmaForm::msg: return fi_writemsg(ep, &message, 0);
    case RmaForm::with_data:
        return fi_writedata(ep, data, size, nullptr, write_data, to.peer, to.addr, to.key, &out);
    case RmaForm::msg_with_data: return fi_writemsg(ep, &message, FI_REMOTE_CQ_DATA);
    case RmaForm::msg_inject: return fi_writemsg(ep, &message, FI_INJECT);
    case RmaForm::inject: return fi_inject_write(ep, data, size, to.peer, to.addr, to.key);
    default: return fi_inject_writedata(ep, data, size, write_data, to.peer, to.addr, to.key);
    }
}

ssize_t read(RmaForm form, Node& node, Buffer& in, Remote from) {
    const auto iov = in.split(node.info->tx_attr->iov_limit);
    const fi_rma_iov source{from.addr, in.size(), from.key};
    const fi_msg_rma message{iov.data(), nullptr, iov.size(), from.peer, &source, 1, &in};
    switch (form) {
    case RmaForm::plain:
        return fi_read(node.ep, in.data(), in.size(), nullptr, from.peer, from.addr, from.key, &in);
    case RmaForm::vector:
        return fi_readv(node.ep, iov.data(), nullptr, iov.size(), from.peer, from.addr, from.key, &in);
    default: return fi_readmsg(node.ep, &message, 0);
    }
}

void check_write(Pair& pair, RmaForm form, size_t size) {
    CAPTURE(form, size);
    const Buffer wanted = pattern(size, size);
    Buffer out = wanted, memory(size + 2 * margin);
    const Region region(pair.b, memory);
    POST(write(form, pair.a, out, region.at(pair.to_b) + margin));
    if (form >= RmaForm::msg_inject) out.scribble();

    if (form == RmaForm::with_data || form == RmaForm::msg_with_data || form == RmaForm::inject_with_data) {
        const Completion entry = pair.b.done(nullptr);
        CHECK(entry.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA));
        CHECK(entry.data == write_data);
        CHECK(entry.len == size);
        CHECK(memory.slice(margin, size) == wanted);
    }
    if (form < RmaForm::inject) CHECK(pair.a.done(&out).flags == (FI_RMA | FI_WRITE));
    if (form == RmaForm::inject) until([&] { return memory.slice(margin, size) == wanted; });
    CHECK(memory.slice(margin, size) == wanted);
    CHECK(memory.slice(0, margin).untouched());
    CHECK(memory.slice(margin + size, margin).untouched());
}

bool round_trips(Node& node, Remote remote, const Buffer& memory) {
    Buffer out = pattern(memory.size(), remote.key), in(memory.size());
    node.write(out, remote);
    node.done(&out);
    node.read(in, remote);
    node.done(&in);
    return memory == out && in == out;
}

TEST_CASE("in a burst of small writes and atomics, each has its own outcome", "[rma]") {
    constexpr size_t count = 700;  // more than a ring holds
    const auto refused = [](size_t index) { return index % 11 == 3 || index % 97 < 2; };
    const auto fetches = [](size_t index) { return index % 13 == 5; };
    Pair pair({.counted = FI_WRITE});
    deliver(pair.a, pair.to_b, pair.b);
    const Buffer before = pattern(count * sizeof(uint64_t));
    Buffer memory = before;
    const Region region(pair.b, memory);
    std::vector<Buffer> sources(count, Buffer(sizeof(uint64_t)));
    std::vector<uint64_t> fetched(count);
    for (size_t index = 0; index < count; ++index) {
        Remote word = region.at(pair.to_b) + index * sizeof(uint64_t);
        word.key += refused(index);
        if (fetches(index))
            pair.a.fetch_add(fetched[index], word);
        else
            pair.a.write(sources[index], word);
    }

    uint64_t writes[2] = {};
    for (size_t index = 0; index < count; ++index) {
        CAPTURE(index);
        const void* context = fetches(index) ? static_cast<void*>(&fetched[index]) : &sources[index];
        REQUIRE(pair.a.result(context) == (refused(index) ? access_refused : succeeded));
        const auto word_of = [&](const Buffer& all) {
            return all.slice(index * sizeof(uint64_t), sizeof(uint64_t));
        };
        if (refused(index))
            REQUIRE(word_of(memory) == word_of(before));
        else if (fetches(index))
            REQUIRE(Buffer(&fetched[index], sizeof(uint64_t)) == word_of(before));
        else
            REQUIRE(word_of(memory) == sources[index]);
        writes[refused(index)] += !fetches(index);
    }
    CHECK(fi_cntr_read(pair.a.counter(FI_WRITE)) == writes[false]);
    CHECK(fi_cntr_readerr(pair.a.counter(FI_WRITE)) == writes[true]);
}

TEST_CASE("closing the region that an atomic fetches into fails that one, and leaves the memory alone",
          "[rma]") {
    if (on_accelerator()) SKIP_BECAUSE("the harness chooses the descriptors");
    Process target;
    Node node;
    const Remote word = target.memory(target.connect(node));
    uint64_t one = 1, lost = 0, fetched = 0;
    Region results(node, &lost, sizeof lost);
    target.stop();
    POST(fi_fetch_atomic(node.ep, &one, 1, nullptr, &lost, fi_mr_desc(results.mr), word.peer, word.addr,
                         word.key, FI_UINT64, FI_SUM, &lost));
    node.fetch_add(fetched, word);
    OK(results.mr.close());
    CHECK(node.result(&lost) == Outcome(FI_EINVAL, FI_SRD_STATUS_LOCAL_ACCESS));
    target.resume();
    node.done(&fetched);
    CHECK(fetched == 0xEEEEEEEEEEEEEEEF);
    CHECK(lost == 0);
    CHECK(node.quiet());
}

}  // namespace

TEST_CASE("every form of write lands where it should", "[rma]") {
    Pair pair({.mr_mode = EACH_MR_MODE});
    for (const RmaForm form :
         {RmaForm::plain, RmaForm::vector, RmaForm::msg, RmaForm::with_data, RmaForm::msg_with_data}) {
        for (const size_t size : {size_t{0}, size_t{1}, small, medium, 300 * KiB, large}) {
            check_write(pair, form, size);
        }
    }
    for (const RmaForm form : {RmaForm::msg_inject, RmaForm::inject, RmaForm::inject_with_data}) {
        for (const size_t size : {size_t{1}, pair.a.info->tx_attr->inject_size})
            check_write(pair, form, size);
    }
    CHECK(pair.a.quiet());
    CHECK(pair.b.quiet());
}

TEST_CASE("every form of read fetches what it should", "[rma]") {
    Pair pair({.mr_mode = EACH_MR_MODE});
    Buffer memory = pattern(large + margin);
    const Region region(pair.b, memory, FI_REMOTE_READ);
    for (const RmaForm form : {RmaForm::plain, RmaForm::vector, RmaForm::msg}) {
        for (const size_t size : {size_t{0}, size_t{1}, small, medium, 300 * KiB, large}) {
            CAPTURE(form, size);
            Buffer in(size);
            POST(read(form, pair.a, in, region.at(pair.to_b) + margin));
            CHECK(pair.a.done(&in).flags == (FI_RMA | FI_READ));
            CHECK(in == memory.slice(margin, size));
        }
    }
    CHECK(pair.b.quiet());
}

TEST_CASE_METHOD(Pair, "one operation can span as many regions as the limit says", "[rma]") {
    const size_t piece = GENERATE(+small, 300 * KiB);
    const size_t count = a.info->tx_attr->rma_iov_limit;
    std::deque<Buffer> memories;
    std::deque<Region> regions;
    std::vector<fi_rma_iov> targets;
    for (size_t i = 0; i < count; ++i) {
        const Remote remote = regions.emplace_back(b, memories.emplace_back(piece)).at(to_b);
        targets.push_back({remote.addr, piece, remote.key});
    }
    Buffer out = pattern(count * piece), in(count * piece);
    const auto from = out.split(2), into = in.split(2);
    const fi_msg_rma writing{from.data(), nullptr, 2, to_b, targets.data(), count, &out};
    POST(fi_writemsg(a.ep, &writing, 0));
    a.done(&out);
    for (size_t i = 0; i < count; ++i) CHECK(memories[i] == out.slice(i * piece, piece));
    const fi_msg_rma reading{into.data(), nullptr, 2, to_b, targets.data(), count, &in};
    POST(fi_readmsg(a.ep, &reading, 0));
    a.done(&in);
    CHECK(in == out);
    CHECK(a.quiet());
}

TEST_CASE_METHOD(PairInEachMode, "a write with data uses up no posted receive", "[rma]") {
    Buffer out = pattern(small), in(small), memory(small);
    const Region region(b, memory);
    POST(fi_recv(b.ep, in.data(), small, nullptr, FI_ADDR_UNSPEC, &in));
    POST(write(RmaForm::with_data, a, out, region.at(to_b)));
    CHECK(b.done(nullptr).source == to_a);
    CHECK(in.untouched());
    POST(fi_inject(a.ep, out.data(), 8, to_b));
    CHECK(b.done(&in).len == 8);
}

TEST_CASE_METHOD(PairInEachMode, "many reads and writes can be in flight", "[rma]") {
    constexpr size_t count = 100, size = 5000;
    Buffer sink(count * size), source = pattern(count * size);
    const Region writable(b, sink), readable(b, source);
    std::deque<Buffer> out, in;
    for (size_t i = 0; i < count; ++i) {
        a.write(out.emplace_back(source.slice(i * size, size)), writable.at(to_b) + i * size);
        a.read(in.emplace_back(size), readable.at(to_b) + i * size);
    }
    for (size_t i = 0; i < count; ++i) {
        a.done(&out[i]);
        a.done(&in[i]);
    }
    CHECK(sink == source);
    CHECK(in == out);
    CHECK(a.stat("rma_writes") == count);
    CHECK(a.stat("rma_reads") == count);
}

TEST_CASE_METHOD(PairInEachMode, "a write completes at each level, and has landed at delivery-complete",
                 "[rma]") {
    const uint64_t level = GENERATE(FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE);
    for (const size_t size : {small, large}) {
        const Buffer wanted = pattern(size);
        Buffer out = wanted, memory(size);
        const Region region(b, memory);
        a.write(out, region.at(to_b), level);
        a.done(&out);
        out.scribble();
        if (level != FI_DELIVERY_COMPLETE) until([&] { return memory == wanted; });
        CHECK(memory == wanted);
    }
}

TEST_CASE("a node can read and write its own memory", "[rma]") {
    Node node({.mr_mode = EACH_MR_MODE});
    Buffer memory(GENERATE(+small, +large));
    const Region region(node, memory);
    CHECK(round_trips(node, region.at(node.insert(node)), memory));
}

TEST_CASE("RMA works under each choice of mr_mode", "[mr]") {
    Pair pair({.mr_mode = GENERATE(0, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY, +basic_mr_mode,
                                   basic_mr_mode | FI_MR_LOCAL | FI_MR_ENDPOINT)});
    Buffer memory(medium);
    const Region region(pair.b, memory);
    CHECK(round_trips(pair.a, region.at(pair.to_b), memory));
}

TEST_CASE_METHOD(Pair, "each way to register gives the key that was asked for", "[mr]") {
    constexpr uint64_t key = 0xFEDCBA9876543210;
    Buffer memory(small);
    const iovec iov = memory.whole();
    Handle<fid_mr> mr;
    SECTION("fi_mr_reg") {
        OK(fi_mr_reg(b.domain, memory.data(), small, any_access, 0, key, 0, mr.out(), context(1)));
    }
    SECTION("fi_mr_regv") { OK(fi_mr_regv(b.domain, &iov, 1, any_access, 0, key, 0, mr.out(), context(1))); }
    SECTION("fi_mr_regattr") {
        fi_mr_attr attr{};
        attr.mr_iov = &iov;
        attr.iov_count = 1;
        attr.access = any_access;
        attr.requested_key = key;
        attr.context = context(1);
        OK(fi_mr_regattr(b.domain, &attr, 0, mr.out()));
    }
    CHECK(fi_mr_key(mr) == key);
    CHECK(mr.id()->context == context(1));
    CHECK(round_trips(a, {to_b, 0, key}, memory));
}

TEST_CASE_METHOD(Pair, "descriptors are accepted though none is needed", "[mr]") {
    Buffer out = pattern(large), in(large);
    const Region source(a, out, FI_SEND), sink(b, in, FI_RECV);
    POST(fi_recv(b.ep, in.data(), large, fi_mr_desc(sink.mr), FI_ADDR_UNSPEC, &in));
    POST(fi_send(a.ep, out.data(), large, fi_mr_desc(source.mr), to_b, &out));
    a.done(&out);
    b.done(&in);
    CHECK(in == out);
}

TEST_CASE_METHOD(Pair, "a key is refused while in use, and free once its region closes", "[mr][bad input]") {
    Buffer first(small), second(small);
    Handle<fid_mr> holder, rival;
    OK(fi_mr_reg(b.domain, first.data(), small, any_access, 0, 7, 0, holder.out(), nullptr));
    CHECK(fi_mr_reg(b.domain, second.data(), small, any_access, 0, 7, 0, rival.out(), nullptr) == -FI_ENOKEY);
    CHECK(round_trips(a, {to_b, 0, 7}, first));
    OK(holder.close());
    OK(fi_mr_reg(b.domain, second.data(), small, any_access, 0, 7, 0, rival.out(), nullptr));
    CHECK(round_trips(a, {to_b, 0, 7}, second));
}

TEST_CASE("keys that the provider chooses are neither reused nor evenly spaced", "[mr]") {
    Node node({.mr_mode = basic_mr_mode});
    Buffer memory(small);
    std::set<uint64_t> keys, steps;
    uint64_t previous = 0;
    for (int i = 0; i < 1000; ++i) {
        const uint64_t key = Region(node, memory).at(0).key;
        keys.insert(key);
        steps.insert(key - std::exchange(previous, key));
    }
    CHECK(keys.size() == 1000);
    CHECK(steps.size() > 500);
}

TEST_CASE_METHOD(PairInEachMode, "once a region has closed, a write that was under way leaves it alone",
                 "[mr]") {
    Buffer out = pattern(4 * MiB), memory(4 * MiB);
    Region region(b, memory);
    deliver(a, to_b, b);
    a.write(out, region.at(to_b));
    for (int rounds = GENERATE(0, 1, 3); rounds > 0; --rounds) Node::poll_all();
    OK(region.mr.close());
    const Buffer at_close = memory;
    const Completion entry = a.result(&out);
    CHECK(entry == (at_close == out && entry.err == 0 ? succeeded : access_refused));
    CHECK(memory == at_close);
    CHECK(works(a, to_b, b));
}
