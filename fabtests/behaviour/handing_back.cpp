// Once a buffer is handed back, nothing reads it. Each is unmapped at that moment, so a late read is a crash,
// or a fault in the kernel that fails other operations.
#include <sys/mman.h>

#include "faults.hpp"

namespace {

// Copied, borrowed on a jumbo path, the longest that goes unasked, and by rendezvous.
constexpr std::array lent_sizes{small, 5 * KiB, medium, 64 * KiB, 256 * KiB, 300 * KiB};
constexpr size_t lent_count = 2 * lent_sizes.size();

// A pattern in pages of its own. Its address is the context of its operation.
class LentPages {
public:
    LentPages(size_t size, uint64_t seed) : contents(pattern(size, seed)), range{nullptr, size} {
        map(PROT_READ | PROT_WRITE, 0);
        memcpy(range.iov_base, contents.data(), size);
    }
    LentPages(const LentPages&) = delete;
    ~LentPages() { munmap(range.iov_base, range.iov_len); }

    void register_with(Node& node) {
        region.emplace(node, range.iov_base, range.iov_len);
        desc_ = fi_mr_desc(region->mr);
    }
    // The addresses stay taken, or a later mapping could hide a read.
    void unmap() {
        region.reset();
        map(PROT_NONE, MAP_FIXED);
    }

    void send(Pair& pair, uint64_t tag, uint64_t flags = 0) {
        const fi_msg_tagged message{&range, &desc_, 1, pair.to_b, tag, 0, this};
        POST(fi_tsendmsg(pair.a.ep, &message, flags | FI_COMPLETION));
    }
    void write(Pair& pair, Remote to, uint64_t flags = 0) {
        const fi_rma_iov target{to.addr, range.iov_len, to.key};
        const fi_msg_rma message{&range, &desc_, 1, to.peer, &target, 1, this};
        POST(fi_writemsg(pair.a.ep, &message, flags | FI_COMPLETION));
    }

    const Buffer contents;
    iovec range;
    std::optional<Region> region;

private:
    void map(int protection, int placement) {
        range.iov_base =
            mmap(range.iov_base, range.iov_len, protection, MAP_PRIVATE | MAP_ANONYMOUS | placement, -1, 0);
        if (range.iov_base == MAP_FAILED) fail("cannot map the pages");
    }

    void* desc_ = nullptr;
};

// Node a lends buffers of each size, and b has a sink for each.
struct Lender : Pair {
    explicit Lender(const Options& options = {}) : Pair(options) {
        for (size_t i = 0; i < lent_count; ++i) {
            sources.emplace_back(lent_sizes[i % lent_sizes.size()], i);
            sinks.emplace_back(sources[i].contents.size());
        }
        deliver(a, to_b, b);
    }

    void receive_all() {
        for (size_t i = 0; i < lent_count; ++i) b.receive(sinks[i], i);
    }
    void send_all(uint64_t flags = 0) {
        for (size_t i = 0; i < lent_count; ++i) sources[i].send(*this, i, flags);
    }
    void write_all(uint64_t flags = 0) {
        for (Buffer& sink : sinks) targets.emplace_back(b, sink);
        for (size_t i = 0; i < lent_count; ++i) sources[i].write(*this, targets[i].at(to_b), flags);
    }
    void read_all() {
        for (size_t i = 0; i < lent_count; ++i) b.read(sinks[i], sources[i].region.value().at(to_a));
    }
    void register_all() {
        for (LentPages& source : sources) source.register_with(a);
    }
    void unmap_all() {
        for (LentPages& source : sources) source.unmap();
    }

    // Unmaps each source as its completion comes, and gives those in the order of the sources.
    std::vector<Completion> take_back() {
        std::vector<Completion> entries(lent_count);
        for (size_t count = 0; count < lent_count; ++count) {
            Completion entry = a.next();
            const auto source = std::find_if(sources.begin(), sources.end(),
                                             [&](LentPages& other) { return &other == entry.op_context; });
            REQUIRE(source != sources.end());
            source->unmap();
            entries[source - sources.begin()] = std::move(entry);
        }
        return entries;
    }

    bool arrived(size_t index) const { return sinks[index] == sources[index].contents; }

    // A message that follows on the same link, and so would share its failure.
    void check_link() {
        Buffer out = pattern(medium), in(medium);
        b.receive(in, lent_count);
        a.send(out, to_b, lent_count, FI_DELIVERY_COMPLETE);
        a.done(&out);
        b.done(&in);
        CHECK(in == out);
    }

    // For a message that may never have left. It is settled once a later one has arrived, or the sender has
    // gone.
    Completion end_receive(size_t index) {
        fi_cancel(b.ep.id(), &sinks[index]);
        return b.result(&sinks[index]);
    }

