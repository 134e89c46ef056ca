// Opening, binding and closing, and what happens to a call that is wrong.
#include <fcntl.h>
#include <rdma/fi_collective.h>
#include <unistd.h>

#include <filesystem>

#include "harness/harness.hpp"

namespace {

// A table is its size in bytes followed by function pointers.
bool complete(const void* table) {
    if (!table) return false;
    const auto* words = static_cast<const uintptr_t*>(table);
    const size_t count = words[0] / sizeof *words;
    return count > 1 && std::find(words, words + count, 0) == words + count;
}

template <class Table>
bool no_null_slot(const Table* table) {
    return complete(table) && table->size >= sizeof(Table);
}

auto open_descriptors() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

}  // namespace

TEST_CASE("no table has a null slot", "[objects]") {
    Node node(GENERATE(Options{}, Options{.caps = FI_MSG, .type = FI_EP_DGRAM, .order = 0}));
    Buffer memory(small);
    const Region region(node, memory, FI_SEND | FI_RECV);
    fid_cntr* counter = node.open_counter();
    Handle<fid_eq> eq;
    fi_eq_attr eq_attr{};
    OK(fi_eq_open(node.fabric, &eq_attr, eq.out(), nullptr));

    for (const fid* object : {node.fabric.id(), node.domain.id(), node.av.id(), node.cq.id(), node.ep.id(),
                              region.mr.id(), &counter->fid, eq.id()}) {
        INFO("class " << object->fclass);
        CHECK(no_null_slot(object->ops));
    }
    CHECK(no_null_slot(node.fabric->ops));
    CHECK(no_null_slot(node.domain->ops));
    CHECK(no_null_slot(node.domain->mr));
    CHECK(no_null_slot(node.av->ops));
    CHECK(no_null_slot(node.cq->ops));
    CHECK(no_null_slot(counter->ops));
    CHECK(no_null_slot(eq->ops));
    CHECK(no_null_slot(node.ep->ops));
    CHECK(no_null_slot(node.ep->cm));
    CHECK(no_null_slot(node.ep->msg));
    CHECK(no_null_slot(node.ep->tagged));
    CHECK(no_null_slot(node.ep->rma));
    CHECK(no_null_slot(node.ep->atomic));
    CHECK(no_null_slot(node.ep->collective));
}

TEST_CASE_METHOD(Pair, "what srd lacks answers FI_ENOSYS", "[objects][bad input]") {
    Handle<fid_ep> endpoint;
    CHECK(fi_tx_context(a.ep, 0, a.info->tx_attr, endpoint.out(), nullptr) == -FI_ENOSYS);
    Handle<fid_av> asynchronous;
    fi_av_attr av_attr{.type = FI_AV_TABLE, .flags = FI_EVENT};
    CHECK(fi_av_open(a.domain, &av_attr, asynchronous.out(), nullptr) == -FI_ENOSYS);
    CHECK(fi_barrier(a.ep, to_b, nullptr) == -FI_ENOSYS);
    CHECK(fi_connect(a.ep, b.name().bytes.data(), nullptr, 0) == -FI_ENOSYS);
    CHECK(fi_accept(a.ep, nullptr, 0) == -FI_ENOSYS);
    void* ops = nullptr;
    CHECK(fi_open_ops(a.ep.id(), "no such interface", 0, &ops, nullptr) == -FI_ENOSYS);
    CHECK(works(a, to_b, b));
}

TEST_CASE("objects keep the context that they were opened with", "[objects]") {
    Node node;
    Handle<fid_fabric> fabric;
    OK(fi_fabric(node.info->fabric_attr, fabric.out(), context(1)));
    Handle<fid_domain> domain;
    OK(fi_domain(fabric, node.info.get(), domain.out(), context(2)));
    Handle<fid_ep> ep;
    OK(fi_endpoint(domain, node.info.get(), ep.out(), context(3)));
    CHECK(fabric.id()->context == context(1));
    CHECK(domain.id()->context == context(2));
    CHECK(ep.id()->context == context(3));
    CHECK(ep.id()->fclass == FI_CLASS_EP);
}

