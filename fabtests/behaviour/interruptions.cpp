// What a program may do to its own threads while they are in our calls: cancel them, signal them, and fork.
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "harness/harness.hpp"

namespace {

enum class Blocking { cq_sread, cq_sreadfrom, eq_sread, cntr_wait };

struct Blockable : Pair {
    explicit Blockable(fi_wait_obj wait)
        : Pair({.threading = FI_THREAD_SAFE, .wait = wait, .counted = FI_RECV}) {
        fi_eq_attr attr{.flags = FI_WRITE, .wait_obj = wait};
        OK(fi_eq_open(a.fabric, &attr, events.out(), nullptr));
        a.polled = false;
    }

    ssize_t block(Blocking call, int timeout_ms) const {
        fi_cq_tagged_entry entry{};
        fi_addr_t source = 0;
        uint32_t kind = 0;
        switch (call) {
        case Blocking::cq_sread: return fi_cq_sread(a.cq, &entry, 1, nullptr, timeout_ms);
        case Blocking::cq_sreadfrom: return fi_cq_sreadfrom(a.cq, &entry, 1, &source, nullptr, timeout_ms);
        case Blocking::eq_sread: return fi_eq_sread(events, &kind, &entry, sizeof entry, timeout_ms, 0);
        default: return fi_cntr_wait(a.counter(FI_RECV), 1, timeout_ms);
        }
    }

    // Gives each of those calls what it waits for.
    void unblock() {
        POST(fi_trecv(a.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr));
        POST(fi_tinject(b.ep, nullptr, 0, to_a, 0));
        const fi_eq_entry event{};
        OK(fi_eq_write(events, FI_NOTIFY, &event, sizeof event, 0));
    }

    Handle<fid_eq> events;
};

// Sends the thread that makes it a signal, which it handles, again and again.
class Pestered {
public:
    explicit Pestered(int flags) {
        struct sigaction action {};
        action.sa_handler = [](int) {};
        action.sa_flags = flags;
        sigaction(SIGUSR1, &action, &before_);
        thread_ = std::thread([this, target = pthread_self()] {
            for (; !over_; std::this_thread::sleep_for(200us)) pthread_kill(target, SIGUSR1);
        });
    }
    ~Pestered() {
        over_ = true;
        thread_.join();
        signal(SIGUSR1, SIG_IGN);  // which discards one that is pending
        sigaction(SIGUSR1, &before_, nullptr);
    }

private:
    struct sigaction before_ {};
    std::atomic<bool> over_ = false;
    std::thread thread_;
};

// Opens, connects, moves data each way that it can travel, fails, and closes. It never sleeps by itself.
void live_a_whole_life() {
    Pair pair({.mr_mode = basic_mr_mode, .wait = FI_WAIT_FD});
    const auto finish = [](Node& node, const void* context) {
        for (const auto limit = Clock::now() + patience; !node.finished(context); sched_yield()) {
            if (Clock::now() > limit) fail("an operation did not end");
            fid* queue = node.cq.id();
            fi_trywait(node.fabric, &queue, 1);  // so that wake-ups are sent
            Node::poll_all();
        }
        return node.result(context).err;
    };
    for (const size_t size : {small, medium, large}) {
        Buffer out = pattern(size), in(size), remote(size), back(size);
        const Region region(pair.b, remote);
        pair.b.receive(in);
        pair.a.send(out, pair.to_b);
        OK(-finish(pair.a, &out));
        OK(-finish(pair.b, &in));
        pair.a.write(in, region.at(pair.to_b), FI_DELIVERY_COMPLETE);
        OK(-finish(pair.a, &in));
        pair.a.read(back, region.at(pair.to_b));
        OK(-finish(pair.a, &back));
        if (back != out) fail("the bytes changed on their way");
    }
    if (fi_tinject(pair.a.ep, nullptr, 0, 99, 0) != -FI_EINVAL) fail("a bad address was accepted");
    OK(pair.b.ep.close());
}

std::function<void()> in_fork_handler;
// Before the provider is loaded, so that in a child it runs before any handler of the provider's.
const int fork_handler_error = pthread_atfork(nullptr, nullptr, [] {
    if (in_fork_handler) in_fork_handler();
});

}  // namespace