    std::deque<LentPages> sources;
    std::deque<Buffer> sinks;
    std::deque<Region> targets;
};

void poll_times(int count) {
    while (count-- > 0) Node::poll_all();
}

}  // namespace

TEST_CASE("a send's buffer is not read after its completion, at any level", "[handing back]") {
    const uint64_t level = GENERATE(as<uint64_t>(), 0, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE,
                                    FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE);
    const bool registered = GENERATE(false, true);
    CAPTURE(level, registered);
    Lender pair({.mr_mode = registered ? basic_mr_mode : 0});
    if (registered) pair.register_all();
    pair.receive_all();
    pair.send_all(level);
    for (const Completion& entry : pair.take_back()) CHECK(entry == succeeded);
    for (size_t i = 0; i < lent_count; ++i) {
        CHECK(pair.b.result(&pair.sinks[i]) == succeeded);
        CHECK(pair.arrived(i));
    }
    pair.check_link();
}

TEST_CASE("an unexpected message outlives its sender's buffer", "[handing back]") {
    const uint64_t level = GENERATE(as<uint64_t>(), 0, FI_INJECT_COMPLETE, FI_DELIVERY_COMPLETE);
    Lender pair;
    for (size_t i = 0; i < lent_count; ++i) {
        CAPTURE(level, i);
        LentPages& source = pair.sources[i];
        if (source.contents.size() > 64 * KiB) continue;  // it waits for its receive
        source.send(pair, i, level);
        pair.a.done(&source);
        source.unmap();
        pair.b.receive(pair.sinks[i], i);
        pair.b.done(&pair.sinks[i]);
        CHECK(pair.arrived(i));
    }
}

TEST_CASE("an inject's buffer is not read after the call", "[handing back]") {
    Pair pair;
    const size_t size = pair.a.info->tx_attr->inject_size;
    std::deque<LentPages> sources;
    for (size_t i = 0; i < 40; ++i) {
        sources.emplace_back(size, i).send(pair, i, FI_INJECT);
        sources.back().unmap();
    }
    for (size_t i = 0; i < sources.size(); ++i) {
        Buffer in(size);
        pair.b.receive(in, i);
        pair.b.done(&in);
        pair.a.done(&sources[i]);
        CHECK(in == sources[i].contents);
    }
}

TEST_CASE("a write's buffer is not read after its completion, at any level", "[handing back]") {
    const uint64_t level = GENERATE(as<uint64_t>(), 0, FI_INJECT_COMPLETE, FI_DELIVERY_COMPLETE);
    Lender pair({.mr_mode = EACH_MR_MODE});
    CAPTURE(level, pair.a.options.mr_mode);
    pair.write_all(level);
    for (const Completion& entry : pair.take_back()) CHECK(entry == succeeded);
    pair.check_link();
    for (size_t i = 0; i < lent_count; ++i) CHECK(pair.arrived(i));
}

TEST_CASE("a read that its target has counted is not served again", "[handing back]") {
    Lender pair({.caps = usual_caps | FI_RMA_EVENT, .counted = FI_REMOTE_READ});
    pair.register_all();
    for (size_t i = 0; i < lent_count; ++i) {
        CAPTURE(i);
        LentPages& source = pair.sources[i];
        pair.b.read(pair.sinks[i], source.region.value().at(pair.to_a));
        until([&] { return fi_cntr_read(pair.a.counter(FI_REMOTE_READ)) > i; });
        // The region stays open, so only the count has handed the memory back.
        require_system(mprotect(source.range.iov_base, source.range.iov_len, PROT_NONE), "mprotect");
        CHECK(pair.b.result(&pair.sinks[i]) == succeeded);
        CHECK(pair.arrived(i));
    }
}

TEST_CASE("a region that has closed is not read", "[handing back][memory]") {
    const int polls = GENERATE(0, 1, 4);
    Lender pair({.mr_mode = EACH_MR_MODE});
    CAPTURE(polls, pair.a.options.mr_mode);
    pair.register_all();
    const auto close_regions = [&] {
        poll_times(polls);
        pair.unmap_all();
        pair.check_link();
    };
    const auto whole_or_closed = [](const Completion& entry) {
        UNSCOPED_INFO(entry);
        return entry.err == 0 || entry.err == FI_ECANCELED || entry.prov_errno == FI_SRD_STATUS_LOCAL_ACCESS;
    };
    SECTION("by sends") {
        pair.receive_all();
        pair.send_all();
        close_regions();
        for (size_t i = 0; i < lent_count; ++i) {
            const Completion sent = pair.a.result(&pair.sources[i]);
            CHECK(whole_or_closed(sent));
            const Completion received =
                sent.err == FI_ECANCELED ? pair.end_receive(i) : pair.b.result(&pair.sinks[i]);
            CHECK((received.err == 0 ? pair.arrived(i) : sent.err != 0));
        }
    }
    SECTION("by writes") {
        pair.write_all();
        close_regions();
        for (size_t i = 0; i < lent_count; ++i) {
            const Completion entry = pair.a.result(&pair.sources[i]);
            CHECK((entry.err == 0 ? pair.arrived(i) : whole_or_closed(entry)));
        }
    }
    SECTION("for a peer's reads") {
        pair.read_all();
        close_regions();
        for (size_t i = 0; i < lent_count; ++i) {
            const Completion entry = pair.b.result(&pair.sinks[i]);
            CAPTURE(i, entry);
            CHECK((entry.err == 0 ? pair.arrived(i) : entry == access_refused));
        }
    }
}

