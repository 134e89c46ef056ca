// Commands, events and processes, and the launcher's options. meson.build gives each hidden tag its options.
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "harness.hpp"

using namespace efasim;
using namespace efasim::test;

namespace {

// The errno of a call that has made nothing.
int refusal(const auto& object) { return object ? 0 : errno; }

bool has_event(const Node& node, srd::Duration patience) {
    pollfd channel{node.channel->fd, POLLIN};
    srd::wait_for({&channel, 1}, srd::Clock::now() + patience);
    return channel.revents != 0;
}

// A forked process with a node of its own, which aims at `parent`.
class Child {
public:
    Child(Node& parent, const std::function<void(Node&)>& body, const Setup& setup = {}) {
        int ends[2];
        REQUIRE(::pipe(ends) == 0);
        const srd::Descriptor input(ends[0]);
        srd::Descriptor output(ends[1]);
        const Name parent_name = parent.name();
        if ((pid_ = ::fork()) == 0) {
            try {
                Node node(setup);
                node.aim_at(parent_name);
                offer_ = {node.name(), node.buffer(node.memory.size())};
                if (::write(output.get(), &offer_, sizeof offer_) > 0) body(node);
                ::_exit(0);
            } catch (...) {
                ::_exit(1);
            }
        }
        output = {};
        REQUIRE(::read(input.get(), &offer_, sizeof offer_) == sizeof offer_);
        parent.aim_at(offer_.name);
    }
    ~Child() {
        ::kill(pid_, SIGKILL);
        ::waitpid(pid_, nullptr, 0);
    }

    const ibv_sge& memory() const { return offer_.memory; }
    void stop() const {
        ::kill(pid_, SIGSTOP);
        ::waitpid(pid_, nullptr, WUNTRACED);
    }

private:
    pid_t pid_;
    struct {
        Name name;
        ibv_sge memory;
    } offer_{};
};

void sleep_on(Node& /*node*/) { std::this_thread::sleep_for(30s); }

void pin_to(int core) {
    cpu_set_t cores{};
    CPU_SET(core, &cores);
    ::sched_setaffinity(0, sizeof cores, &cores);
}

}  // namespace

TEST_CASE("the driver refuses what EFA's would", "[driver]") {
    Node a;
    CHECK(refusal(a.make_region(a.memory, IBV_ACCESS_REMOTE_WRITE)) == EINVAL);
    CHECK(refusal(a.make_region(a.memory, all_access | IBV_ACCESS_REMOTE_ATOMIC)) == EOPNOTSUPP);
    CHECK(refusal(a.make_region(a.memory, IBV_ACCESS_RELAXED_ORDERING)) == 0);
    CHECK(refusal(a.make_region({a.memory.data(), 0}, 0)) == EINVAL);
    CHECK(refusal(a.make_region({reinterpret_cast<std::byte*>(4096), 8}, 0)) == EFAULT);
    CHECK(refusal(a.make_handle({})) == EINVAL);
    CHECK(ibv_dealloc_pd(a.domain.get()) == EBUSY);
    CHECK(ibv_destroy_cq(ibv_cq_ex_to_cq(a.cq.get())) == EBUSY);
    CHECK(refusal(ibv_create_cq(a.context.get(), 1 << 21, nullptr, nullptr, 0)) == EINVAL);
    CHECK(a.move_to(IBV_QPS_RTR) == EINVAL);
    CHECK(a.move_to(IBV_QPS_RTS, IBV_QP_RNR_RETRY) == EINVAL);
    CHECK(a.move_to(IBV_QPS_RTS, IBV_QP_TIMEOUT) == EOPNOTSUPP);
    a.setup.depth = 4097;
    CHECK(refusal(a.make_qp()) == EINVAL);
}

