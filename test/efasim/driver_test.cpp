// Commands, events and processes, and the launcher's options. meson.build gives each hidden tag its options.
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>

#include "child.hpp"

using namespace efasim;
using namespace efasim::test;

namespace {

bool has_event(const Node& node, srd::Duration patience) {
    pollfd channel{node.channel->fd, POLLIN};
    srd::wait_for({&channel, 1}, srd::Clock::now() + patience);
    return channel.revents != 0;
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
        if (round % 2 == 1) REQUIRE(ibv_req_notify_cq(queue, 0) == 0);  // before the poll, as perftest does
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

TEST_CASE("a queue raises no event unless it is armed, however it is polled", "[driver]") {
    const bool armed_once = GENERATE(true, false);
    // Polls often find the device in this thread's hands.
    const Node other;
    const std::jthread rival([&](const std::stop_token& stop) {
        for (ibv_port_attr port{}; !stop.stop_requested();) ibv_query_port(other.context.get(), 1, &port);
    });
    for (int round = 0; round < 20; ++round) {
        auto [a, b] = Pair();
        ibv_cq* queue = ibv_cq_ex_to_cq(b.cq.get());
        void* context = nullptr;
        if (armed_once) REQUIRE(ibv_req_notify_cq(queue, 0) == 0);
        for (const bool armed : {armed_once, false, false}) {
            REQUIRE(b.receive({b.buffer(8)}) + a.send({a.buffer(8)}) + a.status() == 0);
            REQUIRE(has_event(b, armed ? 5s : 20ms) == armed);
            if (armed && ibv_get_cq_event(b.channel.get(), &queue, &context) == 0)
                ibv_ack_cq_events(queue, 1);
            REQUIRE(b.status() == 0);
        }
    }
}

TEST_CASE("numbers and keys come again at once, and a send reaches whoever has the number", "[driver]") {
    Node a;
    for (int round = 0; round < 20; ++round) {
        const std::uint32_t previous = a.destination.qpn;
        Node b;
        a.aim_at(b.name());
        REQUIRE((round == 0 || b.name().qpn == previous));
        REQUIRE(b.receive({b.buffer(8)}) + a.send({a.buffer(8)}) == 0);
        REQUIRE(a.status() + b.status() == 0);
    }
    const std::uint32_t key = a.make_region(a.memory, 0)->lkey;
    CHECK(a.make_region(a.memory, all_access)->rkey == key);
}

TEST_CASE("registration obeys ulimit -l", "[driver]") {
    Node a;
    const Child child(a, [](Node& node) {
        const rlimit limit{node.memory.size() * 3, node.memory.size() * 3};
        if (::geteuid() == 0 && ::seteuid(1) != 0) return;  // which drops the capability to lock more
        ::setrlimit(RLIMIT_MEMLOCK, &limit);
        const Handle<ibv_mr> second = node.make_region(node.memory, 0);
        if (second && refusal(node.make_region(node.memory, 0)) == ENOMEM) node.send({node.buffer(8)});
        sleep_on(node);
    });
    REQUIRE(a.receive({a.buffer(8)}) == 0);
    CHECK(a.status() == 0);
}

TEST_CASE("the device counts what would cost time on hardware", "[driver]") {
    auto [a, b] = Pair();
    const auto mark =
        reinterpret_cast<void (*)(const void*, std::size_t)>(::dlsym(RTLD_DEFAULT, "efasim_mark_buffer"));
    mark(a.memory.data(), a.memory.size());
    const std::array names{"commands", "registrations", "doorbells", "packets", "bytes", "copied_bytes"};
    std::array<std::uint64_t, names.size()> counts{};
    std::ranges::transform(names, counts.begin(), count_of);

    a.make_region(a.memory, 0).reset();
    REQUIRE(b.receive({b.buffer(100)}) + a.send({a.buffer(100)}) + a.status() == 0);
    REQUIRE(a.read(a.buffer(20'000), b.buffer(20'000)) + a.status() == 0);
    for (std::size_t index = 0; index < names.size(); ++index)
        counts[index] = count_of(names[index]) - counts[index];
    CHECK(counts == decltype(counts){2, 1, 3, 1 + 3, 20'100, 20'100});
}

TEST_CASE("a completion counter counts the operations that it is attached to", "[driver]") {
    auto [a, b] = Pair();
    // libefa 44 has no calls for these.
    const auto attribute = [](std::uint16_t id, std::uint64_t data, std::uint16_t length = 0) {
        return ib_uverbs_attr{.attr_id = id, .len = length, .data = data};
    };
    const auto invoke = [&a = a](std::uint32_t number, const std::vector<ib_uverbs_attr>& attributes,
                                 std::uint64_t& first) {
        alignas(ib_uverbs_ioctl_hdr) std::byte bytes[256]{};
        auto* const header = reinterpret_cast<ib_uverbs_ioctl_hdr*>(bytes);
        header->length =
            static_cast<std::uint16_t>(sizeof *header + attributes.size() * sizeof(ib_uverbs_attr));
        header->object_id = number >> 16 & 0xff;
        header->method_id = number & 0xffff;
        header->num_attrs = static_cast<std::uint16_t>(attributes.size());
        std::ranges::copy(attributes, header->attrs);
        const int error = ::ioctl(a.context->cmd_fd, RDMA_VERBS_IOCTL, header) == 0 ? 0 : errno;
        first = header->attrs[0].data;
        return error;
    };
    std::uint64_t words[2]{9, 9}, counter = 0, unused = 0;
    const method::Location places[]{{1, 0, 0, address_of(&words[0]), 8}, {1, 0, 0, address_of(&words[1]), 8}};
    REQUIRE(invoke(method::create_counter,
                   {attribute(0, 0), attribute(method::of_driver, address_of(&places[0]), sizeof *places),
                    attribute(method::of_driver + 1, address_of(&places[1]), sizeof *places)},
                   counter) == 0);
    const auto attach_to_reads = [&a = a, &attribute, &invoke, &counter, &unused] {
        return invoke(method::attach_counter,
                      {attribute(0, a.qp->handle), attribute(1, counter), attribute(2, 0x4, 4)}, unused);
    };
    CHECK(attach_to_reads() == EINVAL);
    REQUIRE(a.move_to(IBV_QPS_RESET) + attach_to_reads() == 0);
    CHECK(attach_to_reads() == EBUSY);
    REQUIRE(a.move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) == 0);
    REQUIRE(a.move_to(IBV_QPS_RTR) == 0);
    REQUIRE(a.move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN) == 0);

