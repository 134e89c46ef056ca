// The receiver, with a session's inbox and with datagrams.
#include "rdm/datagrams.hpp"
#include "rdm/inbox.hpp"
#include "rdm/rig.hpp"

namespace srd::rdm {
namespace {

struct ReceiverRig : ChannelRig {
    void receive(Packet& buffer, std::uint64_t tag, std::uint64_t flags = 0) {
        Request posted =
            request(flags & FI_MULTI_RECV ? FI_MSG | FI_RECV : FI_TAGGED | FI_RECV, buffer, flags);
        posted.tag = tag;
        if (!receiver.try_post(posted)) receiver.post(posted);
    }
    void arrive(const wire::Message& head, Bytes payload = {}) {
        const Packet bytes = encode(head, payload);
        const auto whole = wire::Message::read_whole(bytes);
        if (!whole || !receiver.try_deliver<Way::full>(*whole, payload, peer))
            inbox.on_message(header_of(bytes), body_of(bytes));
    }
    void segment(Bytes payload) {
        if (!transfers.on_segment(payload)) inbox.on_segment(payload);
    }
    static wire::Message tagged(std::uint64_t tag, int flags = 0, PoolId sender = PoolId::none) {
        return {static_cast<std::uint8_t>(wire::tagged | flags), 0, tag, 0, size, sender};
    }

    static constexpr std::size_t size = 100;
    Receiver receiver{context, peers};
    Inbox inbox{receiver, transfers};
    const Packet payload = counting(size);
    Packet one = Packet(size), two = Packet(size);
};

TEST_CASE_METHOD(ReceiverRig, "a message in segments meets its receive at any point", "[rdm]") {
    const int when = GENERATE(0, 1, 2);
    if (when == 0) receive(one, 1);
    arrive(tagged(1, wire::extended, PoolId{9}), Bytes(payload).first(60));
    if (when == 1) receive(one, 1);
    CHECK((link.sent.empty() && outcomes().empty()));
    segment(Bytes(payload).subspan(60));
    CHECK(link.sent == Packets{packet(Header{Kind::receipt}, PoolId{9})});
    if (when == 2) receive(one, 1);
    CHECK(outcomes() == Outcomes{{&one}});
    CHECK(one == payload);
    CHECK(link.sent.size() == 1);
    CHECK(receiver.unexpected_bytes() + receiver.unexpected_messages() == 0);
}

TEST_CASE_METHOD(ReceiverRig, "a held message is matched while another is being assembled", "[rdm]") {
    arrive(tagged(1, wire::extended | wire::receipt_on_match, PoolId{9}), payload);
    receive(two, 2);
    arrive(tagged(2, wire::extended), Bytes(payload).first(60));
    CHECK(link.sent.empty());
    receive(one, 1);
    CHECK(link.sent == Packets{packet(Header{Kind::receipt}, PoolId{9})});
    segment(Bytes(payload).subspan(60));
    CHECK(outcomes() == Outcomes{{&one}, {&two}});
    CHECK((one == payload && two == payload));
}

TEST_CASE_METHOD(ReceiverRig, "whole messages outlive their session, and others give its error", "[rdm]") {
    arrive(tagged(1), payload);
    arrive(tagged(2, wire::extended), Bytes(payload).first(60));
    inbox.end_all(Status::unresponsive);
    receive(one, 1);
    receive(two, 2);
    CHECK(outcomes() == Outcomes{{&one}, failure(&two, Status::unresponsive)});
}

TEST_CASE_METHOD(ReceiverRig, "a cancelled multi-receive buffer goes back only after its last slice",
                 "[rdm]") {
    Packet buffer(10 * size);
    receive(buffer, 0, FI_MULTI_RECV);
    arrive({wire::extended, 0, 0, 0, size}, Bytes(payload).first(60));
    CHECK(receiver.cancel(&buffer));
    CHECK(outcomes().empty());
    segment(Bytes(payload).subspan(60));
    CHECK(outcomes() == Outcomes{{&buffer}, cancellation(&buffer)});
    CHECK(last.flags & FI_MULTI_RECV);
}

TEST_CASE_METHOD(ReceiverRig, "a throttle begins past the budget, and ends at half of it", "[rdm]") {
    settings.unexpected_bytes = 4 * size;
    for (int count = 0; count < 5; ++count) {
        CHECK_FALSE(inbox.throttles());
        arrive(tagged(1), payload);
    }
    for (int count = 0; count < 3; ++count) {
        CHECK(inbox.throttles());
        receive(one, 1);
    }
    CHECK(link.sent ==
          Packets{packet(Header{Kind::throttle, 0, 1}), packet(Header{Kind::throttle, 0, 0, 1})});
}

struct DatagramRig : ReceiverRig {
    DatagramRig() { datagrams.add(peer, link); }

    Datagrams datagrams{context, peers, receiver};
};

TEST_CASE_METHOD(DatagramRig, "a datagram waits only for room", "[rdm]") {
    link.capacity = 1;
    Packet three = payload;
    for (Packet* buffer : {&three, &one, &two})
        datagrams.send(peer, request(FI_MSG | FI_SEND, *buffer, FI_DELIVERY_COMPLETE));
    CHECK(link.sent == Packets{encode(wire::Message{}, payload)});
    CHECK(datagrams.backlog(peer) == 2U);
    CHECK(datagrams.cancel(&two));
    const bool fails = GENERATE(false, true);
    link.capacity = 2;
    fails ? datagrams.on_failure(link, Status::invalid_ah) : datagrams.on_advance(link);
    CHECK(outcomes() ==
          Outcomes{{&three}, cancellation(&two), fails ? failure(&one, Status::invalid_ah) : Outcome{&one}});
    CHECK(datagrams.unsent() == 0);
}

TEST_CASE_METHOD(DatagramRig, "datagrams are held up to the budget, and a bad one harms no other", "[rdm]") {
    context.datagrams = true;
    settings.unexpected_bytes = size;
    datagrams.on_packet(link, packet(Header{Kind::credit}));
    for (int count = 0; count < 2; ++count)
        datagrams.on_packet(link, encode(wire::Message{.number = 77}, payload));
    receiver.post(request(FI_MSG | FI_RECV, one));
    receiver.post(request(FI_MSG | FI_RECV, two));
    CHECK(outcomes() == Outcomes{{&one}});
    CHECK(one == payload);
    CHECK(context.stats.protocol_violations == 1);
    CHECK(link.sent.empty());
}

}  // namespace
}  // namespace srd::rdm
