// Wait sets and poll sets. They are called through their tables, as libfabric 2 deprecates the wrappers.
#include <poll.h>

#include <thread>

#include "harness/harness.hpp"

namespace {

// A queue, a counter and an event queue in one wait set, and an endpoint that reports to the first.
struct InWaitSet {
    explicit InWaitSet(fi_wait_obj kind = FI_WAIT_UNSPEC) {
        fi_wait_attr attributes{.wait_obj = kind};
        OK(node.fabric->ops->wait_open(node.fabric, &attributes, set.out()));
        fi_cq_attr cq_attr{.wait_obj = FI_WAIT_SET, .wait_set = set};
        fi_cntr_attr counter_attr{.wait_obj = FI_WAIT_SET, .wait_set = set};
        fi_eq_attr eq_attr{.flags = FI_WRITE, .wait_obj = FI_WAIT_SET, .wait_set = set};
        OK(fi_cq_open(node.domain, &cq_attr, cq.out(), context(1)));
        OK(fi_cntr_open(node.domain, &counter_attr, counter.out(), context(2)));
        OK(fi_eq_open(node.fabric, &eq_attr, eq.out(), nullptr));
        OK(fi_endpoint(node.domain, node.info.get(), endpoint.out(), nullptr));
        OK(fi_ep_bind(endpoint, node.av.id(), 0));
        OK(fi_ep_bind(endpoint, cq.id(), FI_TRANSMIT | FI_RECV));
        OK(fi_enable(endpoint));
    }

    int wait(int timeout_ms) { return set->ops->wait(set, timeout_ms); }
    void cause_entry() {
        OK(fi_recv(endpoint, &byte, 1, nullptr, FI_ADDR_UNSPEC, nullptr));
        OK(fi_inject(peer.ep, "x", 1, peer.insert(name_of(endpoint))));
    }

    Node node, peer;
    Handle<fid_wait> set;
    Handle<fid_cq> cq;
    Handle<fid_cntr> counter;
    Handle<fid_eq> eq;
    char byte = 0;
    Handle<fid_ep> endpoint;
};

}  // namespace

TEST_CASE_METHOD(InWaitSet, "a wait on a set ends with news at any member, and not before",
                 "[wait sets][threads]") {
    const int member = GENERATE(0, 1, 2);
    CHECK(wait(5) == -FI_ETIMEDOUT);
    fi_eq_entry event{};
    std::thread other([&] {
        std::this_thread::sleep_for(5ms);
        if (member == 0) cause_entry();
        if (member == 1) OK(fi_cntr_add(counter, 1));
        if (member == 2) OK(fi_eq_write(eq, FI_NOTIFY, &event, sizeof event, 0));
    });
    CHECK(wait(patience_ms) == 0);
    other.join();
    fi_cq_entry entry;
    uint32_t kind = 0;
    CHECK((fi_cq_read(cq, &entry, 1) == 1) == (member == 0));
    CHECK((fi_cntr_read(counter) == 1) == (member == 1));
    CHECK((fi_eq_read(eq, &kind, &event, sizeof event, 0) > 0) == (member == 2));
    CHECK(wait(0) == -FI_ETIMEDOUT);
}

TEST_CASE("a wait set has one descriptor for all its members", "[wait sets]") {
    const fi_wait_obj kind = GENERATE(FI_WAIT_FD, FI_WAIT_POLLFD);
    InWaitSet members(kind);
    pollfd descriptor{.events = POLLIN};
    fi_wait_pollfd list{.nfds = 1, .fd = &descriptor};
    OK(fi_control(members.set.id(), FI_GETWAIT,
                  kind == FI_WAIT_FD ? static_cast<void*>(&descriptor.fd) : &list));
    fid* set = members.set.id();
    REQUIRE(fi_trywait(members.node.fabric, &set, 1) == 0);
    CHECK(poll(&descriptor, 1, 0) == 0);
    members.cause_entry();
    CHECK(poll(&descriptor, 1, patience_ms) == 1);
    CHECK(fi_trywait(members.node.fabric, &set, 1) == -FI_EAGAIN);
}

TEST_CASE_METHOD(InWaitSet, "a poll set names the members that have news, each in its turn", "[wait sets]") {
    Handle<fid_poll> polled;
    fi_poll_attr attributes{};
    OK(node.domain->ops->poll_open(node.domain, &attributes, polled.out()));
    const fi_ops_poll& calls = *polled->ops;
    for (fid* member : {cq.id(), counter.id()}) OK(calls.poll_add(polled, member, 0));
    void* news = nullptr;
    CHECK(calls.poll(polled, &news, 1) == 0);
    cause_entry();
    until([&] { return calls.poll(polled, &news, 1) == 1; });
    CHECK(news == context(1));
    OK(fi_cntr_adderr(counter, 1));
    CHECK((calls.poll(polled, &news, 1) == 1 && news == context(2)));
    fi_cq_entry entry;
    CHECK(fi_cq_read(cq, &entry, 1) == 1);
    CHECK(calls.poll(polled, &news, 1) == 0);

    CHECK(calls.poll_add(polled, cq.id(), 0) == -FI_EALREADY);
    CHECK(calls.poll_add(polled, eq.id(), 0) == -FI_EINVAL);
    CHECK(calls.poll_add(polled, peer.cq.id(), 0) == -FI_EINVAL);
    CHECK((fi_close(counter.id()) == -FI_EBUSY && fi_close(polled.id()) == -FI_EBUSY));
    for (fid* member : {cq.id(), counter.id()}) OK(calls.poll_del(polled, member, 0));
    CHECK(calls.poll_del(polled, cq.id(), 0) == -FI_EINVAL);
}

TEST_CASE_METHOD(InWaitSet, "a wait set stays open for its members, and must be named",
                 "[wait sets][bad input]") {
    CHECK(fi_close(set.id()) == -FI_EBUSY);
    Handle<fid_cq> other;
    fi_cq_attr attributes{.wait_obj = FI_WAIT_SET};
    CHECK(fi_cq_open(node.domain, &attributes, other.out(), nullptr) == -FI_EINVAL);
    OK(fi_cntr_add(counter, 1));
    OK(counter.close());
    CHECK(wait(0) == -FI_ETIMEDOUT);
}
