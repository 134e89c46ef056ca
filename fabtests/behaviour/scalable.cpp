// Scalable endpoints.
#include <thread>

#include "faults.hpp"

namespace {

constexpr int context_bits = 3;
const Options with_context_bits{.caps = usual_caps | FI_NAMED_RX_CTX, .context_bits = context_bits};

fi_addr_t at_context(fi_addr_t peer, int index) { return fi_rx_addr(peer, index, context_bits); }

// Its contexts report to the node's queue.
struct Scalable {
    Scalable(size_t transmitters, size_t receivers, const Options& options = with_context_bits)
        : node(options) {
        OK(node.ep.close());
        node.info->ep_attr->tx_ctx_cnt = transmitters;
        node.info->ep_attr->rx_ctx_cnt = receivers;
        OK(fi_scalable_ep(node.domain, node.info.get(), whole.out(), nullptr));
        OK(fi_scalable_ep_bind(whole, node.av.id(), 0));
        OK(fi_enable(whole));
        for (size_t index = 0; index < transmitters; ++index) tx.push_back(open(index, FI_TRANSMIT, node.cq));
        for (size_t index = 0; index < receivers; ++index) rx.push_back(open(index, FI_RECV, node.cq));
    }

    Handle<fid_ep> open(size_t index, uint64_t side, fid_cq* cq) {
        Handle<fid_ep> context;
        const int number = static_cast<int>(index);
        OK(side == FI_TRANSMIT ? fi_tx_context(whole, number, nullptr, context.out(), nullptr)
                               : fi_rx_context(whole, number, nullptr, context.out(), nullptr));
        OK(fi_ep_bind(context, &cq->fid, side));
        OK(fi_enable(context));
        return context;
    }
    Name name() const { return name_of(whole); }
    void send(size_t index, Buffer& from, fi_addr_t to) {
        POST(fi_tsend(tx[index], from.data(), from.size(), nullptr, to, 0, &from));
    }
    void receive(size_t index, Buffer& into, fi_addr_t from = FI_ADDR_UNSPEC) {
        OK(fi_trecv(rx[index], into.data(), into.size(), nullptr, from, 0, 0, &into));
    }

    Node node;
    Handle<fid_ep> whole;
    std::vector<Handle<fid_ep>> tx, rx;
};

}  // namespace

TEST_CASE("each transmit context reaches each receive context, as the one peer that it is part of",
          "[scalable]") {
    Scalable from(3, 1), to(1, 3);
    Node bystander;
    to.node.insert(bystander);
    const fi_addr_t target = from.node.insert(to.name()), source = to.node.insert(from.name());
    for (int sender = 0; sender < 3; ++sender) {
        for (int receiver = 0; receiver < 3; ++receiver) {
            Buffer out = pattern(std::array{small, medium, large}[(sender + receiver) % 3], sender),
                   in(out.size());
            to.receive(receiver, in, source);
            from.send(sender, out, at_context(target, receiver));
            CHECK(to.node.done(&in).source == source);
            from.node.done(&out);
            CHECK(in == out);
        }
    }
    CHECK(to.node.quiet());
}

TEST_CASE("a directed receive takes each context's waiting messages in their order", "[scalable]") {
    Scalable from(2, 1);
    Node to, other;
    const fi_addr_t target = from.node.insert(to);
    std::deque<Buffer> out;
    for (uint8_t number = 0; number < 20; ++number) {
        other.send(out.emplace_back(1), other.insert(to));
        other.done(&out.back());
        out.emplace_back(1)[0] = number;
        from.send(number % 2, out.back(), target);
        from.node.done(&out.back());
    }
    until([&] { return to.stat("unexpected_messages") == 40; });
    const fi_addr_t source = to.insert(from.name());
    std::array<int, 2> next{0, 1};
    for (int count = 0; count < 20; ++count) {
        Buffer in(1);
        to.receive(in, 0, source);
        to.done(&in);
        CHECK(in[0] == std::exchange(next[in[0] % 2], in[0] + 2));
    }
}

TEST_CASE("under the strict AH rule every context of an inserted peer may write, until it is removed",
          "[scalable]") {
    const Setting strict("FI_SRD_STRICT_AH", "1");
    Scalable from(2, 1), to(1, 2);
    Buffer memory(small), out = pattern(small);
    const Region region(to.node, memory);
    const Remote place = region.at(at_context(from.node.insert(to.name()), 1));
    const auto write = [&] {
        POST(fi_write(from.tx[1], out.data(), out.size(), nullptr, place.peer, place.addr, place.key, &out));
        return Outcome(from.node.result(&out));
    };
    CHECK(write() == unknown_to_target);
    fi_addr_t source = to.node.insert(from.name());
    CHECK(write() == succeeded);
    CHECK(memory == out);
    OK(fi_av_remove(to.node.av, &source, 1, 0));
    CHECK(write() == unknown_to_target);
}

