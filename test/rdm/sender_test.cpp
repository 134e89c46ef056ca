#include "rdm/sender.hpp"

#include "rdm/rig.hpp"

namespace srd::rdm {
namespace {

struct SenderRig : ChannelRig {
    void post(const auto& any) {
        if (!sender.try_now<Way::full>(any)) sender.enqueue(any);
    }
    void send(Packet& buffer, std::uint64_t flags = 0) {
        post(request(FI_MSG | FI_SEND, buffer, flags, &region));
    }
    void access(std::uint64_t direction, Packet& buffer, std::uint64_t flags = 0, std::uint64_t key = 1) {
        RemoteRequest remote{request(FI_RMA | direction, buffer, flags, &region)};
        remote.ranges.push_back({0, buffer.size(), key});
        post(remote);
    }
    void answer(std::uint32_t number, Status status = Status::ok, const Packet& fetched = {}) {
        Packet body = packet(wire::Answer{number});
        body.insert(body.end(), fetched.begin(), fetched.end());
        sender.on_answer(status, body);
    }
    void deliver_all() {
        link.acknowledge_all();
        sender.on_advance();
    }
    // Of an eager message.
    Packet payload_sent() const {
        Bytes first = body_of(link.sent.at(0));
        wire::Message::read(header_of(link.sent[0]), first);
        Packet all(first.begin(), first.end());
        for (const Packet& segment : std::span(link.sent).subspan(1))
            all.insert(all.end(), segment.begin() + sizeof(Header), segment.end());
        return all;
    }