    REQUIRE(b.receive({b.buffer(8)}) + a.send({a.buffer(8)}) + a.status() == 0);
    for (const std::size_t offset : {0, 8, 1 << 20})
        REQUIRE((a.read(a.buffer(8), b.buffer(8, offset)) == 0 && a.poll(5s)));
    CHECK((words[0] == 2 && words[1] == 1));
    CHECK(invoke(method::destroy_counter, {attribute(0, counter)}, unused) == EBUSY);
    CHECK(invoke(method::query_region,
                 {attribute(method::of_driver, a.region->handle),
                  attribute(method::of_driver + 1, address_of(&words[0]), 2)},
                 unused) == 0);
    CHECK(words[0] == 0);
    CHECK(invoke(method::query_port_speed, {attribute(0, 1, 8), attribute(1, address_of(&words[0]), 8)},
                 unused) == 0);
    CHECK(words[0] == 1000);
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

TEST_CASE("a signal handler may close devices at any point of a poll", "[driver]") {
    static std::array<int, 500> devices;
    static std::atomic<std::size_t> closed;
    Node a;
    const Child child(a, [](Node& node) {
        std::signal(SIGALRM, [](int /*signal*/) {
            if (closed < devices.size()) ::close(devices[closed++]);
        });
        for (int round = 0; round < 10; ++round) {
            for (int& device : devices) device = ::open("/dev/infiniband/uverbs0", O_RDWR);
            closed = 0;
            ::ualarm(50, 50);
            while (closed < devices.size()) node.poll(0s);
            ::ualarm(0, 0);
            for (const int device : devices) {
                struct stat status {};
                if (::open("/", O_RDONLY) != device || ::fstat(device, &status) != 0 ||
                    !S_ISDIR(status.st_mode))
                    ::_exit(1);
            }
            for (const int file : devices) ::close(file);
        }
    });
    CHECK(child.succeeds_within(20s));
}

TEST_CASE("a device that a signal handler has closed takes its queue pairs with it", "[driver]") {
    static std::atomic<int> device;
    for (int round = 0; round < 20; ++round) {
        Node a;
        const Child child(a, [](Node& node) {
            const Node polled;
            device = node.context->cmd_fd;
            std::signal(SIGALRM, [](int /*signal*/) { ::close(device.exchange(-1)); });
            ::ualarm(50, 0);
            while (device >= 0) polled.poll(0s);
            sleep_on(node);
        });
        REQUIRE(a.send({a.buffer(8)}) == 0);
        REQUIRE(a.poll(2s).value_or(Outcome{}).status == 9);
    }
}

TEST_CASE("a child that has closed what it inherited keeps the files that it opens", "[driver]") {
    const Node a;
    const pid_t child = ::fork();
    if (child == 0) {
        constexpr int files = 64;
        for (int file = 3; file < files; ++file) ::close(file), ::open("/", O_RDONLY);
        const Node own;
        for (int file = 3; file < files; ++file) {
            if (!std::filesystem::is_directory("/proc/self/fd/" + std::to_string(file))) ::_exit(1);
        }
        ::_exit(0);
    }
    int status = -1;
    ::waitpid(child, &status, 0);
    CHECK(status == 0);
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

TEST_CASE("sends overtake each other", "[driver]") {
    auto [a, b] = Pair({.depth = 512}, {.depth = 512});
    for (unsigned id = 0; id < a.setup.depth; ++id) REQUIRE(b.receive({b.buffer(512)}) == 0);
    REQUIRE(a.move_to(IBV_QPS_SQD) == 0);  // so that the device finds them all at once
    for (unsigned id = 0; id < a.setup.depth; ++id) REQUIRE(a.send({a.buffer(id)}) == 0);
    REQUIRE(a.move_to(IBV_QPS_RTS) == 0);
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
    const Handle<ibv_qp> second = b.make_qp();
    a.aim_at({a.name().gid, second->qp_num, b.name().qkey});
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

TEST_CASE("a host's processes share its limits, and the dead give theirs back", "[.limits]") {
    Node a;
    std::optional<Child> child(std::in_place, a, sleep_on);
    CHECK(refusal(a.make_qp()) == ENOMEM);
    CHECK(refusal(a.make_region(a.memory, 0)) == ENOMEM);
    child.reset();
    CHECK(refusal(a.make_qp()) == 0);
    CHECK(refusal(a.make_region(a.memory, 0)) == 0);
}

TEST_CASE("commands take their time, and a list longer than a batch is sent whole", "[.slow-device]") {
    auto [a, b] = Pair();
    const srd::Time start = srd::Clock::now();
    a.make_region(a.memory, 0).reset();
    CHECK(srd::Clock::now() - start >= 4ms);

    ibv_qp_ex* const batch = ibv_qp_to_qp_ex(a.qp.get());
    ibv_wr_start(batch);
    for (int count = 0; count < 10; ++count) {
        REQUIRE(b.receive({b.buffer(8)}) == 0);
        ibv_wr_send(batch);
        ibv_wr_set_inline_data(batch, a.memory.data(), 8);
        ibv_wr_set_ud_addr(batch, a.handle.get(), a.destination.qpn, a.destination.qkey);
    }
    REQUIRE(ibv_wr_complete(batch) == 0);
    for (int count = 0; count < 10; ++count) CHECK(a.status() + b.status() == 0);
}