TEST_CASE("names with several contexts are inserted in an array, and looked up", "[scalable]") {
    Scalable wide(16, 16), narrow(1, 1);
    Node node;
    const std::array names{wide.name(), narrow.name(), wide.name()};
    CHECK((names[0].size == FI_NAME_MAX && names[1].size == node.name().size));
    CHECK(name_of(wide.rx[5]) == names[0]);
    std::vector<char> packed;
    for (const Name& name : names)
        packed.insert(packed.end(), name.bytes.begin(), name.bytes.begin() + name.size);
    std::array<fi_addr_t, 3> addresses{};
    REQUIRE(fi_av_insert(node.av, packed.data(), 3, addresses.data(), 0, nullptr) == 3);
    CHECK(addresses == std::array<fi_addr_t, 3>{0, 1, 0});
    Name found;
    OK(fi_av_lookup(node.av, 0, found.bytes.data(), &found.size));
    CHECK(found == names[0]);
}

TEST_CASE("with socket addresses, contexts take the ports that follow", "[scalable]") {
    SKIP_ON_EFA_WITHOUT_IP();
    Options options = with_context_bits;
    options.addr_format = FI_SOCKADDR_IN;
    Scalable from(2, 2, options), to(1, 3, options);
    CHECK_THROWS_WITH(Scalable(2, 1, options), Catch::Matchers::EndsWith("Invalid argument"));
    const fi_addr_t target = from.node.insert(to.name()), source = to.node.insert(from.name());
    Buffer out = pattern(small), in(small);
    to.receive(2, in, source);
    from.send(1, out, at_context(target, 2));
    CHECK(to.node.done(&in).source == source);

    // An endpoint of its own on such a port is no context.
    Name neighbour = to.name();
    auto& port = reinterpret_cast<sockaddr_in*>(neighbour.bytes.data())->sin_port;
    port = htons(ntohs(port) + 2);
    CHECK(from.node.insert(neighbour) != target);
    CHECK(fi_tinject(from.tx[0], "x", 1, at_context(target, 2), 0) == -FI_EINVAL);
}

TEST_CASE("a context that closes lets go of its buffers, and leaves the other of its index working",
          "[scalable]") {
    Options options = with_context_bits;
    options.mr_mode = EACH_MR_MODE;
    Scalable scalable(1, 1, options);
    Node peer;
    const fi_addr_t to_peer = scalable.node.insert(peer), to_scalable = peer.insert(scalable.name());
    Buffer unmatched = pattern(large), in(small), out = pattern(small), forgotten(small), echo(small);
    const Region region(scalable.node, unmatched, FI_SEND);
    POST(fi_tsend(scalable.tx[0], unmatched.data(), large, on_accelerator() ? nullptr : fi_mr_desc(region.mr),
                  to_peer, 0, &unmatched));
    until([&] { return peer.stat("unexpected_messages") == 1; });
    OK(scalable.tx[0].close());
    unmatched.scribble();
    Buffer too_late(large);
    peer.receive(too_late);
    CHECK(peer.result(&too_late).err != 0);
    scalable.receive(0, in);
    peer.send(out, to_scalable);
    scalable.node.done(&in);
    peer.done(&out);

    scalable.tx.clear();
    scalable.tx.push_back(scalable.open(0, FI_TRANSMIT, scalable.node.cq));
    scalable.receive(0, forgotten);
    OK(scalable.rx[0].close());
    peer.send(out, to_scalable);
    peer.receive(echo);
    scalable.send(0, in, to_peer);
    scalable.node.done(&in);
    peer.done(&echo);
    CHECK((echo == out && forgotten.untouched() && scalable.node.quiet()));
}

TEST_CASE("a write with data waits for its receive context to be enabled", "[scalable]") {
    Node from(with_context_bits);
    Scalable to(1, 1);
    to.tx.clear();
    to.rx.clear();
    OK(to.whole.close());
    OK(fi_scalable_ep(to.node.domain, to.node.info.get(), to.whole.out(), nullptr));
    OK(fi_scalable_ep_bind(to.whole, to.node.av.id(), 0));
    OK(fi_enable(to.whole));
    Buffer memory(small), out = pattern(small);
    const Region region(to.node, memory);
    const Remote place = region.at(from.insert(to.name()));
    POST(fi_writedata(from.ep, out.data(), small, nullptr, 77, place.peer, place.addr, place.key, &out));
    CHECK(from.quiet());
    to.rx.push_back(to.open(0, FI_RECV, to.node.cq));
    CHECK(to.node.next().data == 77);
    from.done(&out);
}