TEST_CASE_METHOD(Pair, "an endpoint works only once it is bound and enabled", "[objects][bad input]") {
    Handle<fid_ep> ep;
    OK(fi_endpoint(a.domain, a.info.get(), ep.out(), nullptr));
    const Name early_name = name_of(ep);
    Buffer out = pattern(small), in(small);

    SECTION("without an AV") {
        OK(fi_ep_bind(ep, a.cq.id(), FI_TRANSMIT | FI_RECV));
        CHECK(fi_enable(ep) == -FI_ENOAV);
        OK(fi_ep_bind(ep, a.av.id(), 0));
    }
    SECTION("without a CQ") {
        OK(fi_ep_bind(ep, a.av.id(), 0));
        CHECK(fi_enable(ep) == -FI_ENOCQ);
        OK(fi_ep_bind(ep, a.cq.id(), FI_TRANSMIT));
        CHECK(fi_enable(ep) == -FI_ENOCQ);
        OK(fi_ep_bind(ep, a.cq.id(), FI_RECV));
    }
    SECTION("after wrong bindings") {
        CHECK(fi_ep_bind(ep, b.av.id(), 0) == -FI_EINVAL);
        CHECK(fi_ep_bind(ep, b.cq.id(), FI_TRANSMIT) == -FI_EINVAL);
        CHECK(fi_ep_bind(ep, a.fabric.id(), 0) == -FI_EINVAL);
        CHECK(fi_ep_bind(ep, a.cq.id(), FI_TRANSMIT | unknown_flag) == -FI_EBADFLAGS);
        OK(fi_ep_bind(ep, a.av.id(), 0));
        OK(fi_ep_bind(ep, a.cq.id(), FI_TRANSMIT | FI_RECV));
    }
    CHECK(fi_send(ep, out.data(), small, nullptr, to_b, nullptr) == -FI_EOPBADSTATE);
    CHECK(fi_tinject(ep, out.data(), 1, to_b, 0) == -FI_EOPBADSTATE);
    CHECK(fi_trecv(ep, in.data(), small, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr) == -FI_EOPBADSTATE);
    CHECK(fi_read(ep, in.data(), small, nullptr, to_b, 0, 0, nullptr) == -FI_EOPBADSTATE);
    CHECK(fi_inject_atomic(ep, out.data(), 1, to_b, 0, 0, FI_UINT8, FI_SUM) == -FI_EOPBADSTATE);

    OK(fi_enable(ep));
    CHECK(name_of(ep) == early_name);
    CHECK(fi_ep_bind(ep, &a.open_counter()->fid, FI_SEND) == -FI_EOPBADSTATE);
    b.receive(in);
    POST(fi_tsend(ep, out.data(), small, nullptr, to_b, 0, &out));
    a.done(&out);
    b.done(&in);
    CHECK(in == out);
}

TEST_CASE("an object that is in use cannot be closed", "[objects][bad input]") {
    Node a({.counted = FI_SEND}), b;
    Buffer memory(small);
    Region region(a, memory);
    CHECK(a.counters[0].close() == -FI_EBUSY);
    CHECK(a.cq.close() == -FI_EBUSY);
    CHECK(a.av.close() == -FI_EBUSY);
    CHECK(a.domain.close() == -FI_EBUSY);
    CHECK(a.fabric.close() == -FI_EBUSY);
    CHECK(works(a, a.insert(b), b));

    CHECK(a.ep.close() == 0);
    CHECK(a.counters[0].close() == 0);
    CHECK(a.cq.close() == 0);
    CHECK(a.av.close() == 0);
    CHECK(a.domain.close() == -FI_EBUSY);
    CHECK(region.mr.close() == 0);
    a.disguise.reset();  // It holds a region.
    CHECK(a.domain.close() == 0);
    CHECK(a.fabric.close() == 0);
}

TEST_CASE_METHOD(Pair, "an unknown flag is refused", "[objects][bad input]") {
    Buffer buffer(8), memory(8);
    const Region region(b, memory);
    const Remote remote = region.at(to_b);
    const iovec iov = buffer.whole();
    const fi_msg plain{&iov, nullptr, 1, to_b};
    CHECK(fi_sendmsg(a.ep, &plain, unknown_flag) == -FI_EBADFLAGS);
    CHECK(fi_recvmsg(a.ep, &plain, unknown_flag) == -FI_EBADFLAGS);
    const fi_msg_tagged tagged{&iov, nullptr, 1, to_b};
    CHECK(fi_tsendmsg(a.ep, &tagged, unknown_flag) == -FI_EBADFLAGS);
    CHECK(fi_trecvmsg(a.ep, &tagged, unknown_flag) == -FI_EBADFLAGS);
    const fi_rma_iov target{remote.addr, 8, remote.key};
    const fi_msg_rma rma{&iov, nullptr, 1, to_b, &target, 1};
    CHECK(fi_writemsg(a.ep, &rma, unknown_flag) == -FI_EBADFLAGS);
    CHECK(fi_readmsg(a.ep, &rma, unknown_flag) == -FI_EBADFLAGS);
    const fi_ioc operand{buffer.data(), 1};
    const fi_rma_ioc word{remote.addr, 1, remote.key};
    const fi_msg_atomic atomic{&operand, nullptr, 1, to_b, &word, 1, FI_UINT64, FI_SUM};
    CHECK(fi_atomicmsg(a.ep, &atomic, unknown_flag) == -FI_EBADFLAGS);

    fi_addr_t address = FI_ADDR_NOTAVAIL;
    CHECK(fi_av_insert(a.av, a.name().bytes.data(), 1, &address, unknown_flag, nullptr) == -FI_EBADFLAGS);
    CHECK(fi_av_remove(a.av, &to_b, 1, unknown_flag) == -FI_EBADFLAGS);
    Handle<fid_mr> mr;
    CHECK(fi_mr_reg(a.domain, buffer.data(), 8, FI_READ, 0, 1, unknown_flag, mr.out(), nullptr) ==
          -FI_EBADFLAGS);
    CHECK(a.quiet());
    CHECK(memory.untouched());
    CHECK(works(a, to_b, b));
}

