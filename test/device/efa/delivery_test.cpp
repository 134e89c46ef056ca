// An EFA device acknowledges by itself, whatever has become of the link. These show what a link makes of
// that.
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <thread>

#include "device/cluster.hpp"
#include "device/efa/queue_pair.hpp"

namespace srd::efa {
namespace {

using namespace test;

// As Cluster::run_until, while the other nodes are as good as stopped. Their devices go on.
bool run_only(std::initializer_list<Node*> nodes, const std::function<bool()>& done, Duration limit = 20s) {
    const Time deadline = Clock::now() + limit;
    while (!done()) {
        if (Clock::now() >= deadline) return false;
        Time wake_at = deadline;
        std::vector<pollfd> fds;
        for (Node* node : nodes) {
            wake_at = std::min(wake_at, Cluster::serve(*node));
            fds.push_back({node->queue_pair->descriptor(), POLLIN, 0});
        }
        wait_for(fds, wake_at);
        if (Clock::now() >= deadline) return false;
    }
    return true;
}

// With a timeout so short that what it pledges soon lapses.
Node& add_impatient(Cluster& cluster) {
    Node& node = cluster.add();
    node.settings.timeout = 100ms;
    return node;
}

void let_pledges_lapse() { std::this_thread::sleep_for(60ms); }

// Until its device has the acknowledgement.
Ticket send_one(Node& node, End& end) {
    REQUIRE(end.send_up_to(end.sent + 1));
    const Ticket ticket = end.link->take_ticket(Urgency::prompt);
    REQUIRE(run_only({&node}, [&] { return node.queue_pair->drained(); }));
    return ticket;
}

// For a scope, this thread may lock 1 MiB, even if it has had CAP_IPC_LOCK.
class LittleLockedMemory {
public:
    LittleLockedMemory() {
        ::getrlimit(RLIMIT_MEMLOCK, &limit_);
        ::syscall(SYS_capget, &header_, sets_.data());
        auto fewer = sets_;
        fewer[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
        apply({std::min<rlim_t>(MiB, limit_.rlim_max), limit_.rlim_max}, fewer);
    }
    LittleLockedMemory(const LittleLockedMemory&) = delete;
    ~LittleLockedMemory() { apply(limit_, sets_); }

private:
    using Sets = std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3>;

    void apply(const rlimit& limit, const Sets& sets) {
        ::setrlimit(RLIMIT_MEMLOCK, &limit);
        ::syscall(SYS_capset, &header_, sets.data());
    }

    rlimit limit_{};
    __user_cap_header_struct header_{_LINUX_CAPABILITY_VERSION_3};
    Sets sets_{};
};

// Writes with data, which count from 0 as their tokens do.
class Writes {
public:
    Writes(End& from, Node& to)
        : from_(from),
          target_(to.device->local_registrar()->register_memory(in_, {.remote_write = true})),
          admitted_(to.device->admit(to.ends.back().peer)) {}

    bool start_up_to(std::uint32_t total) {
        const Window window{target_->device_address(in_.data()), target_->remote_key};
        while (started < total && from_.link->abilities().write_with_immediate &&
               from_.link->start(
                   {Direction::write, Slice::of(out_), window, 0, PoolId{started}, false, started}))
            ++started;
        from_.link->ring_doorbell();
        return started >= total;
    }
    std::size_t ended() const { return from_.rdma_results.size(); }