TEST_CASE("an endpoint that has closed reads no buffer", "[handing back]") {
    const int polls = GENERATE(0, 1, 4);
    const bool serves_reads = GENERATE(false, true);
    Lender pair;
    if (serves_reads) {
        pair.register_all();
        pair.read_all();
    } else {
        pair.receive_all();
        pair.send_all();
    }
    poll_times(polls);
    OK(pair.a.ep.close());
    pair.unmap_all();
    settle(5ms);
    for (size_t i = 0; i < lent_count; ++i) {
        const Completion entry = pair.end_receive(i);
        CAPTURE(polls, serves_reads, i, entry);
        CHECK((entry.err == 0 ? pair.arrived(i) : entry.err == FI_ECANCELED || peer_left(entry)));
    }
}

TEST_CASE("a send's buffer is not read after a cancel has ended it", "[handing back]") {
    const int polls = GENERATE(0, 2);
    Lender pair;
    pair.receive_all();
    pair.send_all();
    poll_times(polls);
    for (size_t i = 0; i < lent_count; i += 2) fi_cancel(pair.a.ep.id(), &pair.sources[i]);
    const std::vector<Completion> entries = pair.take_back();
    pair.check_link();
    for (size_t i = 0; i < lent_count; ++i) {
        CAPTURE(polls, i, entries[i]);
        if (i % 2 == 0 && entries[i].err == FI_ECANCELED) {
            CHECK(pair.end_receive(i).err == FI_ECANCELED);
        } else {
            CHECK(entries[i] == succeeded);
            CHECK(pair.b.result(&pair.sinks[i]) == succeeded);
            CHECK(pair.arrived(i));
        }
    }
}

TEST_CASE("a buffer is not read after its operation has failed", "[handing back]") {
    Lender pair({.mr_mode = EACH_MR_MODE});
    SECTION("a write that its target refuses") {
        for (LentPages& source : pair.sources) source.write(pair, {pair.to_b, 0, 12345});
        for (const Completion& entry : pair.take_back()) CHECK(entry == access_refused);
        pair.check_link();
    }
    SECTION("a write whose target region closes") {
        pair.write_all();
        poll_times(1);
        pair.targets.clear();
        for (const Completion& entry : pair.take_back())
            CHECK((entry == succeeded || entry == access_refused));
        pair.check_link();
    }
    SECTION("a send whose peer closes") {
        pair.receive_all();
        pair.send_all(FI_DELIVERY_COMPLETE);
        OK(pair.b.ep.close());
        for (const Completion& entry : pair.take_back()) CHECK((entry.err == 0 || peer_left(entry)));
        CHECK(pair.a.quiet());
    }
}

TEST_CASE("a send's buffer is not read after a short receive has ended it", "[handing back]") {
    Lender pair;
    for (Buffer& sink : pair.sinks) sink.resize(sink.size() / 3);
    pair.receive_all();
    pair.send_all(FI_DELIVERY_COMPLETE);
    for (const Completion& entry : pair.take_back()) CHECK(entry == succeeded);
    for (size_t i = 0; i < lent_count; ++i) {
        CHECK(pair.b.result(&pair.sinks[i]).err == FI_ETRUNC);
        CHECK(pair.sinks[i] == pair.sources[i].contents.slice(0, pair.sinks[i].size()));
    }
    pair.check_link();
}

TEST_CASE("a long send from memory that is not mapped fails, and does not count as sent",
          "[handing back][memory][bad input]") {
    if (over_efa()) SKIP_BECAUSE("only UDP has the kernel read the buffer");
    // With faults, UDP borrows whether or not this host has segmentation offload.
    const Setting network("FI_SRD_SHM", "0"), faults("FI_SRD_FAULTS", "dup=1%");
    Pair pair;
    LentPages source(large, 1);
    Buffer in(large);
    source.unmap();
    pair.b.receive(in);
    source.send(pair, 0);
    CHECK(pair.a.result(&source) == Outcome(FI_EINVAL, FI_SRD_STATUS_LOCAL_ACCESS));
    CHECK(peer_left(pair.b.result(&in)));
    CHECK(works(pair.a, pair.to_b, pair.b));
}
