// What happens to processes in a job: they come and go in mid-transfer, are confined, run out of things, and
// have their network changed under them. errors.cpp has those that are killed or stopped.
#include <fcntl.h>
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
#include <cstring>
#include <fstream>
#include <thread>

#include "harness/harness.hpp"

namespace {

bool peer_left(const Completion& entry) {
    UNSCOPED_INFO(entry);
    return entry.prov_errno == FI_SRD_STATUS_NO_DESTINATION || entry.prov_errno == FI_SRD_STATUS_REMOTE_ABORT;
}

void require_system(long result, const char* call, Where where = {}) {
    if (result < 0) fail(std::string(call) + ": " + strerror(errno), where);
}

bool allowed(const std::function<void()>& action) {
    return reap(spawn([&] {
               close(STDERR_FILENO);
               action();
           })) == 0;
}

// Messages of each way of travelling, to a peer and from it. Both sides make one, and finish it.
class Exchange {
public:
    Exchange(Node& node, fi_addr_t peer, size_t count = 12) : node_(node) {
        for (size_t i = 0; i < count; ++i) {
            const size_t size = std::array{small, large, medium}[i % 3];
            node.receive(in_.emplace_back(size), 0, peer);
            node.send(out_.emplace_back(pattern(size, i)), peer);
        }
    }