    std::uint32_t started = 0;

private:
    End& from_;
    std::array<std::byte, 8> out_{}, in_{};
    SharedRegistration target_;
    DeviceResource admitted_;  // an address handle, without which the device would refuse
};

Node& add_with(Cluster& cluster, const std::function<void(DeviceInfo&)>& change) {
    Node& node = cluster.add();
    DeviceInfo info = list_devices().front();
    change(info);
    node.queue_pair.reset();
    node.device = open_device(info, node.settings, false);
    node.queue_pair = node.device->open_queue_pair(node.context(), info.address);
    return node;
}

#define CLUSTER_ON_EFA                                       \
    if (!on_efa()) SKIP_BECAUSE("FI_SRD_DEVICE is not efa"); \
    Cluster cluster(efa_device)

TEST_CASE("EFA: a peer that goes between its device's acknowledgement and its answer is status 9",
          "[contract][efa]") {
    CLUSTER_ON_EFA;
    Node &a = cluster.add(), &b = add_impatient(cluster);
    SECTION("to a hello") {
        a.connect(b.address());
        REQUIRE(run_only({&a}, [&] { return a.queue_pair->drained(); }));
    }
    SECTION("to a question") {
        End& near = *cluster.link(a, b).first;
        let_pledges_lapse();
        send_one(a, near);
    }
    bool knocks = false;
    SECTION("to a request, which a knock shows") {
        send_one(a, *cluster.link(a, b).first);
        cluster.settle();
        knocks = true;
    }
    b.queue_pair.reset();
    if (knocks) a.ends[0].link->knock();
    REQUIRE(run_only({&a}, [&] { return a.ends[0].failure.has_value(); }));
    CHECK(a.ends[0].failure == Status::no_destination);
}

TEST_CASE("EFA: a hello that is repeated makes one link", "[contract][efa]") {
    CLUSTER_ON_EFA;
    Node &a = cluster.add(), &b = cluster.add();
    End& near = a.connect(b.address());
    REQUIRE(run_only({&a}, [&] { return near.link->health().packets_sent > 1 && a.queue_pair->drained(); }));
    REQUIRE(cluster.run_until([&] { return !b.ends.empty(); }));
    CHECK(cluster.carry(near, b.ends[0], 10));
    CHECK(b.ends.size() == 1);
}

TEST_CASE("EFA: all that a sender takes for delivered is raised, however its receiver ends the link",
          "[contract][efa]") {
    CLUSTER_ON_EFA;
    Node &a = cluster.add(), &b = add_impatient(cluster);
    a.settings.timeout = 0s;
    const auto [near, far] = cluster.link(a, b);
    std::vector<Ticket> tickets{send_one(a, *near)};
    REQUIRE(cluster.run_until([&] { return a.ends[0].link->delivered(tickets[0]); }));
    const auto delivered = [&, near = near] {
        return std::ranges::count_if(tickets, [&](Ticket ticket) { return near->link->delivered(ticket); });
    };

    const bool gives_up = GENERATE(true, false);
    if (!gives_up) static_cast<EfaLink*>(far->link)->fail(Status::unresponsive);
    for (const Time deadline = Clock::now() + 20s; gives_up ? !far->link->seal() : !far->failure; b.poll()) {
        REQUIRE(Clock::now() < deadline);
        tickets.push_back(send_one(a, *near));
    }
    // The receiver is cut off, so the sender hears nothing of this.
    if (gives_up) far->link->close();
    tickets.push_back(send_one(a, *near));
    CHECK(delivered() <= std::ssize(far->received));
}

TEST_CASE("EFA: once a pledge has lapsed, delivery takes the peer's word, or its goodbye",
          "[contract][efa]") {
    CLUSTER_ON_EFA;
    Node &a = cluster.add(), &b = add_impatient(cluster);
    End& near = *cluster.link(a, b).first;
    let_pledges_lapse();
    const Ticket ticket = send_one(a, near);
    CHECK_FALSE(near.link->delivered(ticket));
    if (GENERATE(true, false)) b.queue_pair->say_goodbye();
    CHECK(cluster.run_until([&] { return near.link->delivered(ticket); }));
}

TEST_CASE("EFA: a write with immediate succeeds only if its immediate is raised", "[contract][efa]") {
    CLUSTER_ON_EFA;
    if (!list_devices().front().rdma_write) SKIP_BECAUSE("this device or rdma-core has no RDMA write");
    Node &a = cluster.add(), &b = add_impatient(cluster);
    const auto [near, far] = cluster.link(a, b);
    Writes writes(*near, b);
    REQUIRE(cluster.run_until([&] { return writes.start_up_to(1) && writes.ended() == 1; }));
    REQUIRE(cluster.run_until([far = far] { return !far->immediates.empty(); }));
    near->rdma_results.clear();
    far->immediates.clear();
    let_pledges_lapse();

    const bool given_up = GENERATE(true, false);
    int refusals = 3;
    b.refuses = [&] { return refusals-- > 0; };
    if (given_up) {
        REQUIRE(run_only({&b}, [far = far] { return far->link->seal(); }));
        far->link->close();
    }
    REQUIRE(writes.start_up_to(2));
    REQUIRE(run_only({&a}, [&] { return a.queue_pair->drained(); }));
    CHECK(near->rdma_results.empty());
    REQUIRE(cluster.run_until([near = near, far = far, given_up] {
        return !near->rdma_results.empty() && (given_up || !far->immediates.empty());
    }));
    CHECK(near->rdma_results.at(PoolId{1}) == (given_up ? Status::remote_abort : Status::ok));
    CHECK(far->immediates == (given_up ? Numbers{} : Numbers{1}));
}

#define CLUSTER_WITH_UNSOLICITED_WRITES             \
    CLUSTER_ON_EFA;                                 \
    if (!list_devices().front().unsolicited_writes) \
    SKIP_BECAUSE("this device or rdma-core has no unsolicited writes")

TEST_CASE("EFA: unsolicited writes take no receive, and stop short of what their target has not read",
          "[contract][efa]") {
    CLUSTER_WITH_UNSOLICITED_WRITES;
    Node &a = cluster.add(), &b = cluster.add();
    const auto [near, far] = cluster.link(a, b);
    Writes writes(*near, b);
    REQUIRE(cluster.run_until([&] { return writes.start_up_to(2000) && writes.ended() == 2000; }));

    // The target reads nothing, or has no memory for what it reads.
    const bool stopped = GENERATE(true, false);
    b.refuses = [&] { return !stopped; };
    constexpr std::uint32_t total = 4000;
    const auto write_all = [&] { return writes.start_up_to(total); };
    CHECK_FALSE((stopped ? run_only({&a}, write_all, 150ms) : cluster.run_until(write_all, 150ms)));
    CHECK(writes.started > 2000 + (stopped ? PacketBuffers::usual_count : 0));
    CHECK(writes.started <= 2000 + WriteGrant::widest_window);
    CHECK(a.stats.efa_not_ready == 0);

    b.refuses = [] { return false; };
    REQUIRE(cluster.run_until([&, far = far] { return write_all() && far->immediates.size() >= total; }));
    std::ranges::sort(far->immediates);
    CHECK(far->immediates == first_numbers(total));
}

TEST_CASE("EFA: a writer for which its target has no room is left to sends", "[contract][efa]") {
    CLUSTER_WITH_UNSOLICITED_WRITES;
    Node &a = cluster.add(), &late = cluster.add();
    Node& b = add_with(cluster, [](DeviceInfo& info) {
        info.send_queue_size = info.receive_queue_size = 64;
        info.completion_queue_size = 2 * 64 + 2 + WriteGrant::least_window;
    });
    const auto [near, far] = cluster.link(a, b);
    Writes writes(*near, b);
    REQUIRE(
        cluster.run_until([&, far = far] { return writes.start_up_to(20) && far->immediates.size() == 20; }));

    End& denied = *cluster.link(late, b).first;
    Writes late_writes(denied, b);
    const unsigned advances = denied.advances;
    CHECK_FALSE(late_writes.start_up_to(1));
    CHECK(cluster.run_until([&] { return !denied.link->abilities().write_with_immediate; }));
    CHECK(denied.advances > advances);
}

TEST_CASE("EFA: a write has an immediate only if both ends agree on whether it takes a receive",
          "[contract][efa]") {
    CLUSTER_WITH_UNSOLICITED_WRITES;
    const auto older = [](DeviceInfo& info) { info.unsolicited_writes = false; };
    Node &a = add_with(cluster, older), &b = add_with(cluster, older), &newer = cluster.add();
    const auto [to_newer, to_older] = cluster.link(a, newer);
    CHECK_FALSE(to_newer->link->abilities().write_with_immediate);
    CHECK_FALSE(to_older->link->abilities().write_with_immediate);

    const auto [near, far] = cluster.link(a, b);
    Writes writes(*near, b);
    CHECK(cluster.run_until(
        [&, far = far] { return writes.start_up_to(600) && far->immediates.size() == 600; }));
}

TEST_CASE("EFA: a read through a window succeeds only while its owner keeps the link", "[contract][efa]") {
    CLUSTER_ON_EFA;
    if (!list_devices().front().rdma_read) SKIP_BECAUSE("this device has no RDMA read");
    Node &a = cluster.add(), &b = add_impatient(cluster);
    const auto [near, far] = cluster.link(a, b);
    std::array<std::byte, 8> out{}, in{};
    const SharedRegistration source =
        b.device->local_registrar()->register_memory(out, {.remote_read = true});
    const DeviceResource admitted = b.device->admit(a.address());
    let_pledges_lapse();
    const bool given_up = GENERATE(true, false);
    if (given_up) {
        REQUIRE(run_only({&b}, [far = far] { return far->link->seal(); }));
        far->link->close();
    }
    const Window window{source->device_address(out.data()), source->remote_key};
    REQUIRE(near->link->start({Direction::read, Slice::of(in), window, 0, PoolId{1}}));
    REQUIRE(run_only({&a}, [&] { return a.queue_pair->drained(); }));
    REQUIRE(cluster.run_until([near = near] { return !near->rdma_results.empty(); }));
    CHECK(near->rdma_results.at(PoolId{1}) == (given_up ? Status::remote_abort : Status::ok));
}

TEST_CASE("EFA: a link sends nothing of its own in a ping-pong, nor when idle", "[contract][efa]") {
    CLUSTER_ON_EFA;
    Node &a = cluster.add(), &b = cluster.add();
    a.settings.timeout = b.settings.timeout = 600ms;
    Time last = Clock::now();
    const auto [near, far] = cluster.link(a, b);
    const auto own_packets = [near = near, far = far] {
        return near->link->health().packets_sent + far->link->health().packets_sent - near->sent - far->sent;
    };
    const auto pass = [&](End& from, End& to) {
        REQUIRE(from.send_up_to(from.sent + 1));
        from.link->take_ticket(Urgency::prompt);
        REQUIRE(cluster.run_until([&] { return to.received.size() == from.sent; }));
    };
    pass(*near, *far);
    cluster.settle();

    std::uint64_t allowed = own_packets();
    const auto allow_for_stall = [&] {
        const Time before = std::exchange(last, Clock::now());
        if (last - before > 80ms) allowed += 8;
    };
    for (const Time end = Clock::now() + 400ms; last < end; allow_for_stall()) {
        pass(*far, *near);
        pass(*near, *far);
    }
    REQUIRE(cluster.run_until([&] { return a.queue_pair->drained() && b.queue_pair->drained(); }));
    allow_for_stall();
    cluster.run_until([] { return false; }, 150ms);
    CHECK(own_packets() <= allowed);
}

TEST_CASE("EFA: a peer whose packets are refused is held back, and takes no buffer from others",
          "[contract][efa]") {
    CLUSTER_ON_EFA;
    Node &a = cluster.add(), &b = cluster.add(), &other = cluster.add();
    const auto [near, far] = cluster.link(a, b);
    const auto [other_near, other_far] = cluster.link(other, b);
    far->refusing = true;
    // As if many peers had filled the shelf, so that the last few packets have to keep their receive buffers.
    const bool crowded = GENERATE(false, true);
    const std::vector<std::byte> filler(crowded ? Shelf::capacity - Shelf::records_size - 160 * KiB : 0);
    if (crowded) static_cast<EfaLink*>(far->link)->on_arrival({.packet = filler});
    // More than there are receive buffers.
    REQUIRE(run_only({&a}, [&] { return !a.ends[0].send_up_to(100'000) && a.stats.efa_not_ready > 0; }));
    CHECK(cluster.carry(*other_near, *other_far, 10));
    cluster.run_until([&] { return a.ends[0].send_up_to(100'000); }, 200ms);
    constexpr std::uint32_t total = WorkQueues::max_sends;
    CHECK(near->sent < total);
    CHECK(cluster.carry(*other_near, *other_far, 300));

    CHECK(far->received.empty());
    far->refusing = false;
    REQUIRE(cluster.run_until(
        [&] { return a.ends[0].send_up_to(total) && b.ends[0].received.size() >= total + crowded; }));
    CHECK(std::erase(far->received, UINT32_MAX) == crowded);  // the filler
    CHECK(far->got_exactly(total));
}

TEST_CASE("EFA: the few receive buffers that are not withheld go on being posted", "[contract][efa]") {
    CLUSTER_ON_EFA;
    Node &a = cluster.add(), &other = cluster.add();
    Node& b = add_with(cluster, [](DeviceInfo& info) { info.receive_queue_size = 64; });
    const auto [near, far] = cluster.link(a, b);
    const auto [other_near, other_far] = cluster.link(other, b);
    REQUIRE(near->send_up_to(40));
    REQUIRE(run_only({&a}, [&] { return a.queue_pair->drained(); }));
    far->refusing = true;
    const std::vector<std::byte> filler(Shelf::capacity - Shelf::records_size - sizeof(Shelved));
    static_cast<EfaLink*>(far->link)->on_arrival({.packet = filler});
    CHECK(cluster.carry(*other_near, *other_far, 100));
}

TEST_CASE("EFA: all that a device acknowledged before its removal is raised", "[contract][efa]") {
    CLUSTER_ON_EFA;
    Node &a = cluster.add(), &b = cluster.add();
    const auto [near, far] = cluster.link(a, b);
    constexpr std::uint32_t total = 200;
    REQUIRE(run_only({&a}, [&, near = near] { return near->send_up_to(total) && a.queue_pair->drained(); }));
    // A removed device's channel hangs up.
    int ends[2];
    REQUIRE(::pipe(ends) == 0);
    ::close(ends[1]);
    const int channel = b.queue_pair->descriptor();
    const Descriptor original(::dup(channel));
    REQUIRE(::dup2(Descriptor(ends[0]).get(), channel) >= 0);
    b.poll();
    // Destroying the queue would wait for an event that is left in it.
    REQUIRE(::dup2(original.get(), channel) >= 0);
    CHECK(run_only(
        {&b}, [far = far] { return far->got_exactly(total); }, 1s));
}

TEST_CASE("EFA: a busy link has thousands of sends in flight, and its receiver comes to post as many",
          "[contract][efa]") {
    CLUSTER_ON_EFA;
    if (lockable_bytes() < 1024 * MiB) SKIP_BECAUSE("ulimit -l is too low for deep queues");
    Node &a = cluster.add(), &b = cluster.add();
    const auto [near, far] = cluster.link(a, b);
    REQUIRE(cluster.run_until([&] { return a.queue_pair->drained(); }));
    CHECK(near->send_up_to(3000));
    // What the receiver's device takes before it is not ready shows how many receives it has.
    std::size_t most_at_once = 0;
    for (int burst = 0; burst < 20 && most_at_once < 1000; ++burst) {
        const std::uint64_t not_ready = a.stats.efa_not_ready, before = far->received.size();
        REQUIRE(run_only({&a}, [&, near = near] {
            near->send_up_to(static_cast<std::uint32_t>(before) + 1500);
            return a.stats.efa_not_ready > not_ready || a.queue_pair->drained();
        }));
        if (a.stats.efa_not_ready == not_ready) most_at_once = near->sent - before;
        REQUIRE(cluster.run_until([&, near = near, far = far] {
            return far->received.size() == near->sent && a.queue_pair->drained();
        }));
    }
    CHECK(most_at_once >= 1000);
    CHECK(far->got_exactly(near->sent));
}

TEST_CASE("EFA: queues leave most of a limit on locked memory to the program", "[contract][efa]") {
    CLUSTER_ON_EFA;
    const LittleLockedMemory limit;
    Node &a = cluster.add(), &b = cluster.add();
    const auto [near, far] = cluster.link(a, b);
    CHECK_FALSE(near->send_up_to(PacketBuffers::usual_count));
    CHECK(cluster.carry(*near, *far, 1000));
}

TEST_CASE("EFA: ten peers that take nothing leave room for another", "[contract][efa]") {
    CLUSTER_ON_EFA;
    const std::uint32_t depth = GENERATE(256U, +WorkQueues::max_sends);
    Node &a = add_with(cluster, [&](DeviceInfo&info) { info.send_queue_size = depth; }),
         &healthy = cluster.add();
    a.settings.timeout = 0s;
    const auto [near, far] = cluster.link(a, healthy);
    std::vector<End*> stuck;
    while (stuck.size() < 10) stuck.push_back(cluster.link(a, cluster.add()).first);
    // Each fills its peer's receive queue, and then takes all that it can get of the send queue.
    for (End* end : stuck) {
        const auto is_stuck = [&] { return !end->send_up_to(100'000) && end->sent > 256; };
        REQUIRE(run_only({&a}, is_stuck));
        run_only(
            {&a}, [&] { return end->send_up_to(100'000); }, 10ms);
    }
    CHECK(run_only({&a, &healthy},
                   [near = near, far = far] { return near->send_up_to(50) && far->received.size() == 50; }));
}

TEST_CASE("EFA: idle links to dead peers end as new peers come", "[contract][efa]") {
    CLUSTER_ON_EFA;
    Node &server = add_impatient(cluster), &living = cluster.add();
    cluster.link(living, server);
    constexpr int dead = 4;
    // All at once, since one that took over a number would end its predecessor's link by that alone.
    std::deque<Node> clients(dead);
    std::vector<Node*> newcomers;
    for (Node& client : clients) {
        newcomers.push_back(&cluster.add());
        client.queue_pair = open_efa(client);
        const End& end = client.connect(server.address());
        REQUIRE(
            run_only({&client, &server}, [&] { return end.advances > 0 && server.queue_pair->drained(); }));
    }
    clients.clear();
    let_pledges_lapse();
    for (Node* newcomer : newcomers) cluster.link(*newcomer, server);
    CHECK(cluster.run_until(
        [&] { return std::ranges::count(server.ends, Status::no_destination, &End::failure) == dead; }));
    CHECK(cluster.carry(living.ends[0], server.ends[0], 10));
}

}  // namespace
}  // namespace srd::efa
