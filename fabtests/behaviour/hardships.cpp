// Processes that are confined, or run out of things.
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <thread>

#include "faults.hpp"

namespace {

// A system call that an older kernel lacks, or that a container's profile refuses.
struct Refusal {
    const char* name;
    uint32_t call;
    uint32_t error = ENOSYS;
    // It is refused only where that argument has this value, if there is one.
    uint32_t argument = 0;
    std::optional<uint32_t> value;
};

// For every thread.
void forbid(const Refusal& refusal) {
    sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, refusal.call, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, uint32_t{offsetof(seccomp_data, args)} + 8 * refusal.argument),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, refusal.value.value_or(0), 0, refusal.value.has_value()),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | refusal.error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const sock_fprog filter{std::size(rules), rules};
    require_system(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
    require_system(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter),
                   "seccomp");
}

void forbid_cross_memory_attach() {
    for (const uint32_t call : {SYS_process_vm_readv, SYS_process_vm_writev}) forbid({"", call, EPERM});
}

// Returns in a grandchild, which dies with the caller.
void enter_pid_namespace() {
    if (unshare(CLONE_NEWPID) != 0) {
        const std::string user = std::to_string(geteuid());
        require_system(unshare(CLONE_NEWUSER | CLONE_NEWPID), "unshare");
        std::ofstream("/proc/self/uid_map") << user + " " + user + " 1";
    }
    if (const pid_t first = fork(); first != 0) _exit(waitpid(first, nullptr, 0) != first);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void become_nobody() {
    query(hints_for());  // That user may not be able to read the provider.
    require_system(setuid(65534), "setuid");
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void drop_capabilities() {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3};
    const __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3]{};
    require_system(syscall(SYS_capset, &header, none), "capset");
}

// Returns the limit that it replaces.
rlim_t set_limit(decltype(RLIMIT_AS) resource, rlim_t value) {
    rlimit limit{};
    getrlimit(resource, &limit);
    std::swap(limit.rlim_cur, value);
    require_system(setrlimit(resource, &limit), "setrlimit");
    return value;
}

constexpr int descriptor_limit = 128;
std::vector<int> hoard;  // Of a child.

void free_descriptors(size_t count) {
    for (; count > 0 && !hoard.empty(); --count, hoard.pop_back()) close(hoard.back());
}

void hoard_descriptors() {
    set_limit(RLIMIT_NOFILE, descriptor_limit);
    for (int copy = dup(STDOUT_FILENO); copy >= 0; copy = dup(STDOUT_FILENO)) hoard.push_back(copy);
}

// Until free_descriptors(), this user has more descriptors in flight than the kernel allows.
void clog_descriptor_passing() {
    set_limit(RLIMIT_NOFILE, descriptor_limit);
    hoard.resize(2);
    require_system(socketpair(AF_UNIX, SOCK_DGRAM, 0, hoard.data()), "socketpair");
    const std::vector<int> copies(descriptor_limit + 2, STDOUT_FILENO);
    Buffer control(CMSG_SPACE(copies.size() * sizeof(int)));
    const cmsghdr header{.cmsg_len = control.size(), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(control.data(), &header, sizeof header);
    memcpy(control.data() + CMSG_LEN(0), copies.data(), copies.size() * sizeof(int));
    const msghdr message{.msg_control = control.data(), .msg_controllen = control.size()};
    if (sendmsg(hoard[0], &message, 0) < 0 && errno != ETOOMANYREFS) fail("cannot pass descriptors");
}

// The kernel rounds these up to room for a datagram or two.
void shrink_socket_buffers() {
    for (int descriptor = 0; descriptor < 1024; ++descriptor) {
        int protocol = 0;
        socklen_t size = sizeof protocol;
        getsockopt(descriptor, SOL_SOCKET, SO_PROTOCOL, &protocol, &size);
        if (protocol != IPPROTO_UDP) continue;
        const int least = 1;
        for (const int buffer : {SO_RCVBUF, SO_SNDBUF})
            setsockopt(descriptor, SOL_SOCKET, buffer, &least, sizeof least);
    }
}

}  // namespace

