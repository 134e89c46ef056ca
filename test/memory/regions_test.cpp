#include "memory/regions.hpp"

#include <thread>

#include "support/catch.hpp"

namespace srd {
namespace {

// It tells its key by its first address.
Region region_named(std::uint64_t key) { return {.first_address = key}; }

TEST_CASE("a region table finds what it holds, however many have come and gone", "[memory]") {
    RegionTable table;
    const std::uint64_t stride = GENERATE(as<std::uint64_t>(), 1, 4096, 1ULL << 40);
    for (std::uint64_t number = 0; number < 3000; ++number) {
        table.add(region_named(number * stride), number * stride);
        if (number % 3 == 2) table.remove((number - 2) * stride);
    }
    std::size_t wrong = 0;
    for (std::uint64_t number = 0; number < 3000; ++number) {
        const Region* const region = table.find(number * stride);
        wrong += number % 3 == 0 ? region != nullptr : !region || region->first_address != number * stride;
    }
    CHECK(wrong == 0);
    CHECK(table.removals() == 1000);
    CHECK_THROWS(table.add({}, stride));
    CHECK(table.add({}, 0) == 0);
}

TEST_CASE("a region table is read with no lock while it grows and regions leave", "[memory][threads]") {
    constexpr std::uint64_t lasting = 7;
    RegionTable table;
    table.add(region_named(lasting), lasting);
    std::atomic<bool> done = false;
    std::atomic<std::size_t> passes = 0;
    std::size_t wrong = 0;
    std::thread reader([&] {
        for (; !done; passes.fetch_add(1, std::memory_order_relaxed)) {
            for (std::uint64_t key = 0; key < 2000; key += lasting) {
                const Region* const region = table.find(key);
                wrong += region ? region->first_address != key : key == lasting;
            }
        }
    });
    while (passes == 0) std::this_thread::yield();
    std::vector<RegionTable::Removed> kept;
    for (std::uint64_t key = 100; key < 2000; ++key) {
        table.add(region_named(key), key);
        if (key % 2 == 1) kept.push_back(table.remove(key - 1));
    }
    done = true;
    reader.join();
    CHECK(wrong == 0);
}

}  // namespace
}  // namespace srd
