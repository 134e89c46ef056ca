// What objects take from their process: they say so when it is not there, give it back, and cost each the
// same however many there are.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <climits>
#include <filesystem>
#include <fstream>
#include <thread>

#include "faults.hpp"

namespace {

const Options with_triggers{.caps = usual_caps | FI_TRIGGER, .wait = FI_WAIT_FD};

long entries_of(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

// Which is what a wait object has. Sockets come and go with the traffic.
long event_descriptors() {
    return std::ranges::count_if(std::filesystem::directory_iterator("/proc/self/fd"), [](const auto& entry) {
        std::error_code closed;
        return read_symlink(entry.path(), closed) == "anon_inode:[eventfd]";
    });
}

long heap_in_use() {
#if __GLIBC_PREREQ(2, 33)
    return static_cast<long>(mallinfo2().uordblks);
#else
    return mallinfo().uordblks;
#endif
}

// Bytes of heap for each round. A leak shows in every batch, and caches fill in the first few.
long least_growth(const std::function<void()>& round, int batch) {
    long least = LONG_MAX;
    for (int attempt = 0; attempt < 12 && least >= 16; ++attempt) {
        const long before = heap_in_use();
        for (int turn = 0; turn < batch; ++turn) round();
        least = std::min(least, (heap_in_use() - before) / batch);
    }
    return least;
}

Handle<fid_cntr> counter_of(Node& node) {
    Handle<fid_cntr> counter;
    fi_cntr_attr attr{.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_FD};
    OK(fi_cntr_open(node.domain, &attr, counter.out(), nullptr));
    return counter;
}

// One object of each kind. `attempt` makes each call that may need a resource.
struct Everything {
    using Attempt = std::function<void(const std::function<int()>&)>;

    Everything(fi_info& info, const Attempt& attempt) {
        fi_eq_attr eq_attr{.wait_obj = FI_WAIT_FD};
        fi_av_attr av_attr{};
        fi_cq_attr cq_attr{.wait_obj = FI_WAIT_FD};
        fi_cntr_attr cntr_attr{.wait_obj = FI_WAIT_FD};
        attempt([&] { return fi_fabric(info.fabric_attr, fabric.out(), nullptr); });
        attempt([&] { return fi_eq_open(fabric, &eq_attr, eq.out(), nullptr); });
        attempt([&] { return fi_domain(fabric, &info, domain.out(), nullptr); });
        attempt([&] { return fi_av_open(domain, &av_attr, av.out(), nullptr); });
        attempt([&] { return fi_cq_open(domain, &cq_attr, cq.out(), nullptr); });
        attempt([&] { return fi_cntr_open(domain, &cntr_attr, counter.out(), nullptr); });
        attempt([&] { return fi_endpoint(domain, &info, ep.out(), nullptr); });
        OK(fi_ep_bind(ep, av.id(), 0));
        OK(fi_ep_bind(ep, cq.id(), FI_TRANSMIT | FI_RECV));
        OK(fi_ep_bind(ep, counter.id(), FI_RECV));
        attempt([&] { return fi_enable(ep); });
    }

    // By the device that it would have had anyway.
    void receive_from(Node& sender) const {
        OK(fi_trecv(ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr));
        POST(fi_tinject(sender.ep, nullptr, 0, sender.insert(name_of(ep)), 0));
        OK(fi_cntr_wait(counter, 1, patience_ms));
        if ((sender.stat("shm_packets_sent") > 0) != over_shm()) fail("it took another device");
    }

    Handle<fid_fabric> fabric;
    Handle<fid_eq> eq;
    Handle<fid_domain> domain;
    Handle<fid_av> av;
    Handle<fid_cq> cq;
    Handle<fid_cntr> counter;
    Handle<fid_ep> ep;
};

// For this thread, as when its user has as many as it may.
void refuse_new_threads() {
    sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 435 /* clone3 */, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAGAIN),
    };
    const sock_fprog filter{std::size(rules), rules};
    require_system(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
    require_system(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter), "seccomp");
}

// How many descriptors the one progress thread sleeps on. Nothing if it is awake.
std::optional<uint64_t> descriptors_watched() {
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        long call = 0;
        uint64_t array = 0, count = 0;
        std::ifstream(task.path() / "comm") >> name;
        std::ifstream(task.path() / "syscall") >> call >> std::hex >> array >> count;
        if (name == "srd-progress" && call == SYS_ppoll) return count;
    }
    return std::nullopt;
}

}  // namespace

