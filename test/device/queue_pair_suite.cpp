// The queue-pair contract, over every device. A new device needs only a row in devices().
// With FI_SRD_DEVICE=efa it runs on that device alone.
#include <functional>

#include "device/efa/discovery.hpp"
#include "device/shm/queue_pair.hpp"
#include "device/udp/open.hpp"
#include "support/catch.hpp"
#include "support/node.hpp"

namespace srd::test {
namespace {

struct Device {
    const char* name;
    std::unique_ptr<QueuePair> (*open)(Node& node);
    Status wrong_qkey = Status::no_destination;
    Status turned_away = Status::remote_abort;
    bool merges_links = true;  // that two queue pairs open to each other at once
    bool exposes_for_writes = true;
};

// Over shared memory an address is only a name, which must not be another process's.
Address unique_address() {
    static std::uint16_t made = 0;
    static const Gid gid = [] {
        Gid random{0xfd};
        checked(::getentropy(&random[1], random.size() - 1), "getentropy");
        return random;
    }();
    return {.qpn = ++made, .qkey = 7, .gid = gid};
}

std::unique_ptr<QueuePair> open_shm(Node& node) {
    return std::make_unique<shm::ShmQueuePair>(node.context(), unique_address());
}

std::unique_ptr<QueuePair> open_udp(Node& node) {
    return udp::open_queue_pair(node.context(), {ipv4_loopback}, ipv4_loopback);
}

std::unique_ptr<QueuePair> open_faulty_udp(Node& node) {
    node.settings.faults = {.loss = 0.05, .duplication = 0.05, .reordering = 0.1};
    return open_udp(node);
}

std::unique_ptr<QueuePair> open_efa(Node& node) {
    const efa::DeviceInfo& info = efa::list_devices().front();
    node.device = efa::open_device(info, node.settings, false);
    return node.device->open_queue_pair(node.context(), info.address);
}

// Shared memory leaves a refusal to the network device.
const Device shm_device{"shm", open_shm, Status::unsupported, Status::unsupported};

std::vector<Device> devices() {
    if (Settings::from_environment().device == DeviceChoice::efa)
        return {{.name = "efa", .open = open_efa, .merges_links = false, .exposes_for_writes = false}};
    return {shm_device, {"udp", open_udp}, {"udp with faults", open_faulty_udp}};
}

// Nodes are polled only when their descriptor or their deadline says so, which makes every test one of
// wake-ups too.
class Cluster {
public:
    explicit Cluster(const Device& device) : device(device) {}

    Node& add() {
        Node& node = nodes_.emplace_back();
        node.queue_pair = device.open(node);
        return node;
    }

    bool run_until(const std::function<bool()>& done, Duration limit = 20s) {
        const Time deadline = Clock::now() + limit;
        std::vector<Time> wake_at(nodes_.size());
        std::vector<pollfd> fds;
        for (Node& node : nodes_) fds.push_back({node.queue_pair->descriptor(), POLLIN, 0});
        std::vector<std::uint64_t> sent(nodes_.size());
        while (!done()) {
            for (std::size_t index = 0; index < nodes_.size(); ++index) {
                const std::uint64_t total = packets_sent(nodes_[index]);
                if (std::exchange(sent[index], total) != total) wake_at[index] = {};
            }
            wait_for(fds, std::min(deadline, *std::min_element(wake_at.begin(), wake_at.end())));
            if (Clock::now() >= deadline) return false;
            for (std::size_t index = 0; index < nodes_.size(); ++index) {
                if (fds[index].revents || wake_at[index] <= Clock::now())
                    wake_at[index] = serve(nodes_[index]);
            }
        }
        return true;
    }
    void settle() {
        run_until([] { return false; }, 10ms);
    }

    // Both ends of a link that is up.
    std::pair<End*, End*> link(Node& from, Node& to) {
        const std::size_t before = to.ends.size();
        End& near = from.connect(to.address());
        REQUIRE(run_until([&] { return near.advances > 0 && to.ends.size() > before; }));
        return {&near, &to.ends.back()};
    }

    bool carry(End& from, End& to, std::uint32_t count) {
        return run_until([&] { return from.send_up_to(count) && to.received.size() >= count; }) &&
               to.got_exactly(count);
    }

    // Gives the time at which to poll again.
    static Time serve(Node& node) {
        if (node.poll()) return {};
        const Time wanted = node.queue_pair->arm();
        return node.queue_pair->poll(QueuePair::Depth::quick) ? Time{} : wanted;
    }

    Device device;

private:
    static std::uint64_t packets_sent(const Node& node) {
        std::uint64_t total = 0;
        for (const End& end : node.ends) total += end.sent;
        return total;
    }

    std::deque<Node> nodes_;
};

// Runs the test once for each device.
#define TWO_NODES_ON_EACH_DEVICE                      \
    Cluster cluster(GENERATE(from_range(devices()))); \
    INFO(cluster.device.name);                        \
    Node &a = cluster.add(), &b = cluster.add()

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
    a.poll();
    CHECK_FALSE(end.link->delivered(early));

    end.advances = 0;
    REQUIRE(cluster.run_until([&] { return std::exchange(end.advances, 0) && end.link->delivered(late); }));
    CHECK(end.link->delivered(early));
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
    const Slice exposed = Slice::of(std::as_writable_bytes(std::span(remote)));
    Rdma rdma{direction, Slice::of(std::as_writable_bytes(std::span(local))),
              far->link->expose(exposed, direction), sizeof remote[0]};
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

    far->link->withdraw(rdma.remote, direction);
    local[0] = 99;
    CHECK(run_rdma(cluster, *near, rdma) == Status::remote_access);
    const Window next = far->link->expose(exposed, direction);
    CHECK(run_rdma(cluster, *near, rdma) == Status::remote_access);
    CHECK(remote[1] != 99);
    rdma.remote = next;
    CHECK(run_rdma(cluster, *near, rdma) == Status::ok);
    far->link->withdraw(next, direction);
}

TEST_CASE("another shared-memory version is named, and left to the network", "[shm]") {
    Cluster cluster(shm_device);
    const Address other = unique_address();
    const Descriptor listener = shm::listen_at(other.place());
    const std::array memory{listener.get()};
    const shm::Greeting greeting{.version = shm::layout_version + 1, .sender = other};

    const End& end = cluster.add().connect(other);
    const Descriptor socket = shm::accept_from(listener);
    REQUIRE(shm::send_greeting(socket, greeting, memory));
    REQUIRE(cluster.run_until([&] { return end.failure.has_value(); }));
    CHECK(end.failure == Status::unsupported);

    const Descriptor connector = shm::connect_to(other.place());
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
