// Shared transmit and receive contexts.
#include "harness/harness.hpp"

namespace {

// Two endpoints with a counter each, and a peer that knows both.
struct Sharing {
    Sharing() {
        node.info->ep_attr->tx_ctx_cnt = node.info->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
        OK(fi_stx_context(node.domain, node.info->tx_attr, transmits.out(), nullptr));
        OK(fi_srx_context(node.domain, node.info->rx_attr, receives.out(), nullptr));
        for (size_t index = 0; index < 2; ++index) {
            Handle<fid_ep>& endpoint = endpoints[index];
            OK(fi_endpoint(node.domain, node.info.get(), endpoint.out(), nullptr));
            for (fid* object : {node.av.id(), transmits.id(), receives.id()})
                OK(fi_ep_bind(endpoint, object, 0));
            OK(fi_ep_bind(endpoint, node.cq.id(), FI_TRANSMIT | FI_RECV));
            OK(fi_ep_bind(endpoint, &(counters[index] = node.open_counter())->fid, FI_RECV));
            OK(fi_enable(endpoint));
            addresses[index] = peer.insert(name_of(endpoint));
        }
    }

    void post(Buffer& into, uint64_t tag = 0) {
        OK(fi_trecv(receives, into.data(), into.size(), nullptr, FI_ADDR_UNSPEC, tag, 0, &into));
    }

    Node node{{.caps = FI_MSG | FI_TAGGED | FI_MULTI_RECV}};
    Node peer;
    Handle<fid_stx> transmits;
    Handle<fid_ep> receives;
    std::array<Handle<fid_ep>, 2> endpoints;
    std::array<fid_cntr*, 2> counters{};
    std::array<fi_addr_t, 2> addresses{};
};

}  // namespace

TEST_CASE_METHOD(Sharing, "a shared receive takes any endpoint's message, and counts there",
                 "[shared contexts]") {
    const bool posted_first = GENERATE(true, false);
    for (const size_t index : {0, 1}) {
        for (const size_t size : {small, medium, large}) {
            Buffer out = pattern(size), in(size);
            if (posted_first) post(in);
            peer.send(out, addresses[index]);
            if (!posted_first) settle(5ms), post(in);
            CHECK(node.done(&in).len == size);
            peer.done(&out);
            CHECK(in == out);
        }
        CHECK((fi_cntr_read(counters[0]) == 3 && fi_cntr_read(counters[1]) == 3 * index));
    }
    Buffer in(8);
    peer.receive(in);
    OK(fi_tinject(endpoints[1], "12345678", 8, node.insert(peer), 0));
    CHECK(peer.done(&in).source == addresses[1]);
}

TEST_CASE_METHOD(Sharing, "a shared multi-receive buffer is released after its last message",
                 "[shared contexts]") {
    Buffer space(large + small), first = pattern(large), second = pattern(small, 2);
    const iovec iov = space.whole();
    const fi_msg message{.msg_iov = &iov, .iov_count = 1, .context = &space};
    OK(fi_recvmsg(receives, &message, FI_MULTI_RECV));
    POST(fi_send(peer.ep, first.data(), first.size(), nullptr, addresses[0], &first));
    POST(fi_send(peer.ep, second.data(), second.size(), nullptr, addresses[1], &second));
    for (const bool last : {false, true}) {
        const Completion entry = node.done(&space);
        CHECK(has(entry.flags, FI_MULTI_RECV) == last);
        CHECK(Buffer(entry.buf, entry.len) == (entry.len == large ? first : second));
    }
    peer.done(&first);
}

TEST_CASE_METHOD(Sharing, "a shared context peeks and claims at every endpoint", "[shared contexts]") {
    Buffer out = pattern(medium), in(medium);
    const iovec iov = in.whole();
    const fi_msg_tagged message{.msg_iov = &iov, .iov_count = 1, .tag = 5, .context = &in};
    OK(fi_trecvmsg(receives, &message, FI_PEEK));
    CHECK(node.result(&in).err == FI_ENOMSG);
    peer.send(out, addresses[1], 5, FI_DELIVERY_COMPLETE);
    peer.done(&out);
    OK(fi_trecvmsg(receives, &message, FI_PEEK | FI_CLAIM));
    CHECK(node.done(&in).len == medium);
    OK(fi_trecvmsg(receives, &message, FI_CLAIM));
    node.done(&in);
    CHECK(in == out);
}

TEST_CASE_METHOD(Sharing, "shared receives outlast an endpoint, and end with a cancel or their region",
                 "[shared contexts]") {
    Buffer kept(small), cancelled(small), revoked(small), out = pattern(small);
    Region region(node, revoked);
    post(cancelled);
    OK(fi_trecv(receives, revoked.data(), small, fi_mr_desc(region.mr), FI_ADDR_UNSPEC, 0, 0, &revoked));
    post(kept);
    OK(endpoints[0].close());
    OK(fi_cancel(receives.id(), &cancelled));
    OK(region.mr.close());
    CHECK((node.result(&cancelled).err == FI_ECANCELED && node.result(&revoked).err == FI_ECANCELED));
    peer.send(out, addresses[1]);
    node.done(&kept);
    CHECK((kept == out && cancelled.untouched() && revoked.untouched()));
}

TEST_CASE("a shared receive whose endpoint closes amid its message is cancelled", "[shared contexts]") {
    const Setting timeout("FI_SRD_TIMEOUT_MS", "200"), packets_only("FI_SRD_SINGLE_COPY", "0");
    Process sender;
    Sharing sharing;
    sender.run([name = name_of(sharing.endpoints[0])](Child& child) {
        child.node.send(child.message = Buffer(300 * KiB), child.node.insert(name));
    });
    Buffer in(300 * KiB);
    const fi_msg_tagged probe{.context = context(1)};
    until(
        [&] { return fi_trecvmsg(sharing.receives, &probe, FI_PEEK) == 0 && sharing.node.next().err == 0; });
    sender.stop();
    sharing.post(in);
    OK(sharing.endpoints[0].close());
    CHECK(sharing.node.result(&in).err == FI_ECANCELED);
}

TEST_CASE_METHOD(Sharing, "shared contexts refuse what they do not have", "[shared contexts][bad input]") {
    char byte = 0;
    CHECK((fi_close(transmits.id()) == -FI_EBUSY && fi_close(receives.id()) == -FI_EBUSY));
    CHECK(fi_recv(endpoints[0], &byte, 1, nullptr, FI_ADDR_UNSPEC, nullptr) == -FI_EOPNOTSUPP);
    CHECK(fi_inject(receives, &byte, 1, 0) == -FI_ENOSYS);
    Handle<fid_ep> other, foreign, unbound;
    fi_rx_attr directed{.caps = FI_MSG | FI_DIRECTED_RECV};
    CHECK(fi_srx_context(node.domain, &directed, other.out(), nullptr) == -FI_EINVAL);
    OK(fi_srx_context(peer.domain, nullptr, foreign.out(), nullptr));
    OK(fi_endpoint(node.domain, node.info.get(), unbound.out(), nullptr));
    CHECK(fi_ep_bind(unbound, foreign.id(), 0) == -FI_EINVAL);
    OK(fi_ep_bind(unbound, node.av.id(), 0));
    OK(fi_ep_bind(unbound, node.cq.id(), FI_TRANSMIT | FI_RECV));
    CHECK(fi_enable(unbound) == -FI_EOPBADSTATE);
}