    MemoryOwner region;
    Sender::Pools pools;
    Sender sender{pools, transfers};
    Packet one = counting(8), two = counting(8), three = counting(8), eager = counting(20'000);
};

TEST_CASE_METHOD(SenderRig, "a send that completed as it was copied still tells of its loss", "[rdm]") {
    send(one, FI_INJECT_COMPLETE);
    CHECK(outcomes() == Outcomes{{&one}});
    sender.end_all(Status::remote_abort);
    CHECK(outcomes() == Outcomes{failure(nullptr, Status::remote_abort)});
}

TEST_CASE_METHOD(SenderRig, "a send completes when its level is reached, however it went", "[rdm]") {
    const bool queued = GENERATE(false, true);
    link.handover = GENERATE(Handover::staged, Handover::done);
    const std::uint64_t level = GENERATE(as<std::uint64_t>{}, 0, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE);
    link.full = queued;
    send(one, level);
    link.full = false;
    sender.pump();
    CHECK(payload_sent() == one);
    const bool at_once = level == FI_INJECT_COMPLETE || (level == 0 && link.handover == Handover::done);
    CHECK(outcomes().size() == at_once);
    deliver_all();
    CHECK(outcomes().size() == !at_once);
    CHECK(sender.idle());
}

TEST_CASE_METHOD(SenderRig, "a send that asks for a receipt completes on nothing less", "[rdm]") {
    send(one, FI_MATCH_COMPLETE);
    deliver_all();
    CHECK(outcomes().empty());
    Bytes body = body_of(link.sent[0]);
    const Packet receipt = packet(wire::Message::read(header_of(link.sent[0]), body).id);
    sender.on_receipt(Status::ok, receipt);
    CHECK(outcomes() == Outcomes{{&one}});
    CHECK_THROWS_AS(sender.on_receipt(Status::ok, receipt), wire::Violation);
}

TEST_CASE_METHOD(SenderRig, "one answer ends a run of accesses, and its status is the last one's", "[rdm]") {
    access(FI_WRITE, one);
    send(three, FI_INJECT_COMPLETE);
    access(FI_WRITE, two);
    CHECK(outcomes() == Outcomes{{&three}});
    SECTION("an answer") {
        answer(2, Status::remote_access);
        CHECK(outcomes() == Outcomes{{&one}, failure(&two, Status::remote_access)});
    }
    SECTION("none for a message") { CHECK_THROWS_AS(answer(1), wire::Violation); }
    SECTION("none that passes over a read") {
        access(FI_READ, three);
        access(FI_WRITE, one);
        CHECK_THROWS_AS(answer(4), wire::Violation);
    }
}

TEST_CASE_METHOD(SenderRig, "injects that share a record are each reported", "[rdm]") {
    for (int count = 0; count < 5; ++count) access(FI_WRITE, one, FI_INJECT);
    access(FI_WRITE, two, FI_INJECT);
    answer(2, Status::remote_access);
    CHECK(outcomes() == Outcomes{{&one}, {&one}, failure(&one, Status::remote_access)});
    CHECK_THROWS_AS(answer(2), wire::Violation);
    sender.end_all(Status::flushed);
    const Outcome flushed = failure(&one, Status::flushed);
    CHECK(outcomes() == Outcomes{flushed, flushed, failure(&two, Status::flushed)});
}

TEST_CASE_METHOD(SenderRig, "a small read's bytes come with its answer, unless its region has closed",
                 "[rdm]") {
    const bool revoked = GENERATE(false, true);
    const Packet fetched(8, std::byte{0xee});
    access(FI_READ, one);
    if (revoked) CHECK(pools.revoke(region));
    answer(0, Status::ok, fetched);
    CHECK(outcomes() == Outcomes{revoked ? failure(&one, Status::local_access) : Outcome{&one}});
    CHECK(one == (revoked ? counting(8) : fetched));
}

TEST_CASE_METHOD(SenderRig, "a fence waits for all before it, and holds up all behind it", "[rdm]") {
    access(FI_WRITE, one);
    send(two, FI_FENCE);
    send(three);
    CHECK(link.sent.size() == 1);
    CHECK(sender.backlog(FI_SEND) == 2);
    SECTION("until the answer") {
        answer(0);
        CHECK_FALSE(context.awake.empty());
        sender.pump();
        CHECK(link.sent.size() == 3);
    }
    SECTION("or until it is cancelled") {
        CHECK_FALSE(pools.cancel(&one));
        CHECK(pools.cancel(&two));
        sender.pump();
        CHECK(link.sent.size() == 2);
        CHECK(outcomes() == Outcomes{cancellation(&two)});
    }
}

TEST_CASE_METHOD(SenderRig, "a throttle keeps payloads, and a pause lets only RMA pass", "[rdm]") {
    sender.on_throttle(wire::Throttle::pause_messages);
    send(eager);
    access(FI_WRITE, one);
    send(two);
    CHECK(link.sent.size() == 1);
    CHECK(sender.backlog(FI_WRITE) == 0);
    sender.on_throttle(wire::Throttle::keep_payloads);
    sender.pump();
    REQUIRE(link.sent.size() == 3);
    CHECK(header_of(link.sent[1]).flags & wire::rendezvous);
    CHECK(header_of(link.sent[2]).flags == 0);
}

TEST_CASE_METHOD(SenderRig, "a payload is lent unless its buffer is to be free at once", "[rdm]") {
    link.least_loan = KiB;
    link.handover = Handover::done;
    const std::uint64_t flags = GENERATE(as<std::uint64_t>{}, 0, FI_INJECT, FI_INJECT_COMPLETE);
    send(eager, flags);
    CHECK(payload_sent() == eager);
    CHECK(link.borrowed == (flags ? 0 : eager.size()));
    CHECK(outcomes().size() == (flags != 0));
}

TEST_CASE_METHOD(SenderRig, "an answered write stays pending while the link has its payload", "[rdm]") {
    link.least_loan = KiB;
    link.recallable = false;
    access(FI_WRITE, eager);
    answer(0, Status::remote_access);
    CHECK(outcomes().empty());
    GENERATE(false, true) ? deliver_all() : sender.end_all(Status::no_destination);
    CHECK(outcomes() == Outcomes{failure(&eager, Status::remote_access)});
}

TEST_CASE_METHOD(SenderRig, "closing a half-sent message's region recalls it, and the rest is a copy",
                 "[rdm]") {
    link.least_loan = KiB;
    link.capacity = 3;
    link.recallable = false;
    send(eager);
    send(one);
    CHECK_FALSE(pools.revoke(region));
    CHECK(outcomes() == Outcomes{cancellation(&one)});
    link.recallable = true;
    CHECK(pools.revoke(region));

    const std::size_t borrowed = link.borrowed;
    std::ranges::fill(eager, std::byte{});
    link.capacity = SIZE_MAX;
    sender.pump();
    deliver_all();
    CHECK(link.borrowed == borrowed);
    CHECK(payload_sent() == counting(eager.size()));
    CHECK(outcomes() == Outcomes{{&eager}});
}

TEST_CASE_METHOD(SenderRig, "RDMA waits for a deferred registration, and packets do without one", "[rdm]") {
    link.can() = {
        .rdma_write = true, .rdma_size = MiB, .unregistered_rdma_size = KiB, .program_regions = true};
    link.pinning = &registrar;
    registrar.refuses = GENERATE(false, true);
    access(FI_WRITE, eager, 0, DeviceKey::wrap(3));
    CHECK((link.copies.empty() && link.sent.empty() && registrar.last.expired()));
    run_deferred();
    sender.pump();
    CHECK(link.sent.empty() == !registrar.refuses);
    REQUIRE(link.copies.size() == !registrar.refuses);
    if (registrar.refuses)
        answer(0);
    else
        transfers.on_rdma_done(link.copies[0].token, Status::ok);
    CHECK(outcomes() == Outcomes{{&eager}});
    CHECK(registrar.last.expired() == registrar.refuses);
    run_deferred();
    CHECK(registrar.last.expired());
}

TEST_CASE_METHOD(SenderRig, "a long write that cannot be registered at all is announced with no window",
                 "[rdm]") {
    link.can() = {.rdma_read = true,
                  .rdma_write = true,
                  .rdma_size = MiB,
                  .unregistered_rdma_size = KiB,
                  .program_regions = true};
    link.pinning = &registrar;
    registrar.refuses = true;
    Packet buffer(100'000);
    access(FI_WRITE, buffer, 0, DeviceKey::wrap(3));
    for (int round = 0; round < 10; ++round) {
        run_deferred();
        sender.pump();
    }
    CHECK(deferred.empty());
    Bytes body = body_of(link.sent.at(0));
    CHECK_FALSE(wire::Access::read(header_of(link.sent[0]), body).window);
}

TEST_CASE_METHOD(SenderRig, "a send that is cancelled before its job has run is not registered", "[rdm]") {
    link.can() = {.rdma_read = true};
    link.pinning = &registrar;
    Packet buffer(100'000);
    send(buffer);
    CHECK(pools.cancel(&buffer));
    REQUIRE_FALSE(deferred.empty());
    run_deferred();
    CHECK(registrar.made == 0);
}

TEST_CASE_METHOD(SenderRig, "a closing sender owes its injects and nothing else", "[rdm]") {
    link.full = true;
    send(one);
    access(FI_WRITE, two, FI_INJECT);
    sender.begin_closing();
    link.full = false;
    sender.pump();
    CHECK(link.sent.size() == 1);
    CHECK(sender.owes_delivery());
    answer(0);
    CHECK_FALSE(sender.owes_delivery());
}

}  // namespace
}  // namespace srd::rdm