TEST_CASE("a refusal is logged when the user asks for warnings", "[objects][bad input]") {
    // libfabric reads its log level once, so this takes a fresh process.
    const Setting level("FI_LOG_LEVEL", "warn");
    const CapturedStderr captured;
    const int status = reap(spawn([] {
        dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
        execl("/proc/self/exe", "srd-behaviour", "an unknown flag is refused", nullptr);
        fail("cannot run the suite again");
    }));
    const std::string log = captured.text();
    INFO(log);
    CHECK(status == 0);
    CHECK(contains(log, ":srd:"));
    CHECK(contains(log, "flag"));
}

TEST_CASE_METHOD(Pair, "an oversized inject is refused", "[objects][bad input]") {
    Buffer out = pattern(a.info->tx_attr->inject_size + 1), memory(out.size());
    const Region region(b, memory);
    const Remote to = region.at(to_b);
    CHECK(fi_inject(a.ep, out.data(), out.size(), to_b) == -FI_EMSGSIZE);
    CHECK(fi_injectdata(a.ep, out.data(), out.size(), 1, to_b) == -FI_EMSGSIZE);
    CHECK(fi_tinject(a.ep, out.data(), out.size(), to_b, 0) == -FI_EMSGSIZE);
    CHECK(fi_tinjectdata(a.ep, out.data(), out.size(), 1, to_b, 0) == -FI_EMSGSIZE);
    CHECK(fi_inject_write(a.ep, out.data(), out.size(), to_b, to.addr, to.key) == -FI_EMSGSIZE);
    CHECK(fi_inject_writedata(a.ep, out.data(), out.size(), 1, to_b, to.addr, to.key) == -FI_EMSGSIZE);
    CHECK(fi_inject_atomic(a.ep, out.data(), out.size(), to_b, to.addr, to.key, FI_UINT8, FI_SUM) ==
          -FI_EMSGSIZE);
    const iovec iov = out.whole();
    const fi_msg message{&iov, nullptr, 1, to_b};
    CHECK(fi_sendmsg(a.ep, &message, FI_INJECT) == -FI_EMSGSIZE);
    CHECK(a.quiet());
    CHECK(memory.untouched());
    CHECK(works(a, to_b, b));
}

TEST_CASE_METHOD(Pair, "more iovecs than the limit are refused", "[objects][bad input]") {
    Buffer buffer(medium);
    const auto out = buffer.split(a.info->tx_attr->iov_limit + 1);
    const auto in = buffer.split(a.info->rx_attr->iov_limit + 1);
    CHECK(fi_sendv(a.ep, out.data(), nullptr, out.size(), to_b, nullptr) == -FI_EINVAL);
    CHECK(fi_writev(a.ep, out.data(), nullptr, out.size(), to_b, 0, 0, nullptr) == -FI_EINVAL);
    CHECK(fi_recvv(a.ep, in.data(), nullptr, in.size(), FI_ADDR_UNSPEC, nullptr) == -FI_EINVAL);
    CHECK(a.quiet());
    CHECK(works(a, to_b, b));
}

TEST_CASE("an operation outside the endpoint's capabilities is refused", "[objects][bad input]") {
    Node sender({.caps = FI_TAGGED | FI_SEND}), receiver({.caps = FI_TAGGED | FI_RECV});
    const fi_addr_t peer = sender.insert(receiver);
    uint64_t word = 0;
    CHECK(fi_trecv(sender.ep, &word, 8, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr) == -FI_EOPNOTSUPP);
    CHECK(fi_tinject(receiver.ep, &word, 8, receiver.insert(sender), 0) == -FI_EOPNOTSUPP);
    CHECK(fi_write(sender.ep, &word, 8, nullptr, peer, 0, 0, nullptr) == -FI_EOPNOTSUPP);
    CHECK(fi_atomic(sender.ep, &word, 1, nullptr, peer, 0, 0, FI_UINT64, FI_SUM, nullptr) == -FI_EOPNOTSUPP);
    CHECK(works(sender, peer, receiver));
}

TEST_CASE("closing everything gives back every descriptor", "[objects]") {
    const auto use = [] {
        Pair pair({.wait = FI_WAIT_FD, .counted = FI_SEND});
        deliver(pair.a, pair.to_b, pair.b);
        deliver(pair.b, pair.to_a, pair.a);
    };
    use();  // libfabric keeps some from its first call.
    const auto before = open_descriptors();
    for (int i = 0; i < 5; ++i) use();
    CHECK(open_descriptors() == before);
}
