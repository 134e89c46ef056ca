#include "progress/worker.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>

#include <future>
#include <thread>

#include "support/catch.hpp"

namespace srd::progress {
namespace {

constexpr int long_run = 2000;

void make_a_run(BiasedLock& lock) {
    for (int turn = 0; turn < long_run; ++turn) {
        if (BiasedLock::Seat* const seat = lock.enter()) {
            seat->leave();
        } else {
            lock.lock();
            lock.unlock();
        }
    }
}

bool has_bias(BiasedLock& lock) {
    BiasedLock::Seat* const seat = lock.enter();
    if (seat) seat->leave();
    return seat;
}

auto on_another_thread(auto call) { return std::async(std::launch::async, call).get(); }

bool kernel_has_barrier() {
    return ::syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
}

TEST_CASE("a lock's bias moves to the thread that inherits it, and back", "[progress][threads]") {
    if (!kernel_has_barrier()) SKIP_BECAUSE("the kernel refuses membarrier");
    BiasedLock lock;
    for (int round = 0; round < 3; ++round) {
        CHECK_FALSE(has_bias(lock));
        make_a_run(lock);
        CHECK(has_bias(lock));
        CHECK_FALSE(on_another_thread([&] { return has_bias(lock); }));
        CHECK(on_another_thread([&] { return make_a_run(lock), has_bias(lock); }));
    }
}

TEST_CASE("one batch ends other threads' bias of many locks, and keeps its own", "[progress][threads]") {
    if (!kernel_has_barrier()) SKIP_BECAUSE("the kernel refuses membarrier");
    std::array<BiasedLock, 40> locks;
    BiasedLock theirs;
    for (BiasedLock& lock : locks) make_a_run(lock);
    CHECK(on_another_thread([&] {
        make_a_run(theirs);
        {
            BiasedLock::Unbias batch;
            for (BiasedLock& lock : locks) batch.add(lock);
            batch.add(theirs);
        }
        return has_bias(theirs);
    }));
    for (BiasedLock& lock : locks) CHECK_FALSE(has_bias(lock));
}

TEST_CASE("a worker that is held is passed over, with or without the bias", "[progress][threads]") {
    const WorkerRef ref;
    for (int turn = GENERATE(0, +long_run); turn > 0; --turn) const WorkerLock worker(ref);
    const auto patiently = [&] { return bool(WorkerLock(ref, 1ms)); };
    const auto politely = [&] { return bool(WorkerLock(ref, WorkerLock::IfUndisturbed{})); };
    {
        const WorkerLock held(ref);
        CHECK_FALSE(on_another_thread(politely));
        CHECK_FALSE(on_another_thread(patiently));
        CHECK_FALSE(on_another_thread(politely));
    }
    CHECK(on_another_thread(patiently));
    CHECK(on_another_thread(politely));
}

// Each thread's runs are long enough to earn the bias, which the others take away while it goes on.
TEST_CASE("a worker excludes while its bias moves", "[progress][threads]") {
    constexpr std::uint64_t runs = 40;
    const WorkerRef ref;
    std::uint64_t guarded = 0;
    const auto increment = [&](bool slowly) {
        const std::uint64_t before = guarded;
        if (slowly) std::this_thread::sleep_for(20us);
        guarded = before + 1;
    };
    const auto program = [&] {
        for (std::uint64_t turn = 1; turn <= runs * long_run; ++turn) {
            if (turn % long_run == 0) std::this_thread::sleep_for(300us);
            const WorkerLock worker(ref);
            increment(turn % 700 == 0);
        }
    };
    std::thread first(program), second(program);
    for (std::uint64_t visits = 0; visits < runs; std::this_thread::sleep_for(300us)) {
        if (const WorkerLock worker(ref, 1ms); worker) increment(++visits > 0);
    }
    first.join();
    second.join();
    CHECK(guarded == 2 * runs * long_run + runs);
    CHECK_FALSE(ref.wanted());
}

TEST_CASE("workers that join while they are in use have one lock from then on", "[progress][threads]") {
    for (int round = 0; round < 20; ++round) {
        const std::array<WorkerRef, 3> refs;
        std::atomic<bool> joined = false;
        std::atomic<std::size_t> running = 0;
        int guarded = 0;
        std::vector<std::thread> threads;
        threads.reserve(refs.size());
        for (const WorkerRef& ref : refs) {
            threads.emplace_back([&, own = ref] {
                for (int turn = 0, counted = 0; counted < long_run; ++turn) {
                    if (turn == long_run) ++running;
                    const bool shared = joined;
                    const WorkerLock worker(own);
                    if (shared) ++guarded, ++counted;
                }
            });
        }
        while (running < refs.size()) std::this_thread::yield();
        refs[0].join(refs[1]);
        refs[2].join(refs[1]);
        joined = true;
        for (std::thread& thread : threads) thread.join();
        CHECK(guarded == 3 * long_run);
        CHECK(&refs[0].current() == &refs[2].current());
    }
}

TEST_CASE("deferred jobs run in order, outside the lock and outside each other", "[progress][threads]") {
    const WorkerRef one, other;
    for (int turn = GENERATE(0, +long_run); turn > 0; --turn) const WorkerLock worker(one);
    std::string order;
    bool was_free = false;
    {
        const WorkerLock worker(one);
        worker->deferred().add([&] {
            was_free = on_another_thread([&] { return bool(WorkerLock(one, 1ms)); });
            WorkerLock(other)->deferred().add([&] { order += 'd'; });
            order += 'b';
        });
        worker->deferred().add([&] { order += 'c'; });
        order += 'a';
    }
    CHECK(was_free);
    CHECK(order == "abcd");
}

// Each poll finds something to defer, as when peers keep reading.
struct EndlessQueuePair final : QueuePair {
    const Address& address() const override { return name; }
    Link* connect(const Name&) override { return nullptr; }
    bool poll(Depth) override {
        if (++polls < long_run) deferred->add([] {});
        return true;
    }
    Time arm() override { return never; }
    int descriptor() const override { return -1; }
    bool polls_descriptor() const override { return false; }
    bool drained() const override { return true; }
    void say_goodbye() override {}

    Address name;
    Deferred* deferred = nullptr;
    int polls = 0;
};

TEST_CASE("a call returns although every poll defers another job", "[progress]") {
    auto owned = std::make_unique<EndlessQueuePair>();
    EndlessQueuePair& pair = *owned;
    const Settings settings;
    const RegionTable regions;
    Alarm alarm;
    rdm::Endpoint endpoint(settings, regions, alarm,
                           {[&](const auto&) { return QueuePairs(std::move(owned)); }});
    const WorkerRef ref;
    {
        const WorkerLock worker(ref);
        worker->add(endpoint);
        pair.deferred = &worker->deferred();
        worker->progress(endpoint);
    }
    CHECK(pair.polls > 1);
    CHECK(pair.polls < 100);
}

}  // namespace
}  // namespace srd::progress