TEST_CASE("large transfers go on when cross-memory attach is refused", "[hardship]") {
    if (!allowed(forbid_cross_memory_attach)) SKIP_BECAUSE("seccomp filters are refused");
    const bool from_the_start = GENERATE(true, false);
    Process peer;
    Node node;
    const fi_addr_t address = peer.connect(node);
    if (!from_the_start) check_traffic(node, peer, address);
    peer.run([](Child&) { forbid_cross_memory_attach(); });
    const uint64_t copies = peer.stat("shm_single_copies");
    check_traffic(node, peer, address);
    CHECK(peer.stat("shm_single_copies") == copies);
    check_device(node, over_shm());
}

TEST_CASE("a job works with each optional system call refused", "[hardship]") {
    if (!allowed(forbid_cross_memory_attach)) SKIP_BECAUSE("seccomp filters are refused");
    const Refusal refusal = GENERATE(values<Refusal>({
        {"pidfd_open", 434},
        {"pidfd_send_signal", 424},
        {"membarrier", SYS_membarrier},
        {"memfd_create", SYS_memfd_create},
        {"process_vm_readv", SYS_process_vm_readv},
        {"process_vm_writev", SYS_process_vm_writev},
        {"madvise", SYS_madvise, EINVAL},
        {"ioctl", SYS_ioctl, EPERM},
        {"UDP offloads", SYS_setsockopt, ENOPROTOOPT, 1, IPPROTO_UDP},
        {"IPv6", SYS_socket, EAFNOSUPPORT, 0, AF_INET6},
        {"Unix sockets", SYS_socket, EAFNOSUPPORT, 0, AF_UNIX},
    }));
    CAPTURE(refusal.name);
    if (over_efa() && (refusal.call == SYS_memfd_create || refusal.value == AF_UNIX))
        SKIP_BECAUSE("efasim itself needs memfd_create and Unix sockets");
    // A fresh program, since this one has found out what the kernel has.
    CHECK(reap(spawn([&] {
              forbid(refusal);
              execute({"/proc/self/exe", "[confined]"});
          })) == 0);
}

TEST_CASE("what a confined job does", "[hardship][confined]") {
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    for (int round = 0; round < 2; ++round) check_traffic(node, peer, remote.peer);
    for (uint64_t count = 0, fetched = 0; count < 600; ++count) {
        node.fetch_add(fetched, remote);
        node.done(&fetched);
    }
    std::thread([&] { node.stat("atomics"); }).join();  // which takes the lock's bias away
    CHECK(node.stat("shm_packets_sent") + node.stat(packets_sent()) > 600);
    peer.kill();
    CHECK(peer_left(try_write(node, remote, small)));
}

TEST_CASE("peers in different PID namespaces share memory, and see each other die", "[hardship]") {
    if (!allowed(enter_pid_namespace)) SKIP_BECAUSE("PID namespaces are refused");
    Process peer(enter_pid_namespace, {});
    Node node;
    REQUIRE(peer.run([](Child&) { return getpid(); }) == 1);
    const fi_addr_t address = peer.connect(node);
    check_traffic(node, peer, address);
    check_device(node, over_shm());

    Buffer out(large);
    node.send(out, address);
    peer.kill();
    CHECK(peer_left(node.result(&out)));
}

TEST_CASE("another user gets no shared memory, and is reached over the network", "[hardship]") {
    if (geteuid() != 0 || !allowed(become_nobody)) SKIP_BECAUSE("only root can become another user");
    Process peer(become_nobody, {});
    Node node;
    check_traffic(node, peer, peer.connect(node));
    check_device(node, false);
    CHECK(peer.stat("shm_packets_sent") == 0);
}

TEST_CASE("a process that is short of descriptors loses no message, and recovers", "[hardship]") {
    const size_t left = GENERATE(0, 1, 2, 3, 4);
    const bool it_connects = GENERATE(false, true);
    CAPTURE(left, it_connects);
    Process poor, rich;
    poor.run([=, name = rich.name()](Child& child) {
        child.parent = child.node.insert(name);
        hoard_descriptors();
        free_descriptors(left);
    });
    rich.run([name = poor.name()](Child& child) { child.parent = child.node.insert(name); });

    // The acceptor sends before the connector has heard from it.
    Process& connector = it_connects ? poor : rich;
    Process& acceptor = it_connects ? rich : poor;
    const auto send = [](Child& child) { child.node.send(child.message = pattern(small), child.parent); };
    acceptor.stop();
    connector.run(send);
    connector.stop();
    acceptor.resume();
    settle();
    acceptor.run(send);
    connector.resume();
    for (Process* process : {&poor, &rich}) {
        CHECK(process->run([](Child& child) {
            Buffer in(small);
            child.node.receive(in);
            child.node.done(&in);
            child.node.done(&child.message);
            return in == child.message;
        }));
    }

    poor.run([](Child&) { free_descriptors(hoard.size()); });
    Node later;
    poor.connect(later);
    check_device(later, over_shm());
}

