// FI_HMEM: accelerator memory through the program's own copies, and through CUDA.
#include "harness/harness.hpp"
#include "harness/memory.hpp"

namespace {

constexpr int cuda_api_permitted = 10;  // FI_OPT_CUDA_API_PERMITTED, which came after libfabric 1.17.

Kind each_accelerator() { return GENERATE(Kind::overridden, Kind::cuda); }
Transfer each_transfer() { return GENERATE(Transfer::send, Transfer::write, Transfer::read); }

void finish(Transfer transfer, Pair& pair, Memory& source, Memory& sink) {
    if (transfer != Transfer::read) pair.a.done(&source);
    if (transfer != Transfer::write) pair.b.done(&sink);
}

int permit_cuda(Node& node, bool permitted) {
    Handle<fid_ep> ep;
    OK(fi_endpoint(node.domain, node.info.get(), ep.out(), nullptr));
    return fi_setopt(ep.id(), FI_OPT_ENDPOINT, cuda_api_permitted, &permitted, sizeof permitted);
}

int try_to_register(Node& node, fi_hmem_iface iface, int device = 0) {
    Buffer buffer(small);
    const iovec memory{device_address(buffer.data()), small};
    fi_mr_attr attr = region_attributes(memory, iface, 1);
    attr.device.cuda = device;
    Handle<fid_mr> mr;
    return fi_mr_regattr(node.domain, &attr, 0, mr.out());
}

// For a scope, the override copies fail once they have moved this much.
struct FailingCopies {
    explicit FailingCopies(uint64_t after) { override_copies.byte_limit = override_copies.bytes + after; }
    FailingCopies(const FailingCopies&) = delete;
    ~FailingCopies() { override_copies.byte_limit = UINT64_MAX; }
};

}  // namespace

TEST_CASE_METHOD(Pair, "only a disguised node's buffers go through the override copies", "[disguise]") {
    Buffer out = pattern(GENERATE(+small, +large)), in(out.size());
    const Region region(b, in);
    const uint64_t before = override_copies.bytes;
    SECTION("a message") {
        b.receive(in);
        a.send(out, to_b);
        b.done(&in);
    }
    SECTION("a write") { a.write(out, region.at(to_b)); }
    SECTION("a read") { a.read(out, region.at(to_b)); }
    a.done(&out);
    CHECK(in == out);
    const uint64_t copied = override_copies.bytes - before;
    CHECK((on_accelerator() ? copied >= out.size() + in.size() : copied == 0));
}

TEST_CASE("FI_HMEM is granted on request, to a program that offers FI_MR_HMEM", "[memory]") {
    const Info granted = query(hints_for(with_hmem()));
    REQUIRE(granted);
    CHECK(has(granted->caps & granted->tx_attr->caps & granted->rx_attr->caps, FI_HMEM));
    CHECK(has(granted->domain_attr->mr_mode, FI_MR_HMEM));
    CHECK_FALSE(query(hints_for({.caps = usual_caps | FI_HMEM, .mr_mode = basic_mr_mode})));
    const Info unasked = query(hints_for({.mr_mode = FI_MR_HMEM}));
    REQUIRE(unasked);
    CHECK_FALSE(has(unasked->caps, FI_HMEM));
    CHECK_FALSE(has(unasked->domain_attr->mr_mode, FI_MR_HMEM));
}

TEST_CASE("messages and RMA move accelerator memory, at one end or both", "[memory]") {
    const Kind kind = each_accelerator();
    HmemPair pair(kind, {.mr_mode = EACH_MR_MODE});
    for (const auto& [from, to] : {std::pair(kind, kind), {kind, Kind::host}, {Kind::host, kind}}) {
        for (const Transfer transfer : {Transfer::send, Transfer::write, Transfer::read}) {
            for (const size_t size : {size_t{1}, small, medium, large}) {
                INFO("kinds " << int(from) << " to " << int(to));
                CAPTURE(transfer, size);
                const Buffer wanted = pattern(size, size);
                Memory source(pair.a, from, wanted), sink(pair.b, to, Buffer(size));
                start(transfer, pair, source, sink);
                finish(transfer, pair, source, sink);
                CHECK(sink.contents() == wanted);
            }
        }
    }
}

TEST_CASE("one unexpected message can mix host and accelerator parts", "[memory]") {
    const Kind kind = each_accelerator();
    const size_t half = GENERATE(+small, +medium, +large);
    HmemPair pair(kind);
    Buffer host_out = pattern(half, 1), host_in(half);
    const Memory device_out(pair.a, kind, pattern(half, 2)), device_in(pair.b, kind, Buffer(half));
    const iovec out[] = {host_out.whole(), {device_out.data(), half}};
    const iovec in[] = {{device_in.data(), half}, host_in.whole()};
    void *out_descs[] = {nullptr, device_out.desc}, *in_descs[] = {device_in.desc, nullptr};
    POST(fi_sendv(pair.a.ep, out, out_descs, 2, pair.to_b, context(1)));
    deliver(pair.a, pair.to_b, pair.b);
    POST(fi_recvv(pair.b.ep, in, in_descs, 2, FI_ADDR_UNSPEC, context(2)));
    pair.a.done(context(1));
    pair.b.done(context(2));
    CHECK(device_in.contents() == pattern(half, 1));
    CHECK(host_in == pattern(half, 2));
}

