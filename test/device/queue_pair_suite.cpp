// The queue-pair contract, over every device. A new device needs only a row in devices.hpp.
// With FI_SRD_DEVICE=efa it runs on that device alone.
#include "device/devices.hpp"
#include "device/shm/forged_connector.hpp"

namespace srd::test {
namespace {

TEST_CASE("packets arrive once and whole, both ways", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    const auto [near, far] = cluster.link(a, b);
    CHECK(far->peer == a.address());
    CHECK(near->link->abilities().packet_size >= guaranteed_packet_size);
    CHECK(cluster.carry(*near, *far, 5000));
    CHECK(cluster.carry(*far, *near, 5000));
    CHECK(cluster.run_until([&] { return a.queue_pair->drained() && b.queue_pair->drained(); }));
    cluster.settle();
    CHECK(far->got_exactly(5000));
    CHECK(near->got_exactly(5000));
}

TEST_CASE("a full link refuses packets, and says when it has room", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    const auto [near, far] = cluster.link(a, b);
    REQUIRE_FALSE(near->send_up_to(100'000));
    const std::uint32_t total = near->sent + 1;
    End& end = *near;
    while (!end.send_up_to(total)) {
        end.advances = 0;
        REQUIRE(cluster.run_until([&] { return end.advances > 0; }));
    }
    CHECK(cluster.carry(end, *far, total));
}

TEST_CASE("a ticket is delivered only when its packets are", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    const Urgency urgency = GENERATE(Urgency::relaxed, Urgency::prompt);
    End& end = *cluster.link(a, b).first;
    REQUIRE(end.send_up_to(5));
    const Ticket early = end.link->take_ticket(urgency);
    REQUIRE(end.send_up_to(10));
    const Ticket late = end.link->take_ticket(urgency);
    CHECK(early <= late);
    if (!cluster.device.acknowledges_alone) a.poll();
    CHECK_FALSE(end.link->delivered(early));

    end.advances = 0;
    REQUIRE(cluster.run_until([&] { return std::exchange(end.advances, 0) && end.link->delivered(late); }));
    CHECK(end.link->delivered(early));
    if (cluster.device.acknowledges_alone) cluster.run_until([&] { return b.ends[0].received.size() >= 10; });
    CHECK(b.ends[0].got_exactly(10));
}

TEST_CASE("peers that connect to each other at once share one link, or have one each", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    End& forth = a.connect(b.address());
    End& back = b.connect(a.address());
    (GENERATE(as<bool>{}, 0, 1) ? a : b).poll();
    const bool merged = cluster.device.merges_links;
    if (!merged) REQUIRE(cluster.run_until([&] { return a.ends.size() == 2 && b.ends.size() == 2; }));
    CHECK(cluster.carry(forth, merged ? back : b.ends[1], 100));
    CHECK(cluster.carry(back, merged ? forth : a.ends[1], 100));
    CHECK_FALSE(forth.failure);
    CHECK_FALSE(back.failure);
}

TEST_CASE("a queue pair reaches itself", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    End& self = a.connect(a.address());
    const std::size_t ends = cluster.device.merges_links ? 1 : 2;
    REQUIRE(cluster.run_until([&] { return a.ends.size() == ends; }));
    CHECK(cluster.carry(self, a.ends.back(), 1000));
    CHECK(a.ends.size() == ends);
    CHECK(b.ends.empty());
}

TEST_CASE("a wrong qkey, or a peer that is turned away, gets no link", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    Address address = b.address();
    Status expected = cluster.device.wrong_qkey;
    SECTION("another qkey") { address.qkey = address.qkey == 1 ? 2 : 1; }
    SECTION("no qkey") { address.qkey = Address::any_qkey; }
    SECTION("turned away") {
        b.accepting = false;
        expected = cluster.device.turned_away;
    }
    const End& end = a.connect(address);
    REQUIRE(cluster.run_until([&] { return end.failure.has_value(); }));
    CHECK(end.failure == expected);
    CHECK(b.ends.empty());
}

TEST_CASE("a peer of another protocol version is refused, and both sides name both versions once",
          "[contract]") {
    Cluster cluster(GENERATE(from_range(devices())));
    INFO(cluster.device.name);
    Node &a = cluster.add(7), &b = cluster.add(9);
    const bool declines = cluster.device.open == open_shm;
    const std::string told = told_by([&] {
        for (int attempt = 0; attempt < 2; ++attempt) {
            const End& end = a.connect(b.address());
            cluster.run_until([&] { return end.failure.has_value(); });
        }
    });
    for (const End& end : a.ends)
        CHECK(end.failure == (declines ? Status::unsupported : Status::feature_mismatch));
    CHECK(b.ends.empty());
    CHECK(told == (declines ? ""
                            : version_line(a.address(), 7, "protocol", 9) +
                                  version_line(b.address(), 9, "protocol", 7)));
}

// EFA's is in efa/link_test.cpp, since it needs forged packets.
TEST_CASE("a successor ends the links to its predecessor, whichever side connects", "[contract]") {
    const bool successor_connects = GENERATE(true, false);
    const DeviceRow device = GENERATE(values<DeviceRow>({shm_device, {"udp", open_udp}}));
    CAPTURE(device.name, successor_connects);
    Cluster cluster(device);
    Node &ours = cluster.add(), &bystander = cluster.add(), &theirs = cluster.add();
    End& other = *cluster.link(ours, bystander).first;
    std::optional<ForgedConnector> predecessor;
    if (device.open == open_shm) {
        Address earlier = theirs.address();
        ++earlier.qkey;
        predecessor.emplace(earlier, ours).confirm();
        REQUIRE(cluster.run_until([&] { return ours.ends.size() == 2 && ours.ends[1].advances > 0; }));
    } else {
        cluster.link(theirs, ours);
        const Place place = theirs.address().place();
        theirs.queue_pair.reset();  // with no goodbye
        theirs.queue_pair = udp::open_queue_pair(theirs.context(), place, place.gid);
    }
    CHECK_FALSE(ours.ends[1].failure);

    auto [near, far] = successor_connects ? cluster.link(theirs, ours) : cluster.link(ours, theirs);
    CHECK(cluster.carry(*near, *far, 10));
    CHECK(ours.ends[1].failure == Status::remote_abort);
    CHECK(cluster.carry(other, bystander.ends[0], 10));
}

TEST_CASE("a shared-memory hello ends no link until it is confirmed", "[shm]") {
    Cluster cluster(shm_device);
    Node &a = cluster.add(), &b = cluster.add();
    const auto [near, far] = cluster.link(a, b);
    Address claimed = a.address();
    ++claimed.qkey;
    const ForgedConnector claimant(claimed, b);
    REQUIRE(cluster.run_until([&] { return b.ends.size() == 2; }));
    CHECK(cluster.carry(*near, *far, 10));
    CHECK_FALSE(far->failure);
}

// Sends an End's numbered packets, each with a payload that is lent from one mapping.
class Lender {
public:
    explicit Lender(End& end) : end_(end) {
        for (std::size_t at = 0; at < size; ++at) memory_.as<std::byte>()[at] = std::byte(at / row_size);
        if (Registrar* registrar = end.link->registrar()) {
            owner_.registration = registrar->register_memory(slice().bytes(), {});
            registrar->retire(*owner_.registration);
        }
    }

    Slice slice() const { return {memory_.as<std::byte>(), size, &owner_}; }

    // Says false if the link was full first.
    bool send_up_to(std::uint32_t total) {
        for (; end_.sent < total; ++end_.sent) {
            const std::size_t packet = End::size_of(end_.sent), header = sizeof end_.sent;
            MutableBytes room = end_.link->reserve(packet, packet);
            if (room.empty()) break;
            put(room, end_.sent);
            end_.link->gather(header, slice().from(end_.sent % 256 * row_size).first(packet - header));
        }
        end_.link->ring_doorbell();
        return end_.sent >= total;
    }

    // A device that pins the pages would still read them, and so they are spoilt first.
    void unmap() {
        std::memset(slice().start, 0xee, size);
        owner_ = {};
        memory_ = {};
    }

private:
    static constexpr std::size_t row_size = guaranteed_packet_size, size = 256 * row_size;

    End& end_;
    Mapping memory_{size};
    MemoryOwner owner_;
};

TEST_CASE("a borrowed payload arrives, and is free once its ticket is delivered", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    const auto [near, far] = cluster.link(a, b);
    Link& link = *near->link;
    Lender lender(*near);
    CHECK_FALSE(link.borrows(lender.slice().first(8)));
    REQUIRE(link.borrows(lender.slice()) == cluster.device.borrows);
    if (!cluster.device.borrows) return;
    REQUIRE(cluster.run_until([&] { return lender.send_up_to(500); }));
    const Ticket ticket = link.take_ticket(Urgency::prompt);
    a.poll();
    REQUIRE(cluster.run_until([&] { return link.delivered(ticket); }));
    CHECK(link.recall(ticket));
    lender.unmap();
    CHECK(cluster.carry(*near, *far, 600));
}

TEST_CASE("a payload is recalled while its receiver is away, and still arrives", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    const auto [near, far] = cluster.link(a, b);
    Link& link = *near->link;
    Lender lender(*near);
    REQUIRE(link.borrows(lender.slice()) == cluster.device.borrows);
    if (!cluster.device.borrows) return;
    // An EFA device takes packets until its receive queue is full.
    const Time deadline = Clock::now() + 20s;
    const auto poll_sender = [&] {
        a.poll();
        wait_readable(a.queue_pair->descriptor(), Clock::now() + 100us);
        return Clock::now() < deadline;
    };
    do REQUIRE_FALSE(lender.send_up_to(100'000));
    while (on_efa() && a.stats.efa_not_ready == 0 && poll_sender());
    const Ticket ticket = link.take_ticket(Urgency::relaxed);
    while (!link.recall(ticket)) REQUIRE(poll_sender());
    CHECK_FALSE(link.delivered(ticket));
    lender.unmap();
    CHECK(cluster.carry(*near, *far, near->sent));
}

TEST_CASE("closing a link fails the other end alone, and a new link starts afresh", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    const auto [near, far] = cluster.link(a, b);
    REQUIRE(cluster.carry(*near, *far, 10));
    near->link->close();
    REQUIRE(cluster.run_until([&] { return b.ends[0].failure.has_value(); }));
    CHECK((far->failure == Status::remote_abort || far->failure == Status::no_destination));
    CHECK_FALSE(near->failure);
    const auto [new_near, new_far] = cluster.link(a, b);
    CHECK(cluster.carry(*new_near, *new_far, 10));
}

TEST_CASE("a goodbye is status 9, after all that was sent", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    const auto [near, far] = cluster.link(a, b);
    REQUIRE(near->send_up_to(10));
    REQUIRE(cluster.run_until([&] { return a.queue_pair->drained(); }));
    a.queue_pair->say_goodbye();
    REQUIRE(cluster.run_until([&] { return b.ends[0].failure && a.queue_pair->drained(); }));
    CHECK(far->failure == Status::no_destination);
    CHECK(far->got_exactly(10));

    if (Link* link = b.queue_pair->connect(a.address())) {
        const End& late = b.add(*link, a.address());
        REQUIRE(cluster.run_until([&] { return late.failure.has_value(); }));
        CHECK(late.failure == Status::no_destination);
    }
}

TEST_CASE("an idle queue pair sleeps until a packet wakes it", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    const auto [near, far] = cluster.link(a, b);
    for (std::uint32_t count = 1; count <= 3; ++count) {
        REQUIRE(cluster.carry(*near, *far, count));
        cluster.settle();
        CHECK(cluster.run_until([&] { return Cluster::serve(b) == never; }));
    }
}

TEST_CASE("many peers are all heard", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    std::vector<End*> senders{&b.connect(a.address())};
    while (senders.size() < 70) senders.push_back(&cluster.add().connect(a.address()));
    for (const std::uint32_t count : {1, 100}) {
        REQUIRE(cluster.run_until([&] {
            std::size_t received = 0;
            for (End* sender : senders) sender->send_up_to(count);
            for (const End& end : a.ends) received += end.received.size();
            return received == count * senders.size();
        }));
        for (const End& end : a.ends) CHECK(end.got_exactly(count));
        // Long enough for idle links to be polled no more.
        for (int poll = 0; poll < 50'000; ++poll) a.queue_pair->poll(QueuePair::Depth::quick);
    }
}

Status run_rdma(Cluster& cluster, End& end, Rdma rdma) {
    rdma.token = PoolId{end.rdma_results.size() + 1};
    REQUIRE(end.link->start(rdma));
    end.link->ring_doorbell();
    REQUIRE(cluster.run_until([&] { return end.rdma_results.contains(rdma.token); }));
    return end.rdma_results.at(rdma.token);
}

TEST_CASE("RDMA works where it is offered, until the window is withdrawn", "[contract]") {
    TWO_NODES_ON_EACH_DEVICE;
    const Direction direction = GENERATE(Direction::read, Direction::write);
    const bool reading = direction == Direction::read;
    const auto [near, far] = cluster.link(a, b);
    Numbers remote = first_numbers(10'000), local(remote.size() - 1, 7);
    // As the protocol does, where the device asks for registrations.
    MemoryOwner near_owner, far_owner;
    const auto slice_of = [](Numbers& numbers, const End& end, MemoryOwner& owner, Rights rights) {
        const MutableBytes memory = std::as_writable_bytes(std::span(numbers));
        if (Registrar* registrar = end.link->registrar())
            owner.registration = registrar->register_memory(memory, rights);
        return Slice{memory.data(), memory.size(), &owner};
    };
    const auto expose = [&, far = far] {
        return far->link->expose(slice_of(remote, *far, far_owner, {.remote_read = true}), direction);
    };
    Rdma rdma{direction, slice_of(local, *near, near_owner, {.local_write = true}), expose(),
              sizeof remote[0]};
    const Abilities& abilities = near->link->abilities();
    const bool writable = abilities.rdma_write && cluster.device.exposes_for_writes;
    REQUIRE(bool(rdma.remote) == (reading ? abilities.rdma_read : writable));
    if (!rdma.remote) return;

    const Status status = run_rdma(cluster, *near, rdma);
    if (status == Status::unsupported) {
        CHECK_FALSE(abilities.rdma_read);
        SKIP_BECAUSE("this host refuses cross-memory attach");
    }
    CHECK(status == Status::ok);
    CHECK(std::equal(local.begin(), local.end(), remote.begin() + 1));
    CHECK(local[0] == (reading ? 1 : 7));
    CHECK(remote[0] == 0);

    CHECK(far->link->withdraw(rdma.remote, direction));
    if (far_owner.registration)
        far->link->registrar()->retire(*std::exchange(far_owner.registration, nullptr));
    local[0] = 99;
    CHECK(run_rdma(cluster, *near, rdma) == Status::remote_access);
    const Window next = expose();
    CHECK(run_rdma(cluster, *near, rdma) == Status::remote_access);
    CHECK(remote[1] != 99);
    rdma.remote = next;
    CHECK(run_rdma(cluster, *near, rdma) == Status::ok);
    CHECK(far->link->withdraw(next, direction));
}

TEST_CASE("another shared-memory version is named, and left to the network", "[shm]") {
    Cluster cluster(shm_device);
    const Address other = unique_address();
    const Descriptor listener = shm::listen_at(other.place());
    const std::array memory{listener.get()};
    const shm::FirstMessage greeting{.version = 1, .greeting = {{other}}};

    const End& end = cluster.add().connect(other);
    const Descriptor socket = shm::accept_from(listener);
    REQUIRE(shm::send_greeting(socket, greeting, memory));
    REQUIRE(cluster.run_until([&] { return end.failure.has_value(); }));
    CHECK(end.failure == Status::unsupported);

    const Descriptor connector = shm::connect_to(other.place()).socket;
    REQUIRE(shm::send_greeting(connector, greeting, memory));
    CHECK_THROWS_WITH(shm::receive_greeting(shm::accept_from(listener)),
                      concat("the peer has shared-memory version ", greeting.version, " and we have ",
                             shm::layout_version, "; use the same srd version on both sides"));
}

TEST_CASE("the peer of a closed link cannot swallow another peer's wake-up", "[shm]") {
    Cluster cluster(shm_device);
    Node &sleeper = cluster.add(), &stalled = cluster.add(), &other = cluster.add();
    End& given_up = *cluster.link(sleeper, stalled).first;
    End& caller = *cluster.link(other, sleeper).first;
    REQUIRE_FALSE(given_up.send_up_to(100'000));
    Cluster::serve(sleeper);
    given_up.link->close();
    const Time deadline = Clock::now() + 10s;
    while (Cluster::serve(sleeper) != never) REQUIRE(Clock::now() < deadline);

    stalled.queue_pair->poll(QueuePair::Depth::quick);
    REQUIRE(caller.send_up_to(1));
    pollfd wake_up{sleeper.queue_pair->descriptor(), POLLIN, 0};
    CHECK(::poll(&wake_up, 1, 0) == 1);
}

}  // namespace
}  // namespace srd::test