TEST_CASE("a call that lacks descriptors or address space says so, keeps nothing, and works later",
          "[hardship][resources]") {
    if (over_efa()) SKIP_BECAUSE("efasim keeps descriptors of its own in the process");
    const auto resource = GENERATE(RLIMIT_NOFILE, RLIMIT_AS);
    CHECK(reap(spawn([&] {
              const bool files = resource == RLIMIT_NOFILE;
              query(hints_for());
              rlimit usual{};
              getrlimit(resource, &usual);
              const long descriptors = entries_of("/proc/self/fd");
              int refusals = 0;
              {
                  Node sender;
                  const Everything everything(*sender.info, [&](const std::function<int()>& call) {
                      const long before = entries_of("/proc/self/fd");
                      for (rlim_t room = 0;; room += files ? 1 : 64 * KiB + room / 4, ++refusals) {
                          const rlimit tight{(files ? before - 1 : memory_of(getpid(), "VmSize")) + room,
                                             usual.rlim_max};
                          setrlimit(resource, &tight);
                          const int result = call();
                          setrlimit(resource, &usual);
                          if (result == 0) break;
                          if (result != (files ? -FI_EMFILE : -FI_ENOMEM)) OK(result);
                          if (entries_of("/proc/self/fd") != before) fail("a refused call kept a descriptor");
                      }
                  });
                  everything.receive_from(sender);
              }
              if (refusals == 0) fail("nothing was refused");
              if (entries_of("/proc/self/fd") != descriptors) fail("descriptors are left");
          })) == 0);
}

TEST_CASE("an endpoint whose thread cannot start says so, and can be enabled later",
          "[hardship][resources]") {
    if (!allowed(refuse_new_threads)) SKIP_BECAUSE("seccomp filters are refused");
    Node sender;
    std::vector<int> refusals;
    const Everything everything(*sender.info, [&](const std::function<int()>& call) {
        int result = 0;
        std::thread([&] { refuse_new_threads(), result = call(); }).join();
        if (result == 0) return;
        refusals.push_back(result);
        OK(call());
    });
    CHECK(refusals == std::vector{-FI_ENOMEM});
    everything.receive_from(sender);
}

TEST_CASE("a counter that has counted deferred work leaves nothing when it closes", "[resources][triggers]") {
    if (on_accelerator()) SKIP_BECAUSE("the disguise keeps what it has covered");
    Pair pair(with_triggers);
    deliver(pair.a, pair.to_b, pair.b);
    fid_cntr* const gate = pair.a.open_counter();
    const auto queue = [&](fi_deferred_work& work) {
        OK(fi_control(pair.a.domain.id(), FI_QUEUE_WORK, &work));
    };
    const size_t least_left = 1;
    OK(fi_setopt(pair.a.ep.id(), FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least_left, sizeof least_left));

    const long descriptors = event_descriptors();

    // Each round has work that ends before the close, after it, in several steps, by cancelling, and never.
    const auto round = [&] {
        Handle<fid_cntr> counter = counter_of(pair.a);
        uint64_t words[2]{};
        const iovec both{words, sizeof words};
        fi_op_msg slices{
            pair.a.ep, {.msg_iov = &both, .iov_count = 1, .addr = FI_ADDR_UNSPEC}, FI_MULTI_RECV};
        fi_op_tagged late{
            pair.a.ep, {.addr = FI_ADDR_UNSPEC, .tag = 1, .context = context(1)}, FI_COMPLETION};
        fi_op_tagged cancelled{pair.a.ep, {.addr = FI_ADDR_UNSPEC, .tag = 2, .context = context(2)}};
        fi_op_cntr change{counter, 1};
        std::array<fi_deferred_work, 5> work{{{{}, 0, gate, counter, FI_OP_RECV, {.msg = &slices}},
                                              {{}, 0, gate, counter, FI_OP_TRECV, {.tagged = &late}},
                                              {{}, 0, gate, counter, FI_OP_TRECV, {.tagged = &cancelled}},
                                              {{}, 1, gate, counter, FI_OP_TRECV, {.tagged = &late}},
                                              {{}, 1, gate, nullptr, FI_OP_CNTR_ADD, {.cntr = &change}}}};
        for (fi_deferred_work& each : work) queue(each);
        for (const uint64_t word : {1, 2}) POST(fi_inject(pair.b.ep, &word, sizeof word, pair.to_a));
        pair.a.done(nullptr);
        OK(fi_cancel(pair.a.ep.id(), context(2)));
        pair.a.result(context(2));
        if (fi_cntr_read(counter) != 2 || fi_cntr_readerr(counter) != 1) fail("the work was miscounted");

        OK(counter.close());
        const bool kept = event_descriptors() != descriptors;
        POST(fi_tinject(pair.b.ep, nullptr, 0, pair.to_a, 1));
        pair.a.done(context(1));
        OK(fi_control(pair.a.domain.id(), FI_FLUSH_WORK, nullptr));
        if (kept) fail("the counter kept its descriptor");
    };
    round();
    if (!over_shm()) return;  // the network's buffers come and go too
    CHECK(least_growth(round, 50) < 16);
}

