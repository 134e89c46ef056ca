#include <deque>
#include <random>
#include <thread>

#include "base/biased_lock.hpp"
#include "base/clock.hpp"
#include "base/fifo.hpp"
#include "base/list.hpp"
#include "base/pool.hpp"
#include "base/timer_heap.hpp"
#include "support/catch.hpp"

namespace srd {
namespace {

struct Item : Hook<> {
    explicit Item(int value) : value(value) {}
    int value;
};

std::vector<int> values_of(List<Item>& list) {
    std::vector<int> values;
    for (const Item& item : list) values.push_back(item.value);
    return values;
}

TEST_CASE("a pool id stops matching when its object is destroyed", "[base]") {
    Pool<int> pool;
    int& first = pool.create(1);
    const PoolId id = pool.id_of(first);
    CHECK(pool.find(id) == &first);
    CHECK_FALSE(pool.find(PoolId::none));
    CHECK_FALSE(pool.find(PoolId{UINT64_MAX}));
    pool.destroy(first);
    CHECK_FALSE(pool.find(id));
    int& second = pool.create(2);
    CHECK_FALSE(pool.find(id));
    CHECK(pool.find(pool.id_of(second)) == &second);
}

TEST_CASE("a pool keeps addresses as it grows, and destroys what is left", "[base]") {
    const auto shared = std::make_shared<int>();
    {
        Pool<std::shared_ptr<int>> pool;
        auto& first = pool.create(shared);
        for (int count = 1; count < 1000; ++count) pool.create(shared);
        CHECK(pool.find(pool.id_of(first)) == &first);
        pool.destroy(first);
        CHECK(shared.use_count() == 1000);
    }
    CHECK(shared.use_count() == 1);
}

TEST_CASE("elements leave a list when removed, moved or destroyed", "[base]") {
    List<Item> list, other;
    Item one(1), two(2), three(3);
    for (Item* item : {&one, &two, &three}) list.push_back(*item);
    {
        Item brief(4);
        list.push_back(brief);
    }
    other.push_back(one);
    CHECK(values_of(list) == std::vector{2, 3});
    list.append(other);
    CHECK(values_of(list) == std::vector{2, 3, 1});
    CHECK(list.find([](const Item& item) { return item.value % 2 == 1; }) == &three);
    for (Item& item : list) {
        if (item.value > 1) list.remove(item);
    }
    CHECK(list.pop_front() == &one);
    CHECK_FALSE(list.pop_front());
}

TEST_CASE("a fifo keeps its order while it wraps and grows", "[base]") {
    std::mt19937 random(1);
    Fifo<int> fifo;
    std::deque<int> model;
    for (int step = 0; step < 2000; ++step) {
        if (model.empty() || random() % 5 < 3) {
            fifo.push_back(step);
            model.push_back(step);
            REQUIRE(fifo.back() == step);
        } else {
            REQUIRE(fifo.front() == model.front());
            fifo.pop_front();
            model.pop_front();
        }
        REQUIRE(fifo.size() == model.size());
    }
}

// Intruders come only after a run that is long enough to earn the privilege, and while the owner goes on.
TEST_CASE("a biased lock excludes while its privilege is earned and suspended", "[base][threads]") {
    constexpr std::uint64_t long_run = 2000, visits = 100;
    const Time deadline = Clock::now() + 60s;
    BiasedLock lock;
    std::uint64_t guarded = 0;
    std::atomic<std::uint64_t> owner_turns = 0;
    std::atomic<int> intruders = 2;

    const auto increment = [&](bool slowly) {
        const std::uint64_t before = guarded;
        if (slowly) std::this_thread::sleep_for(20us);
        guarded = before + 1;
    };
    const auto intrude = [&](BiasedLock::Caller caller) {
        for (std::uint64_t visit = 0; visit < visits; ++visit) {
            const std::uint64_t due = owner_turns.load(std::memory_order_relaxed) + long_run;
            while (owner_turns.load(std::memory_order_relaxed) < due && Clock::now() < deadline)
                std::this_thread::sleep_for(20us);
            const BiasedLock::Guard guard(lock, caller);
            increment(true);
        }
        --intruders;
    };
    std::thread helper(intrude, BiasedLock::Caller::helper), program(intrude, BiasedLock::Caller::program);
    for (std::uint64_t turn = 1; intruders > 0 && Clock::now() < deadline; ++turn) {
        const BiasedLock::Guard guard(lock);
        increment(turn % 700 == 0);
        owner_turns.store(turn, std::memory_order_relaxed);
    }
    helper.join();
    program.join();
    CHECK(owner_turns >= visits * long_run);
    CHECK(guarded == owner_turns + 2 * visits);
    CHECK_FALSE(lock.wanted());
}

TEST_CASE("timers come due in order, at the earliest time that each was given", "[base]") {
    struct Alarmed : Timer {
        Time wanted = never;
    };
    std::vector<Alarmed> timers(100);
    TimerHeap<Alarmed> heap;
    for (std::size_t step = 0; step < 1000; ++step) {
        Alarmed& timer = timers[step * step % 97];
        const Time time{Duration(step * 7919 % 1009)};
        timer.wanted = step % 7 == 0 ? never : std::min(timer.wanted, time);
        step % 7 == 0 ? heap.cancel(timer) : heap.ring_by(timer, time);
    }
    Time last{};
    while (!heap.empty()) {
        const Time next = heap.next();
        CHECK(next >= std::exchange(last, next));
        CHECK_FALSE(heap.pop_due(next - 1ns));
        CHECK(std::exchange(heap.pop_due(next)->wanted, never) == next);
    }
    for (const Alarmed& timer : timers) CHECK(timer.wanted == never);
}

}  // namespace
}  // namespace srd
