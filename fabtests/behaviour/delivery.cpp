// What the program takes for sent arrives, whatever becomes of its sender.
#include <csignal>
#include <thread>

#include "faults.hpp"

namespace {

constexpr Duration brief = 400ms;

// With this, a receiver has its senders keep all but the first few payloads.
Setting tiny_budget() { return {"FI_SRD_UNEXPECTED_BYTES", "8K"}; }
Setting brief_timeout() { return {"FI_SRD_TIMEOUT_MS", std::to_string(brief.count())}; }

constexpr size_t inject_size = 3000;
constexpr size_t more_than_a_ring = 400;

// The first half brings the throttle about, and the second meets it.
void inject_many(Node& node, fi_addr_t peer, size_t count) {
    for (size_t i = 0; i < count; ++i) {
        POST(fi_tinject(node.ep, pattern(inject_size, i).data(), inject_size, peer, i));
        if (i != count / 2) continue;
        Buffer out(1);
        node.send(out, peer, ~0ULL, FI_DELIVERY_COMPLETE);
        node.done(&out);
    }
}

bool takes_inject(Node& node, size_t index) {
    Buffer in(inject_size);
    node.receive(in, index);
    return node.result(&in) == succeeded && in == pattern(inject_size, index);
}

}  // namespace

TEST_CASE("injects that a slow receiver takes outlast their sender's call of exit", "[delivery][long]") {
    constexpr size_t count = 44;
    const Setting budget = tiny_budget(), timeout = brief_timeout();
    Process peer;
    Node node;
    peer.connect(node);
    peer.run([](Child& child) { inject_many(child.node, child.parent, count); });
    REQUIRE(peer.stat("rendezvous_sent") >= 20);
    peer.start([](Child&) { exit(0); });
    // The last go first, since those are the ones that their sender has kept.
    for (size_t i = count; i-- > 0;) {
        if (i > count - 20) std::this_thread::sleep_for(brief / 8);
        REQUIRE(takes_inject(node, i));
    }
    CHECK(peer.wait() == 0);
}

TEST_CASE("injects that no receive takes are handed over before their sender ends", "[delivery][long]") {
    constexpr size_t count = 200;
    const bool closes = GENERATE(false, true);
    const Setting budget = tiny_budget(), timeout = brief_timeout();
    Process peer;
    Node node;
    peer.connect(node);
    peer.run([](Child& child) { inject_many(child.node, child.parent, count); });
    REQUIRE(peer.stat("rendezvous_sent") > 0);
    peer.start([=](Child& child) {
        if (closes) OK(child.node.ep.close());
        exit(0);
    });
    CHECK(peer.wait() == 0);
    for (size_t i = 0; i < count; ++i) REQUIRE(takes_inject(node, i));
}

TEST_CASE("a close waits for a receiver that is stopped for a while", "[delivery][long]") {
    constexpr size_t count = more_than_a_ring;
    Process sender, receiver;
    sender.run([name = receiver.name()](Child& child) {
        child.parent = child.node.insert(name);
        inject_many(child.node, child.parent, 1);
    });
    receiver.stop();
    sender.start([](Child& child) {
        for (size_t i = 1; i < count; ++i)
            POST(fi_tinject(child.node.ep, pattern(inject_size, i).data(), inject_size, child.parent, i));
        exit(0);
    });
    std::this_thread::sleep_for(2600ms);
    receiver.resume();
    CHECK(sender.wait() == 0);
    CHECK(receiver.run([](Child& child) {
        size_t right = 0;
        while (right < count && takes_inject(child.node, right)) ++right;
        return right;
    }) == count);
}

TEST_CASE("a close gives up on a receiver that stays silent", "[delivery][long]") {
    const Setting timeout = brief_timeout();
    Process receiver;
    Node node;
    const fi_addr_t address = receiver.connect(node);
    receiver.stop();
    for (size_t i = 0; i < more_than_a_ring; ++i)
        POST(fi_tinject(node.ep, pattern(inject_size, i).data(), inject_size, address, i));
    const std::string host = node.host();
    const CapturedStderr told;
    CHECK(node.ep.close() == 0);
    // On a slow machine the peer may have been given up before the close, and then the entries say so.
    CHECK(((contains(told.text(), "srd: closing") && contains(told.text(), host)) || !node.quiet()));
}

TEST_CASE("endpoints that close together do not wait for each other's receives", "[delivery][long]") {
    const Setting budget = tiny_budget(), timeout("FI_SRD_TIMEOUT_MS", "0");
    Process peer;
    Node node;
    const fi_addr_t address = peer.connect(node);
    peer.run([](Child& child) { inject_many(child.node, child.parent, 40); });
    inject_many(node, address, 40);
    peer.start([](Child&) { exit(0); });
    CHECK(node.ep.close() == 0);
    CHECK(peer.wait() == 0);
}

TEST_CASE("a sender that was stopped until its peer gave up completes only what arrives",
          "[delivery][long]") {
    constexpr size_t count = 8;
    const Setting timeout = brief_timeout();
    Process peer;
    Node node;
    const fi_addr_t address = peer.connect(node);
    peer.start([](Child& child) {
        raise(SIGSTOP);
        std::vector<Buffer> out(count, pattern(KiB));
        for (Buffer& buffer : out) child.node.send(buffer, child.parent, 1);
        return std::ranges::count_if(out,
                                     [&](Buffer& buffer) { return child.node.result(&buffer) == succeeded; });
    });
    Buffer never_received(large);
    node.send(never_received, address, 2);
    CHECK(node.result(&never_received).prov_errno == FI_SRD_STATUS_UNRESPONSIVE);
    peer.resume();
    for (uint64_t completed = peer.finish(); completed > 0; --completed) {
        Buffer in(KiB);
        node.receive(in, 1);
        CHECK(node.result(&in) == succeeded);
    }
    check_traffic(node, peer, address);
}