TEST_CASE("a greeting waits while its user has too many descriptors in flight", "[hardship]") {
    const bool it_connects = GENERATE(false, true);
    Process peer(drop_capabilities, {});
    Node node;
    peer.learn(node);
    peer.run([](Child&) { clog_descriptor_passing(); });
    Buffer out(small);
    if (it_connects) {
        peer.run([](Child& child) { child.node.send(child.message = Buffer(small), child.parent, 1); });
    } else {
        node.send(out, node.insert(peer.name()), 1);
    }
    settle();
    peer.run([](Child&) { free_descriptors(hoard.size()); });
    check_traffic(node, peer, node.insert(peer.name()));
    check_device(node, over_shm());
}

TEST_CASE("a process that runs out of memory says so, holds its senders back, and loses nothing",
          "[hardship]") {
    if (over_efa()) SKIP_BECAUSE("efasim's device shares the heap, and cannot always do without");
    constexpr size_t size = 64 * KiB, count = 2048;  // More than the allocator has in reserve.
    constexpr Duration timeout = 500ms;
    const Setting budget("FI_SRD_UNEXPECTED_BYTES", "1GiB"),
        brief("FI_SRD_TIMEOUT_MS", std::to_string(timeout.count()));
    const SharedMemory shared(sizeof(std::atomic<int>));
    enum Phase { plenty, short_of_memory, sent };
    auto* phase = new (shared.data()) std::atomic<Phase>(plenty);
    Process peer;
    Node node, stranger;
    const fi_addr_t address = peer.connect(node);
    peer.start([=](Child& child) {
        const rlim_t before = set_limit(RLIMIT_AS, memory_of(getpid(), "VmSize"));
        for (*phase = short_of_memory; *phase != sent;) std::this_thread::sleep_for(1ms);
        ssize_t result = 0;
        for (size_t i = 0; i < 1'000'000 && result == 0; ++i)
            result = fi_recv(child.node.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr);
        set_limit(RLIMIT_AS, before);
        return result == -FI_ENOMEM;
    });
    until([&] { return *phase == short_of_memory; });

    // Its peers are held back, for longer than their timeout.
    Buffer out = pattern(size);
    size_t accepted = 0;
    for (bool waits = false; accepted < count && !waits; ++accepted) {
        node.send(out, address, 1);
        const auto deadline = Clock::now() + 3 * timeout;
        until([&] { return node.finished(&out) || Clock::now() > deadline; });
        waits = !node.finished(&out);
        if (!waits) node.done(&out);
    }
    CHECK(accepted < count);
    stranger.send(out, stranger.insert(peer.name()), 2, FI_DELIVERY_COMPLETE);
    settle();
    *phase = sent;
    CHECK(peer.finish());
    CHECK(stranger.result(&out) == succeeded);
    CHECK(node.result(&out) == succeeded);

    CHECK(peer.run([=](Child& child) {
        const Buffer expected = pattern(size);
        for (size_t i = 0; i < accepted; ++i) {
            Buffer in(size);
            child.node.receive(in, 1);
            child.node.done(&in);
            if (in != expected) return false;
        }
        return true;
    }));
    check_traffic(node, peer, address);
}

TEST_CASE("traffic gets through socket buffers that hold next to nothing", "[hardship]") {
    if (over_efa()) SKIP_BECAUSE("EFA has no sockets");
    Process peer;
    Node node;
    const fi_addr_t address = peer.connect(node);
    peer.run([](Child&) { shrink_socket_buffers(); });
    shrink_socket_buffers();
    check_traffic(node, peer, address);
    if (!over_shm()) CHECK(node.stat("udp_resends") > 0);
}
