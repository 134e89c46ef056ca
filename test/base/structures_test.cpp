#include <deque>
#include <random>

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