TEST_CASE("an atomic's operands, target and result can all be accelerator memory", "[memory]") {
    const Kind kind = each_accelerator();
    HmemPair pair(kind, {.mr_mode = EACH_MR_MODE});
    const auto word = [](uint64_t value) { return Buffer(&value, sizeof value); };
    const Memory operand(pair.a, kind, word(5)), expected(pair.a, kind, word(35));
    const Memory result(pair.a, kind, word(0)), target(pair.b, kind, word(30));
    const Remote to = target.at(pair.to_b);

    POST(fi_fetch_atomic(pair.a.ep, operand.data(), 1, operand.desc, result.data(), result.desc, to.peer,
                         to.addr, to.key, FI_UINT64, FI_SUM, context(1)));
    pair.a.done(context(1));
    CHECK(result.contents() == word(30));
    POST(fi_compare_atomic(pair.a.ep, operand.data(), 1, operand.desc, expected.data(), expected.desc,
                           result.data(), result.desc, to.peer, to.addr, to.key, FI_UINT64, FI_CSWAP,
                           context(2)));
    pair.a.done(context(2));
    CHECK(result.contents() == word(35));
    CHECK(target.contents() == word(5));
}

TEST_CASE("a large transfer takes few copies, each of many packets", "[memory]") {
    constexpr size_t size = 4 * MiB;
    const Kind kind = each_accelerator();
    const Transfer transfer = each_transfer();
    CAPTURE(kind, transfer);
    HmemPair pair(kind);
    Memory source(pair.a, kind, pattern(size)), sink(pair.b, kind, Buffer(size));
    const uint64_t before = copies_made(kind);
    start(transfer, pair, source, sink);
    finish(transfer, pair, source, sink);
    const uint64_t copies = copies_made(kind) - before;
    CHECK(copies >= (kind == Kind::cuda && single_copy_allowed() ? 1 : 2));
    CHECK(copies <= 2 * size / (128 * KiB));
    CHECK(sink.contents() == pattern(size));
}

TEST_CASE("CUDA's calls can be forbidden only by a program that brings its own copies", "[memory]") {
    Node node(with_hmem());
    CHECK(permit_cuda(node, true) == 0);
    CHECK(permit_cuda(node, false) == -FI_EOPNOTSUPP);
    use_override_copies(node.domain);
    CHECK(permit_cuda(node, false) == 0);
}

TEST_CASE("memory of an absent accelerator is refused", "[memory][bad input]") {
    Node node(with_hmem());
    CHECK(try_to_register(node, FI_HMEM_ZE) == -FI_ENOSYS);
    CHECK(try_to_register(node, FI_HMEM_CUDA, 7) == -FI_ENOSYS);
    CHECK(works(node, node.insert(node), node));
}

// In a process of its own, as CUDA starts only once.
TEST_CASE("with no GPU, FI_HMEM is granted and only CUDA memory is refused", "[.][no-gpu]") {
    const Setting no_gpu("CUDA_VISIBLE_DEVICES", "");
    Node node(with_hmem());
    CHECK(try_to_register(node, FI_HMEM_CUDA) == -FI_ENOSYS);
    CHECK(works(node, node.insert(node), node));
}

TEST_CASE("a copy that fails ends its transfer with an error", "[memory][bad input]") {
    const Transfer transfer = each_transfer();
    const bool at_source = GENERATE(true, false);
    const auto [size, good_bytes] =
        GENERATE(table<size_t, size_t>({{small, 0}, {medium, 0}, {large, 0}, {large, large - 1}}));
    CAPTURE(transfer, at_source, size, good_bytes);
    HmemPair pair(Kind::overridden);
    Memory source(pair.a, at_source ? Kind::overridden : Kind::host, pattern(size));
    Memory sink(pair.b, at_source ? Kind::host : Kind::overridden, Buffer(size));
    {
        const FailingCopies failing(good_bytes);
        start(transfer, pair, source, sink);
        if (transfer != Transfer::read) {
            // The sender of a message need not hear of what happens at its receiver.
            const Completion entry = pair.a.result(&source);
            if (at_source || transfer == Transfer::write) CHECK(entry.err != 0);
        }
        if (transfer == Transfer::send) {
            deliver(pair.a, pair.to_b, pair.b);
            if (at_source) fi_cancel(pair.b.ep.id(), &sink);  // In case nothing was sent.
        }
        if (transfer != Transfer::write) CHECK(pair.b.result(&sink).err != 0);
    }
    start(transfer, pair, source, sink);
    finish(transfer, pair, source, sink);
    CHECK(sink.contents() == pattern(size));
}

TEST_CASE("a copy that fails ends its atomic with an error", "[memory][bad input]") {
    const bool at_target = GENERATE(true, false);
    HmemPair pair(Kind::overridden);
    const Memory result(pair.a, at_target ? Kind::host : Kind::overridden, Buffer(8));
    const Memory target(pair.b, at_target ? Kind::overridden : Kind::host, pattern(8));
    const Remote to = target.at(pair.to_b);
    const FailingCopies failing(0);
    POST(fi_fetch_atomic(pair.a.ep, nullptr, 1, nullptr, result.data(), result.desc, to.peer, to.addr, to.key,
                         FI_UINT64, FI_ATOMIC_READ, context(1)));
    CHECK(pair.a.result(context(1)).err != 0);
    CHECK(result.contents().untouched());
    CHECK(works(pair.a, pair.to_b, pair.b));
}