// A hardship, since AddressSanitizer does not survive the unwinding.
TEST_CASE("a thread can be cancelled in a blocking call, and the objects go on working",
          "[hardship][cancel]") {
    const auto call =
        GENERATE(Blocking::cq_sread, Blocking::cq_sreadfrom, Blocking::eq_sread, Blocking::cntr_wait);
    const int timeout_ms = GENERATE(0, -1);
    CAPTURE(call, timeout_ms);
    query(hints_for());  // so that not each child loads libfabric's providers
    CHECK(reap(spawn([&] {
              Blockable pair(FI_WAIT_UNSPEC);
              std::thread waiter([&] {
                  for (;;) pair.block(call, timeout_ms);
              });
              settle(5ms);
              pthread_cancel(waiter.native_handle());
              waiter.join();
              auto next = std::async(std::launch::async, [&] { return pair.block(call, patience_ms); });
              pair.unblock();
              OK(next.get());
          })) == 0);
}

TEST_CASE("no other call acts on a request to cancel its thread", "[cancel]") {
    query(hints_for());  // libfabric's own start-up is cancellable
    CHECK(reap(spawn([] {
              bool survived = false;
              std::thread([&] {
                  pthread_cancel(pthread_self());
                  live_a_whole_life();
                  int state = PTHREAD_CANCEL_DISABLE;
                  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
                  survived = state == PTHREAD_CANCEL_ENABLE;
              }).join();
              if (!survived) fail("the thread was cancelled, or no longer can be");
          })) == 0);
}

TEST_CASE("a signal that is handled ends a blocking read, but not the wait for a counter", "[signals]") {
    const fi_wait_obj wait = GENERATE(FI_WAIT_FD, FI_WAIT_YIELD);
    CHECK(reap(spawn([&] {
              const Blockable pair(wait);
              for (const int flags : {0, SA_RESTART}) {
                  const Pestered pestered(flags);
                  for (const auto call : {Blocking::cq_sread, Blocking::cq_sreadfrom, Blocking::eq_sread}) {
                      for (const int timeout_ms : {-1, 2 * patience_ms}) {
                          if (pair.block(call, timeout_ms) != -FI_EAGAIN) fail("a read gave another result");
                      }
                  }
                  const auto limit = Clock::now() + 5ms;
                  if (pair.block(Blocking::cntr_wait, 5) != -FI_ETIMEDOUT || Clock::now() < limit)
                      fail("the wait for a counter ended early");
              }
          })) == 0);
}

TEST_CASE("signals disturb no other call", "[signals]") {
    query(hints_for());
    const Pestered pestered(0);
    CHECK_NOTHROW(live_a_whole_life());
}

TEST_CASE("an endpoint that a fork handler opens delivers its injects when the child exits", "[fork]") {
    constexpr uint64_t count = 100;
    REQUIRE(fork_handler_error == 0);
    Process receiver;
    const Node inherited;
    const SharedMemory shared(sizeof(std::atomic<bool>));
    auto* exiting = new (shared.data()) std::atomic<bool>(false);
    receiver.stop();

    std::optional<Node> opened;
    in_fork_handler = [&] { opened.emplace(); };
    const pid_t child = spawn([&] {
        const fi_addr_t to = opened->insert(receiver.name());
        for (uint64_t tag = 0; tag < count; ++tag) POST(fi_tinject(opened->ep, nullptr, 0, to, tag));
        *exiting = true;
        exit(0);
    });
    in_fork_handler = nullptr;
    until([&] { return exiting->load(); });
    settle();
    receiver.resume();
    receiver.run([](Child& child) {
        for (uint64_t tag = 0; tag < count; ++tag) {
            child.node.receive(child.message, tag);
            child.node.done(&child.message);
        }
    });
    CHECK(reap(child) == 0);
}