TEST_CASE("a scalable endpoint says goodbye only when all its contexts have delivered", "[scalable]") {
    std::optional<Scalable> peer(std::in_place, 2, 1);
    Node node;
    const fi_addr_t source = node.insert(peer->name()), target = peer->node.insert(node);
    Buffer greeting(8), in(8);
    node.receive(greeting, 1);
    OK(fi_tinject(peer->tx[0], "12345678", 8, target, 1));
    node.done(&greeting);
    node.receive(in, 0, source);
    OK(fi_tinject(peer->tx[1], "12345678", 8, target, 0));
    peer.reset();
    CHECK(node.result(&in) == succeeded);
}

TEST_CASE("a directed receive fails once a scalable peer has closed", "[scalable]") {
    std::optional<Scalable> peer(std::in_place, 2, 1);
    Node node;
    const fi_addr_t source = node.insert(peer->name());
    Buffer out = pattern(small), in(small), never_sent(small);
    node.receive(never_sent, 1, source);
    node.receive(in, 0, source);
    peer->send(1, out, peer->node.insert(node));
    peer->node.done(&out);
    peer.reset();
    CHECK(node.result(&in) == succeeded);
    CHECK(peer_left(node.result(&never_sent)));
}

TEST_CASE("threads open, use and close contexts of their own", "[scalable][threads]") {
    constexpr int threads = 3;
    Scalable scalable(threads, threads);
    scalable.tx.clear();
    scalable.rx.clear();
    const fi_addr_t self = scalable.node.insert(scalable.name());
    std::atomic<int> in_order = 0;
    std::vector<std::thread> running;
    running.reserve(threads);
    for (int index = 0; index < threads; ++index) {
        running.emplace_back([&, index] {
            Handle<fid_cq> cq;
            fi_cq_attr attributes{.wait_obj = FI_WAIT_UNSPEC};
            OK(fi_cq_open(scalable.node.domain, &attributes, cq.out(), nullptr));
            const Handle tx = scalable.open(index, FI_TRANSMIT, cq), rx = scalable.open(index, FI_RECV, cq);
            for (int number = 0; number < 50; ++number) {
                int got = -1;
                fi_cq_entry entry;
                OK(fi_recv(rx, &got, sizeof got, nullptr, self, nullptr));
                OK(fi_inject(tx, &number, sizeof number, at_context(self, (index + 1) % threads)));
                OK(fi_cq_sread(cq, &entry, 1, nullptr, patience_ms));
                in_order += got == number;
            }
        });
    }
    for (std::thread& thread : running) thread.join();
    CHECK(in_order == threads * 50);
}

TEST_CASE("a scalable endpoint refuses what it does not have", "[scalable][bad input]") {
    Scalable scalable(3, 2, {.caps = FI_MSG | FI_TAGGED, .context_bits = context_bits});
    Handle<fid_ep> other;
    for (const int index : {-1, 3})
        CHECK(fi_tx_context(scalable.whole, index, nullptr, other.out(), nullptr) == -FI_EINVAL);
    CHECK(fi_rx_context(scalable.whole, 2, nullptr, other.out(), nullptr) == -FI_EINVAL);
    CHECK(fi_rx_context(scalable.whole, 1, nullptr, other.out(), nullptr) == -FI_EBUSY);
    CHECK(fi_endpoint(scalable.node.domain, scalable.node.info.get(), other.out(), nullptr) == -FI_EINVAL);
    OK(scalable.tx[2].close());
    fi_tx_attr wider{.caps = FI_RMA};
    CHECK(fi_tx_context(scalable.whole, 2, &wider, other.out(), nullptr) == -FI_EINVAL);
    fi_tx_attr narrower{.caps = FI_MSG};
    OK(fi_tx_context(scalable.whole, 2, &narrower, other.out(), nullptr));
    CHECK(
        (has(narrower.caps, FI_MSG | FI_SEND) && !has(narrower.caps, FI_TAGGED) && narrower.inject_size > 0));

    const fi_addr_t self = scalable.node.insert(scalable.name());
    char byte = 0;
    CHECK(fi_inject(other, &byte, 1, self) == -FI_EOPBADSTATE);
    CHECK(fi_enable(other) == -FI_ENOCQ);
    CHECK(fi_inject(scalable.tx[0], &byte, 1, at_context(self, 2)) == -FI_EINVAL);
    CHECK(fi_inject(scalable.rx[0], &byte, 1, self) == -FI_EOPNOTSUPP);
    CHECK(fi_recv(scalable.tx[0], &byte, 1, nullptr, FI_ADDR_UNSPEC, nullptr) == -FI_EOPNOTSUPP);
    CHECK(fi_inject(scalable.whole, &byte, 1, self) == -FI_ENOSYS);
    CHECK(fi_close(scalable.whole.id()) == -FI_EBUSY);
    CHECK(fi_close(scalable.node.av.id()) == -FI_EBUSY);
}