TEST_CASE("objects that come and go beside one that stays leave nothing", "[hardship][resources]") {
    Node node(with_triggers);
    const auto round = [&] {
        const Everything elsewhere(*node.info, [](const std::function<int()>& call) { OK(call()); });
        Handle<fid_cntr> counter = counter_of(node);
        Handle<fid_av> av;
        Handle<fid_ep> ep;
        fi_av_attr attr{};
        OK(fi_av_open(node.domain, &attr, av.out(), nullptr));
        OK(fi_endpoint(node.domain, node.info.get(), ep.out(), nullptr));
        OK(fi_ep_bind(ep, av.id(), 0));
        OK(fi_ep_bind(ep, counter.id(), FI_SEND | FI_RECV));
        OK(fi_enable(ep));
        const Handle<fid_ep> joined = node.open_endpoint();
        Buffer memory(small);
        const Region region(node, memory);
    };
    round();
    const long descriptors = entries_of("/proc/self/fd");
    CHECK(least_growth(round, 10) < 16);
    CHECK(entries_of("/proc/self/fd") == descriptors);
}

// Callgrind finds it by name.
extern "C" [[gnu::noinline]] void counted_calls(const std::function<void()>& calls) { calls(); }

// For test/support/count-growth.
TEST_CASE("what cancelling a trigger and closing a region cost among many", "[.][growth]") {
    const size_t many = GENERATE(100, 1000);
    Node node(with_triggers);
    fid_cntr* const gate = node.open_counter();
    const fi_addr_t self = node.insert(node);
    fi_op_tagged send{node.ep, {.addr = self}};
    std::deque<fi_deferred_work> work;
    std::deque<fi_triggered_context> triggers;
    const auto arm = [&](size_t count) {
        for (; count > 0; --count) {
            work.push_back({{}, 1, gate, nullptr, FI_OP_TSEND, {.tagged = &send}});
            OK(fi_control(node.domain.id(), FI_QUEUE_WORK, &work.back()));
            triggers.push_back({FI_TRIGGER_THRESHOLD, {.threshold = {gate, 1}}});
            const fi_msg_tagged message{.addr = self, .context = &triggers.back()};
            OK(fi_tsendmsg(node.ep, &message, FI_TRIGGER));
        }
    };
    arm(many);
    counted_calls([&] {
        for (; !work.empty(); work.pop_back(), triggers.pop_back()) {
            OK(fi_control(node.domain.id(), FI_CANCEL_WORK, &work.back()));
            OK(fi_cancel(node.ep.id(), &triggers.back()));
            const Region region(node, &send, sizeof send);
        }
    });
    std::printf("round cancel-trigger %zu\n", many);
    CHECK(node.next().err == FI_ECANCELED);
    OK(node.ep.close());
}

TEST_CASE("idle endpoints cost the progress thread nothing, and are still served", "[resources]") {
    if (!std::ifstream("/proc/self/syscall")) SKIP_BECAUSE("the kernel does not tell what a thread waits in");
    constexpr size_t count = 24;
    Process peer;
    Node node({.polled = false});
    std::deque<Handle<fid_ep>> endpoints;
    while (endpoints.size() < count) endpoints.push_back(node.open_endpoint());
    until([&] {
        node.open_endpoint();  // which has the thread look round
        settle(1ms);
        return descriptors_watched().value_or(count) < count;
    });

    // One is woken by a peer, and the others by what the program leaves them to finish.
    Buffer memory(small);
    const Region region(node, memory);
    peer.run([name = name_of(endpoints[0]), remote = region.at(0)](Child& child) {
        if (try_write(child.node, {child.node.insert(name), remote.addr, remote.key}, small).err)
            fail("a write failed");
    });
    const fi_addr_t to = node.insert(peer.name());
    for (const size_t index : {1, 2}) OK(fi_tinject(endpoints[index], nullptr, 0, to, index));
    peer.run([](Child& child) {
        for (const uint64_t tag : {1, 2}) {
            child.node.receive(child.message, tag);
            child.node.done(&child.message);
        }
    });
}