TEST_CASE("a malformed command gets an errno", "[driver]") {
    const Node a;
    const auto invoke = [&](std::uint32_t command, std::uint16_t length, std::uint64_t input) {
        alignas(ib_uverbs_ioctl_hdr)
            std::byte bytes[sizeof(ib_uverbs_ioctl_hdr) + 2 * sizeof(ib_uverbs_attr)]{};
        auto* const header = reinterpret_cast<ib_uverbs_ioctl_hdr*>(bytes);
        header->length = sizeof bytes;
        header->method_id = UVERBS_METHOD_INVOKE_WRITE;
        header->num_attrs = 2;
        header->attrs[0] = {.attr_id = UVERBS_ATTR_WRITE_CMD, .len = 8, .data = command};
        header->attrs[1] = {.attr_id = UVERBS_ATTR_CORE_IN, .len = length, .data = input};
        return ::ioctl(a.context->cmd_fd, RDMA_VERBS_IOCTL, header) == 0 ? 0 : errno;
    };
    CHECK(invoke(IB_USER_VERBS_CMD_DEALLOC_PD, 4, 999) == EINVAL);
    CHECK(invoke(IB_USER_VERBS_CMD_DEALLOC_PD, 2, 1) == ENOSPC);
    CHECK(invoke(IB_USER_VERBS_CMD_DEALLOC_PD, 64, 4096) == EFAULT);
    CHECK(invoke(IB_USER_VERBS_CMD_CREATE_SRQ, 4, 0) == EOPNOTSUPP);
    for (std::uint32_t command = 0; command < 64; ++command) {
        const auto noise = reinterpret_cast<std::uintptr_t>(&a.memory[command]);
        CHECK(invoke(command, 256, noise) != 0);
    }
    CHECK((::ioctl(a.context->cmd_fd, RDMA_VERBS_IOCTL, nullptr) < 0 && errno == EFAULT));
}

TEST_CASE("every queue pair of a full device is told apart", "[driver]") {
    Node a;
    std::vector<Handle<ibv_qp>> others;
    while (Handle<ibv_qp> qp = a.make_qp()) others.push_back(std::move(qp));
    CHECK(errno == ENOMEM);
    REQUIRE(others.size() == 255);
    for (Handle<ibv_qp>& other : others) {
        std::swap(a.qp, other);
        REQUIRE(a.move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) == 0);
        REQUIRE((a.receive({a.buffer(8)}, a.qp->qp_num) == 0 && a.move_to(IBV_QPS_ERR) == 0));
        REQUIRE(a.next().id == a.qp->qp_num);
    }
}

TEST_CASE("closing the last context leaves no descriptor", "[driver]") {
    const auto count = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); };
    const auto before = count();
    Pair().a.quiet();
    CHECK(count() == before);
}

TEST_CASE("an armed queue raises one event, and no wake-up is lost", "[driver]") {
    auto [a, b] = Pair();
    ibv_cq* queue = ibv_cq_ex_to_cq(b.cq.get());
    const auto exchange = [&a = a, &b = b] { return b.receive({b.buffer(8)}) + a.send({a.buffer(8)}); };
    REQUIRE(exchange() == 0);
    CHECK(!has_event(b, 20ms));

    // The first round arms a queue that already holds a completion.
    for (int round = 0; round < 300; ++round) {
        REQUIRE(ibv_req_notify_cq(queue, 0) == 0);
        REQUIRE(has_event(b, 5s));
        void* context = nullptr;
        REQUIRE(ibv_get_cq_event(b.channel.get(), &queue, &context) == 0);
        ibv_ack_cq_events(queue, 1);
        REQUIRE(!has_event(b, 0s));
        REQUIRE(a.status() + b.status() == 0);
        REQUIRE(exchange() == 0);
    }

    // An event that nobody read need not be acknowledged, and goes with its queue.
    REQUIRE((ibv_req_notify_cq(queue, 0) == 0 && has_event(b, 5s)));
    b.qp.reset();
    b.cq.reset();
    CHECK(!has_event(b, 0s));
}

