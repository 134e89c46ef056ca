// Transfers, and how a session ends them.
#include "rdm/rendezvous.hpp"
#include "rdm/rig.hpp"
#include "rdm/session.hpp"

namespace srd::rdm {
namespace {

struct TransferRig : ChannelRig {
    struct Client {
        std::optional<Status>& ended;
        void finish(const Report&, Status status) const { ended = status; }
    };

    template <class Side>
    Side& open() {
        const Request whole = request(FI_MSG, buffer, 0, &region);
        return transfers.open<Side>(whole.report(), whole.buffers, Client{ended});
    }
    void tell(const Packet& bytes) {
        transfers.on_packet(header_of(bytes), body_of(bytes));
        transfers.push();
    }
    void allow_rdma() { link.can() = {.rdma_read = true, .rdma_write = true, .rdma_size = MiB}; }

    static constexpr PoolId partner{77};
    Packet buffer = counting(100'000);
    MemoryOwner region;
    std::optional<Status> ended;
};

TEST_CASE_METHOD(TransferRig, "what a source pushes, in any order, fills a sink", "[rdm]") {
    link.least_loan = GENERATE(KiB, SIZE_MAX);
    const PoolId source = open<Source>().id();
    TransferRig other;
    std::ranges::fill(other.buffer, std::byte{});
    other.open<Sink>().begin(source, {});
    tell(other.link.sent.at(0));
    CHECK(link.borrowed == (link.least_loan == KiB ? buffer.size() : 0));
    std::ranges::reverse(link.sent);
    for (const Packet& data : link.sent) other.tell(data);
    CHECK(other.buffer == buffer);
    CHECK(other.ended == Status::ok);
    CHECK_FALSE(ended);
    tell(other.link.sent.at(1));
    CHECK(ended == Status::ok);
}

TEST_CASE_METHOD(TransferRig, "a source lends no byte beyond a part or a pull, whatever it was asked before",
                 "[rdm]") {
    link.least_loan = 1;
    Buffers parts;
    for (const std::size_t start : {0, 5000}) parts.add({&buffer[start], 2000, nullptr});
    const PoolId source = transfers.open<Source>({.length = 4000}, parts, Client{ended}).id();
    for (const auto& [begin, end] : {std::pair(2000U, 4000U), {0, 3900}, {0, 1500}}) {
        tell(packet(Header{Kind::pull}, wire::Pull{source, partner, begin, end}));
        Packet pushed, expected(end - begin);
        for (const Packet& data : std::exchange(link.sent, {}))
            pushed.insert(pushed.end(), data.begin() + wire::Data::size(), data.end());
        REQUIRE(parts.read(begin, expected));
        CHECK((pushed == expected));
    }
}

TEST_CASE_METHOD(TransferRig, "many sources together push only so much in one turn", "[rdm]") {
    for (int count = 0; count < 50; ++count) open<Source>().serve(partner);
    transfers.push();
    CHECK(link.sent.size() * guaranteed_packet_size < 3 * MiB);
    CHECK_FALSE(context.awake.empty());
}

TEST_CASE_METHOD(TransferRig, "a served read that was lent ends when it is delivered, with no recall",
                 "[rdm]") {
    link.least_loan = KiB;
    open<Source>().serve(partner);
    transfers.push();
    transfers.resume();
    CHECK_FALSE(ended);
    SECTION("delivered") {
        link.acknowledge_all();
        transfers.resume();
        CHECK(link.recalls == 0);
    }
    SECTION("unless its region closes") {
        CHECK(table.revoke(region));
        CHECK(link.recalls == 1);
    }
    CHECK(ended == Status::ok);
}

TEST_CASE_METHOD(TransferRig, "a sink's buffer goes back only when no RDMA can write to it", "[rdm]") {
    allow_rdma();
    link.method = FetchMethod::halves;
    link.withdrawable = false;
    open<Sink>().begin(partner, {0, 5});
    CHECK(body_as<wire::Pull>(link.sent.at(0)).begin == link.copies.at(0).local.size);
    CHECK_FALSE(table.revoke(region));
    transfers.on_rdma_done(link.copies[0].token, Status::ok);
    CHECK_FALSE(table.revoke(region));
    CHECK_FALSE(ended);
    link.withdrawable = true;
    transfers.resume();
    CHECK(ended == Status::local_access);
    CHECK(link.sent.back() == packet(Header{Kind::done, 0, FI_SRD_STATUS_REMOTE_ACCESS}, partner));
}

TEST_CASE_METHOD(TransferRig, "a sink pulls what RDMA fails to bring", "[rdm]") {
    allow_rdma();
    open<Sink>().begin(partner, {0, 5});
    CHECK(link.sent.empty());
    transfers.on_rdma_done(link.copies.at(0).token, Status::remote_access);
    CHECK(body_as<wire::Pull>(link.sent.at(0)).end == buffer.size());
}

TEST_CASE_METHOD(TransferRig, "a window is registered by a deferred job, and ends before a failure is told",
                 "[rdm]") {
    allow_rdma();
    link.pinning = &registrar;
    open<Source>().serve(partner);
    transfers.push();
    CHECK((link.sent.empty() && registrar.last.expired()));
    run_deferred();
    transfers.push();
    CHECK(body_as<wire::Offer>(link.sent.at(0)).window);
    CHECK_FALSE(table.revoke(region));
    CHECK_FALSE((ended || registrar.last.expired()));
    run_deferred();
    CHECK(table.revoke(region));
    CHECK((ended == Status::local_access && registrar.last.expired() && registrar.retired == 1));
}

TEST_CASE_METHOD(TransferRig, "a source whose window is its region's registration ends only after that",
                 "[rdm]") {
    FakeRegistrar registrar;
    link.pinning = &registrar;
    allow_rdma();
    region.registration = std::make_shared<Registration>(Registration{.memory = buffer, .remote_read = true});
    region.lifetime = std::make_shared<char>();
    Request whole = request(FI_MSG, buffer, 0, &region);
    whole.buffers.trust_owners(true);
    transfers.open<Source>(whole.report(), whole.buffers, Client{ended}).serve(partner);
    transfers.push();
    CHECK(body_as<wire::Offer>(link.sent.at(0)).window);
    CHECK(registrar.made == 0);
    CHECK(table.revoke(region));
    transfers.resume();
    CHECK_FALSE(ended);
    region = {};
    transfers.resume();
    CHECK(ended == Status::local_access);
}

struct SessionRig : Rig {
    RegionTable regions;
    Session::Shared shared{context, peers, regions};
    Session session{shared, peer, link};
};

TEST_CASE_METHOD(SessionRig, "a session's end ends all that depended on it, once the link has let go",
                 "[rdm]") {
    Packet lent = counting(20'000), announced = counting(MiB), unsent = counting(8), incoming(100), idle(8);
    link.least_loan = KiB;
    link.recallable = false;
    session.sender().enqueue(request(FI_MSG | FI_SEND, lent));
    session.sender().enqueue(request(FI_MSG | FI_SEND, announced));
    session.sender().enqueue(request(FI_MSG | FI_SEND, unsent, FI_FENCE));
    shared.receiver.post(request(FI_MSG | FI_RECV, incoming));
    shared.receiver.post(request(FI_MSG | FI_RECV, idle));
    session.on_packet(encode(wire::Message{wire::extended, 0, 0, 0, 100}));

    const bool ours = GENERATE(false, true);
    if (ours) {
        session.on_packet(packet(Header{Kind{99}}));
        session.take_turn();
        CHECK((outcomes().empty() && !link.closed && !session.ended()));
        link.recallable = true;
        session.take_turn();
    } else {
        session.on_failure(Status::bad_response);
    }
    CHECK(session.ended());
    CHECK(link.closed == ours);
    Outcomes expected;
    for (Packet* buffer : {&announced, &incoming, &lent, &unsent})
        expected.push_back(failure(buffer, Status::bad_response));
    CHECK(outcomes() == expected);
}

TEST_CASE_METHOD(SessionRig, "a region that closes while its endpoint does is still recalled", "[rdm]") {
    Packet lent = counting(20'000);
    const MemoryOwner region;
    link.least_loan = KiB;
    link.recallable = false;
    session.sender().enqueue(request(FI_MSG | FI_SEND, lent, 0, &region));
    context.closing = true;
    session.begin_closing();
    CHECK_FALSE(session.recall());
    link.acknowledge_all();
    CHECK(session.recall());
}

}  // namespace
}  // namespace srd::rdm