    bool finish(Where where = {}) {
        for (Buffer& buffer : in_) node_.done(&buffer, where);
        for (Buffer& buffer : out_) node_.done(&buffer, where);
        return in_ == out_;
    }

private:
    Node& node_;
    std::deque<Buffer> in_, out_;
};

// Messages both ways, then RMA. `meanwhile` runs when the messages have been posted here.
void check_traffic(
    Node& node, Process& peer, fi_addr_t address, const std::function<void()>& meanwhile = [] {}) {
    peer.start([](Child& child) { return Exchange(child.node, child.parent).finish(); });
    Exchange exchange(node, address);
    meanwhile();
    CHECK(exchange.finish());
    CHECK(peer.finish());

    Buffer out = pattern(large, 5), in(large);
    node.write(out, peer.memory(address));
    node.done(&out);
    node.read(in, peer.memory(address));
    node.done(&in);
    CHECK(in == out);
}

void check_device(const Node& node, bool shared_memory) {
    CHECK((node.stat("shm_packets_sent") > 0) == shared_memory);
    CHECK((node.stat(packets_sent()) > 0) != shared_memory);
}

// As a container's profile may, for every thread.
void forbid_cross_memory_attach() {
    sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    const sock_fprog filter{std::size(rules), rules};
    require_system(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
    require_system(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter),
                   "seccomp");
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

void shell(const std::string& command) {
    if (system(("PATH=$PATH:/usr/sbin:/sbin; " + command).c_str()) != 0) fail("this failed: " + command);
}

std::string at_host_of(pid_t pid) { return "nsenter --net=/proc/" + std::to_string(pid) + "/ns/net "; }

// For a scope, this thread and a child are two hosts with a veth pair between them and nothing else.
class TwoHosts {
    struct Namespace {
        Namespace() { require_system(unshare(CLONE_NEWNET), "unshare"); }
        Namespace(const Namespace&) = delete;
        ~Namespace() {
            setns(original, CLONE_NEWNET);
            close(original);
        }
        int original = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    };

    // Without segmentation offload, since veth would pass a whole batch as one packet.
    void configure(int host) const {
        const std::string number = std::to_string(host);
        shell("ip address add " + (ipv6_ ? "fd00::" + number + "/64 nodad" : "192.0.2." + number + "/24") +
              " dev wire && ethtool -K wire tx-udp-segmentation off >/dev/null && ip link set wire mtu 9000 "
              "up");
    }

    void become_second_host() const {
        require_system(unshare(CLONE_NEWNET), "unshare");
        shell("ip link add wire type veth peer name wire netns " + std::to_string(getppid()));
        shell(at_host_of(getppid()) + "ip link set wire up");
        configure(2);
        await_carrier();
    }

    static void await_carrier() {
        until(
            [] { return system("PATH=$PATH:/usr/sbin:/sbin; ip link show wire | grep -q 'state UP'") == 0; });
    }

    bool ipv6_;
    Namespace namespace_;
    Setting interface_{"FI_SRD_IFACE", ipv6_ ? "fd00::/64" : "192.0.2.0/24"};

public:
    static bool possible() {
        return allowed([] { Namespace(); });
    }

    explicit TwoHosts(bool ipv6) : ipv6_(ipv6) {
        configure(1);
        await_carrier();
        node.emplace();
    }

    Process peer{[this] { become_second_host(); }, {}};
    std::optional<Node> node;
};

}  // namespace

TEST_CASE("when a peer closes with traffic in flight, each operation ends, and none ends wrongly",
          "[faults]") {
    const size_t taken_first = GENERATE(0, 1, 7);
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    peer.start([=](Child& child) {
        std::deque<Buffer> in(8, Buffer(large));
        child.message = pattern(large, 1);
        for (Buffer& buffer : in) {
            child.node.receive(buffer);
            child.node.send(child.message, child.parent);
        }
        for (size_t i = 0; i < taken_first; ++i) child.node.done(&in[i]);
        OK(child.node.ep.close());
        child.message.scribble();
        for (Buffer& buffer : in) buffer.scribble();
        const Buffer memory = child.memory;
        settle();
        return child.memory == memory && std::count(in.begin(), in.end(), child.message) == std::ssize(in);
    });
    std::deque<Buffer> in(8, Buffer(large)), out(16, pattern(large, 2));
    for (size_t i = 0; i < in.size(); ++i) {
        node.receive(in[i]);
        node.send(out[2 * i], remote.peer);
        node.write(out[2 * i + 1], remote);
    }
    CHECK(peer.finish());  // Nothing touched its buffers after the close.

    for (Buffer& buffer : out) {
        const Completion entry = node.result(&buffer);
        CHECK((entry.err == 0 || peer_left(entry)));
    }
    for (Buffer& buffer : in) {
        fi_cancel(node.ep.id(), &buffer);
        const Completion entry = node.result(&buffer);
        CHECK((entry.err == 0 ? buffer == pattern(large, 1) : entry.err == FI_ECANCELED || peer_left(entry)));
    }
}

TEST_CASE("transfers survive the removal and reinsertion of their peer's address", "[faults][av]") {
    Process peer;
    Node node, bystander;
    fi_addr_t address = peer.connect(node);
    const bool index_is_reused = GENERATE(false, true);
    peer.stop();
    std::deque<Buffer> out;
    for (const size_t size : {large, small, medium, large, small}) {
        node.send(out.emplace_back(pattern(size, out.size())), address);
        OK(fi_av_remove(node.av, &address, 1, 0));
        if (index_is_reused && out.size() == 1) CHECK(works(node, node.insert(bystander), bystander));
        address = node.insert(peer.name());
    }
    peer.resume();
    CHECK(peer.run([name = node.name()](Child& child) {
        size_t seed = 0;
        for (const size_t size : {large, small, medium, large, small}) {
            Buffer in(size);
            child.node.receive(in);
            OK(fi_av_remove(child.node.av, &child.parent, 1, 0));
            Node::poll_all();
            child.parent = child.node.insert(name);
            child.node.done(&in);
            if (in != pattern(size, seed++)) return false;
        }
        return true;
    }));
    for (Buffer& buffer : out) CHECK(node.result(&buffer) == succeeded);
    CHECK(bystander.quiet());
    check_traffic(node, peer, address);
}

TEST_CASE("what was meant for a process does not reach its successor", "[faults]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const std::string service = free_service();
    const Options named{.host = "127.0.0.1", .service = service.c_str()};
    Process first(named);
    Node node;
    const Remote old = first.memory(first.connect(node));
    first.stop();
    Buffer message = pattern(large), written = pattern(small);
    node.send(message, old.peer);
    first.kill();
    Process second(named);

    CHECK(peer_left(node.result(&message)));
    node.write(written, second.memory(old.peer));
    CHECK(peer_left(node.result(&written)));
    CHECK(second.untouched());
    CHECK(second.stat("messages_received") == 0);
    check_traffic(node, second, second.connect(node));
}

TEST_CASE("messages wait for a named peer to start, and for it to start again", "[faults]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const std::string service = free_service();
    Node node;
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    REQUIRE(fi_av_insertsvc(node.av, "127.0.0.1", service.c_str(), &address, 0, nullptr) == 1);
    for (int life = 0; life < 2; ++life) {
        Buffer out = pattern(large, life), unwanted(large);
        node.send(out, address);
        CHECK(node.quiet());
        {
            Node late({.host = "127.0.0.1", .service = service.c_str()});
            Buffer in(large);
            late.receive(in);
            late.done(&in);
            CHECK(in == out);
            CHECK(node.result(&out) == succeeded);
            node.send(unwanted, address);
        }
        CHECK(peer_left(node.result(&unwanted)));
    }
}

TEST_CASE("fork and system do no harm to a stream of transfers", "[faults]") {
    Process peer;
    Node node;
    check_traffic(node, peer, peer.connect(node), [] {
        for (int i = 0; i < 3; ++i) {
            Node::poll_all();
            CHECK(system("exit 0") == 0);
            CHECK(reap(spawn([] { exit(0); })) == 0);
        }
    });
}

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

TEST_CASE("a process that runs out of memory says so, keeps what it accepted, and recovers", "[hardship]") {
    constexpr size_t size = 64 * KiB, count = 2048;  // More than the allocator has in reserve.
    const Setting budget("FI_SRD_UNEXPECTED_BYTES", "1GiB");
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

    Buffer out = pattern(size);
    size_t accepted = 0;
    for (; accepted < count; ++accepted) {
        node.send(out, address, 1, FI_DELIVERY_COMPLETE);
        if (const Completion entry = node.result(&out); entry.err) {
            CHECK(peer_left(entry));
            break;
        }
    }
    CHECK(accepted < count);
    stranger.send(out, stranger.insert(peer.name()), 2, FI_DELIVERY_COMPLETE);
    stranger.result(&out);  // It may fail, but it must end.
    *phase = sent;
    CHECK(peer.finish());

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
    Process peer;
    Node node;
    const fi_addr_t address = peer.connect(node);
    peer.run([](Child&) { shrink_socket_buffers(); });
    shrink_socket_buffers();
    check_traffic(node, peer, address);
    if (!over_shm()) CHECK(node.stat("udp_resends") > 0);
}

TEST_CASE("transfers between hosts follow the path's MTU, over IPv4 and IPv6", "[hardship][hosts]") {
    if (!TwoHosts::possible()) SKIP_BECAUSE("only root can make network namespaces");
    const bool ipv6 = GENERATE(false, true);
    CAPTURE(ipv6);
    TwoHosts hosts(ipv6);
    Node& node = *hosts.node;
    const fi_addr_t address = hosts.peer.connect(node);
    check_traffic(node, hosts.peer, address);
    check_device(node, false);

    // The peer is stopped meanwhile, so the change falls between a large message's announcement and its
    // bytes.
    const auto check_across = [&](const std::string& change) {
        hosts.peer.stop();
        check_traffic(node, hosts.peer, address, [&] {
            shell(change);
            shell(at_host_of(hosts.peer.pid()) + change);
            hosts.peer.resume();
        });
    };
    SECTION("it shrinks and grows again") {
        check_across("ip link set wire mtu 1280");
        check_across("ip link set wire mtu 9000");
    }
    SECTION("it shrinks, and nothing says so") {
        check_across(
            "nft 'add table inet hole; add chain inet hole in { type filter hook prerouting "
            "priority -500; }; add rule inet hole in meta length > 1400 drop'");
        CHECK(node.stat("udp_resends") > 0);
    }
}