TEST_CASE("a forked child serves RDMA while it sleeps, until it is killed", "[driver]") {
    Node a;
    std::optional<Child> child(std::in_place, a, sleep_on);
    a.write(a.buffer(20'000), child->memory());
    REQUIRE(a.status() == 0);
    REQUIRE(a.read(a.buffer(20'000, 20'000), child->memory()) == 0);
    REQUIRE(a.status() == 0);
    CHECK(same(a.buffer(20'000), a.buffer(20'000, 20'000)));

    REQUIRE(a.send({a.buffer(8)}) == 0);
    CHECK(a.quiet());
    child.reset();
    CHECK(a.poll(1s).value_or(Outcome{}).status == 9);
}

TEST_CASE("a send succeeds although its receiver exits at once", "[driver]") {
    for (int round = 0; round < 20; ++round) {
        Node a;
        const Child child(a, [](Node& node) {
            node.receive({node.buffer(8)});
            node.next();
        });
        REQUIRE(a.send({a.buffer(8)}) == 0);
        CHECK(a.status() == 0);
    }
}

TEST_CASE("a child does not keep its parent's queue pair alive", "[driver]") {
    auto [a, b] = Pair();
    const Child child(b, sleep_on);
    b.qp.reset();
    REQUIRE(a.send({a.buffer(8)}) == 0);
    CHECK(a.poll(1s).value_or(Outcome{}).status == 9);
}

TEST_CASE("an idle device seldom wakes, and takes little CPU", "[driver]") {
    const auto sleeps = [] {
        rusage usage{};
        ::getrusage(RUSAGE_SELF, &usage);
        return usage.ru_nvcsw;
    };
    const Pair pair;
    std::this_thread::sleep_for(200ms);
    const std::clock_t before = std::clock();
    const long sleeps_before = sleeps();
    const srd::Time start = srd::Clock::now();
    std::this_thread::sleep_for(300ms);
    CHECK(sleeps() - sleeps_before < (srd::Clock::now() - start) / 5ms);
    CHECK(std::clock() - before < CLOCKS_PER_SEC * 30 / 1000);
}

TEST_CASE("silence gives 13 from a peer that once answered, and else 15", "[.timeout]") {
    Node a, stranger;
    const Child child(a, sleep_on);
    REQUIRE((a.read(a.buffer(8), child.memory()) == 0 && a.status() == 0));
    child.stop();
    stranger.aim_at(a.destination);
    REQUIRE(stranger.send({stranger.buffer(8)}) == 0);
    for (int attempt = 0; attempt < 2; ++attempt) {
        REQUIRE(a.send({a.buffer(8)}) == 0);
        CHECK(a.status() == 13);
    }
    CHECK(stranger.status() == 15);
}

TEST_CASE("sends overtake each other", "[.reordered]") {
    auto [a, b] = Pair();
    for (unsigned id = 0; id < a.setup.depth; ++id) REQUIRE(b.receive({b.buffer(100)}) == 0);
    for (unsigned id = 0; id < a.setup.depth; ++id) REQUIRE(a.send({a.buffer(id)}) == 0);
    std::vector<std::uint32_t> lengths(a.setup.depth);
    for (std::uint32_t& length : lengths) length = b.next().length;
    CHECK(!std::is_sorted(lengths.begin(), lengths.end()));
}

TEST_CASE("the second request of each queue pair has status 42 and does nothing", "[.forced]") {
    for (int round = 0; round < 2; ++round) {
        auto [a, b] = Pair();
        for (const std::uint32_t status : {0, 42, 0}) {
            REQUIRE((b.receive({b.buffer(8)}) == 0 && a.send({a.buffer(8)}) == 0));
            CHECK(a.status() == status);
            CHECK(b.quiet() == (status != 0));
        }
    }
}

TEST_CASE("the first RDMA request has status 14", "[.forced-rdma]") {
    auto [a, b] = Pair();
    REQUIRE((b.receive({b.buffer(8)}) == 0 && a.send({a.buffer(8)}) == 0));
    CHECK(a.status() == 0);
    for (const std::uint32_t status : {14, 0}) {
        REQUIRE(a.read(a.buffer(8, 8), b.buffer(8, 8)) == 0);
        CHECK(a.status() == status);
        CHECK(same(a.buffer(8, 8), b.buffer(8, 8)) == (status == 0));
    }
}

TEST_CASE("a device without RDMA", "[.no-rdma]") {
    auto [a, b] = Pair({.access = IBV_ACCESS_LOCAL_WRITE}, {.access = IBV_ACCESS_LOCAL_WRITE});
    efadv_device_attr device{};
    REQUIRE(efadv_query_device(a.context.get(), &device, sizeof device) == 0);
    CHECK(!(device.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ));
    CHECK(refusal(a.make_region(a.memory, IBV_ACCESS_REMOTE_READ)) == EOPNOTSUPP);
    a.write(a.buffer(8), b.buffer(8));
    CHECK(a.status() == 3);
    REQUIRE((b.receive({b.buffer(8)}) == 0 && a.send({a.buffer(8)}) == 0));
    CHECK(a.status() == 0);
}

TEST_CASE("a device that only reads", "[.read-only]") {
    const Setup setup{.access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ};
    auto [a, b] = Pair(setup, setup);
    CHECK(refusal(a.make_region(a.memory, all_access)) == EOPNOTSUPP);
    a.write(a.buffer(8), b.buffer(8));
    CHECK(a.status() == 3);
    REQUIRE(a.read(a.buffer(8), b.buffer(8)) == 0);
    CHECK(a.status() == 0);
}

TEST_CASE("each device has its own GID", "[.two-devices]") {
    auto [a, b] = Pair({.device = 0}, {.device = 1});
    REQUIRE(a.read(a.buffer(8), b.buffer(8)) == 0);
    CHECK(a.status() == 0);
    b.aim_at(b.name());
    REQUIRE(a.read(a.buffer(8), b.buffer(8)) == 0);
    CHECK(a.status() == 14);
    a.aim_at({a.name().gid, b.name().qpn, b.name().qkey});
    REQUIRE(a.send({a.buffer(8)}) == 0);
    CHECK(a.status() == 9);
}

TEST_CASE("limits of two hold across contexts", "[.limits]") {
    auto [a, b] = Pair();
    CHECK(refusal(a.make_qp()) == ENOMEM);
    CHECK(refusal(a.make_region(a.memory, 0)) == ENOMEM);
    ibv_gid other = a.name().gid;
    other.raw[8] ^= 1;
    CHECK(refusal(a.make_handle(other)) == ENOMEM);
    CHECK(refusal(a.make_handle(b.name().gid)) == 0);
    b.qp.reset();
    CHECK(refusal(a.make_qp()) == 0);
}

TEST_CASE("two polling processes on a core each move 50 MB/s", "[.speed]") {
    constexpr std::size_t size = 1 << 20;
    constexpr int reads = 100, round_trips = 2000;
    const auto echo = [](Node& node) {
        for (node.receive({node.buffer(8)});;) {
            if (node.next().length > 0) node.receive({node.buffer(8)}), node.send({node.buffer(8)});
        }
    };
    // Each device's thread starts with its process's affinity.
    pin_to(0);
    Node a({.memory = size});
    pin_to(1);
    const Child child(a, echo, {.memory = size});
    pin_to(0);

    const auto seconds_for = [](int count, auto step) {
        const srd::Time start = srd::Clock::now();
        for (int done = 0; done < count; ++done) REQUIRE(step() == 0);
        return std::chrono::duration<double>(srd::Clock::now() - start).count() / count;
    };
    const double round_trip = seconds_for(round_trips, [&] {
        const int refused = a.receive({a.buffer(8)}) + a.send({a.buffer(8)});
        return refused + a.status() + a.status();
    });
    const double read = seconds_for(reads, [&] {
        const int refused = a.read(a.buffer(size), child.memory());
        return refused + a.status();
    });
    std::printf("%.0f us one way, %.0f MB/s\n", round_trip / 2 * 1e6, size / read / 1e6);
    CHECK(size / read >= 50e6);
}
