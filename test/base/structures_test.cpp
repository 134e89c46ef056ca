#include <deque>
#include <list>
#include <random>

#include "base/clock.hpp"
#include "base/fifo.hpp"
#include "base/index.hpp"
#include "base/list.hpp"
#include "base/pool.hpp"
#include "base/timer_heap.hpp"
#include "memory/stash.hpp"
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

TEST_CASE("a pool gives back its empty slabs, and no old id names what takes their place", "[base]") {
    Pool<std::array<char, 1000>> pool;
    std::vector<PoolId> ids(4000);
    for (PoolId& id : ids) id = decltype(pool)::id_of(pool.create());
    CHECK(pool.trim() == 0);
    const PoolId kept = ids[3000];
    std::erase(ids, kept);
    for (const PoolId id : ids) pool.destroy(*pool.find(id));
    CHECK(pool.trim() > 3'500'000);
    for (int count = 0; count < 4000; ++count) pool.create();
    CHECK(pool.size() == 4001);
    CHECK(pool.find(kept));
    CHECK(std::ranges::none_of(ids, [&](PoolId id) { return pool.find(id) != nullptr; }));
}

TEST_CASE("a queue that is trimmed keeps its elements in order", "[base]") {
    Fifo<int> queue;
    for (int number = 0; number < 5000; ++number) queue.push_back(number);
    queue.pop_front(4990);
    CHECK(queue.trim(4) == (8192 - 16) * sizeof(int));
    for (int number = 4990; number < 5000; ++number, queue.pop_front()) CHECK(queue.front() == number);
}

TEST_CASE("a stash has room for its size, and its pool gives back all but a few", "[base]") {
    StashPool pool;
    for (int round = 0; round < 2; ++round) {
        std::list<Stash> stashes;
        for (std::size_t size = 1; size < 66'000; size += 1 + size / 64)
            std::ranges::fill(stashes.emplace_back().allocate(pool, size), static_cast<std::byte>(size));
        for (Stash& stash : stashes)
            REQUIRE(std::size_t(std::ranges::count(stash.bytes(), std::byte(stash.bytes().size()))) ==
                    stash.bytes().size());
    }
    CHECK(pool.trim() > 3 * MiB);
    CHECK(pool.trim() == 0);
}

TEST_CASE("an index keeps the order of equal keys as it grows and shrinks", "[base]") {
    struct Element : Hook<> {
        std::uint64_t key;
    };
    const auto key_of = [](const Element& element) { return element.key; };
    Index<Element, void, decltype(key_of)> index;
    std::list<Element> elements;
    const auto check_front = [&] {
        const Element& front = elements.front();
        REQUIRE(index.find(front.key, [&](const Element& other) { return other.key == front.key; }) ==
                &front);
    };
    for (std::uint64_t number = 0; number < 6000; ++number) {
        elements.emplace_back().key = number % 1000;
        index.add(elements.back());
        if (number % 7 == 0) check_front();
    }
    for (; !elements.empty(); elements.pop_front()) {
        if (elements.size() % 100 == 0) index.trim();
        check_front();
    }
}

}  // namespace
}  // namespace srd
